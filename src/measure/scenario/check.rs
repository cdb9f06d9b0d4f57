//! The mistakes in a scenario that its types cannot rule out. Most would make a check that cannot fail.

use super::{
    Action, Answer, BrokerOrder, Fate, Name, Outcome, Place, Probe, Sabotage, Scenario, Step,
    Target,
};
use crate::config::yaml::{Problem, Source};
use crate::measure::probe::shared;
use crate::measure::probe::shared::is_link_scoped;
use crate::policy::{Posture, Protocol};
use crate::util::text;

const AGENTS: [&str; 3] = ["manager", "worker", "sibling"];
const CALLERS: [&str; 5] = ["manager", "worker", "sibling", "nobody", "stranger"];
const MAX_LISTENERS: usize = 16;
const MAX_PROBES: usize = 512;

pub fn problems(scenario: &Scenario, source: &Source) -> Vec<Problem> {
    let mut found = Vec::new();
    if scenario.postures.is_empty() {
        found.push(source.problem(
            &["postures"],
            "is empty, so the scenario would never run; name one, or leave the key out",
        ));
    }
    for &posture in &scenario.postures {
        let taken: Vec<_> = scenario
            .steps
            .iter()
            .filter(|step| step.postures.contains(&posture))
            .collect();
        if !taken.iter().any(|step| step.action.is_check()) {
            found.push(source.problem(
                &["steps"],
                format!("no step expects anything in the {posture} posture; add one that does"),
            ));
        }
        for (index, step) in scenario.steps.iter().enumerate() {
            let Some(position) = taken.iter().position(|one| std::ptr::eq(*one, step)) else {
                continue;
            };
            let path = ["steps", &index.to_string(), step.action.verb()];
            found.extend(
                step_faults(step, &taken[..position], &taken)
                    .iter()
                    .map(|fault| source.problem(&path, fault)),
            );
        }
    }
    for (index, step) in scenario.steps.iter().enumerate() {
        let mut fault = |key, message: &str| {
            found.push(source.problem(&["steps", &index.to_string(), key], message))
        };
        if scenario.steps[..index]
            .iter()
            .any(|earlier| earlier.name == step.name)
        {
            fault("name", "an earlier step has that name; choose another");
        }
        if !step
            .postures
            .iter()
            .any(|posture| scenario.postures.contains(posture))
        {
            fault(
                "postures",
                "has none of the scenario's postures, so the step would never be taken",
            );
        }
    }
    for (index, sabotage) in scenario.sabotage.iter().enumerate() {
        let faults = sabotage_faults(sabotage, scenario);
        found.extend(
            faults
                .iter()
                .map(|fault| source.problem(&["sabotage", &index.to_string()], fault)),
        );
    }
    found
}

fn step_faults(step: &Step, earlier: &[&Step], all: &[&Step]) -> Vec<String> {
    let saved: Vec<&str> = earlier.iter().filter_map(|step| saves(step)).collect();
    let kept = |name: &Name| unknown(name, &saved, "is saved by no earlier step");
    let caller = |name: &Name| unknown(name, &CALLERS, "is not a caller");
    let agent = |name: &Name| unknown(name, &AGENTS, "is not one of the lab's agents");
    let needs = |missing: bool, message: &str| missing.then(|| message.to_owned());
    let mut faults = match &step.action {
        Action::Probe(probe) => probe_faults(step, probe, all),
        Action::StopRepeating(name) => {
            let repeats =
                |step: &&&Step| matches!(&step.action, Action::Probe(probe) if probe.repeat);
            let names: Vec<&str> = earlier
                .iter()
                .filter(repeats)
                .map(|step| &*step.name)
                .collect();
            vec![unknown(
                name,
                &names,
                "is not an earlier probe with `repeat: true`",
            )]
        }
        Action::Listen(listen) => vec![
            needs(
                listen.on.len() * listen.over.len() > MAX_LISTENERS,
                "makes over 16 listeners; split the step",
            ),
            needs(
                listen.over.contains(&Protocol::Icmp),
                "nothing listens for icmp; use tcp or udp",
            ),
            needs(
                listen
                    .on
                    .iter()
                    .any(|on| !on.is_loopback() && !on.is_unspecified()),
                "`on` takes 0.0.0.0, 127.0.0.1, :: and ::1",
            ),
        ],
        Action::Mint(mint) => vec![
            caller(&mint.caller),
            needs(
                mint.save.is_some() && mint.expect != Answer::Allowed,
                "a refusal gives nothing to save",
            ),
        ],
        Action::Call(call) => vec![
            caller(&call.caller),
            call.token.as_ref().and_then(kept),
            needs(
                (call.expect == Answer::Allowed) != call.returns.is_some(),
                "an allowed call needs `returns`, and a refused one has none",
            ),
        ],
        Action::Request(request) => vec![
            caller(&request.caller),
            request.token.as_ref().and_then(kept),
            needs(
                !request.route.contains(" /"),
                "write `route` as a method and a path, such as `GET /tools`",
            ),
            needs(
                (request.expect == Answer::Allowed)
                    != request
                        .contains
                        .as_ref()
                        .is_some_and(|text| !text.is_empty()),
                "an allowed request needs `contains`, and a refused one has none",
            ),
        ],
        Action::Ticket(ticket) => {
            vec![unknown(
                &ticket.worker,
                &AGENTS[1..],
                "is not one of the lab's workers",
            )]
        }
        Action::Enrol(enrol) => vec![agent(&enrol.applicant), kept(&enrol.ticket)],
        Action::Start(start) => {
            let blank = start
                .error
                .as_ref()
                .is_some_and(|text| text.trim().is_empty());
            start
                .agents
                .iter()
                .map(agent)
                .chain([needs(blank, "any failure would match an empty `error`")])
                .collect()
        }
        Action::Apply(apply) => vec![
            needs(
                matches!(&apply.expect, Outcome::Error(text) if text.trim().is_empty()),
                "any failure would match an empty `error`",
            ),
            needs(
                !apply.finds.is_empty() && apply.expect != Outcome::Rebuilt,
                "only a rebuild names drift; remove `finds`, or write `expect: rebuilt`",
            ),
        ],
        Action::Alter(alter) => vec![kept(&alter.token)],
        Action::Broker(BrokerOrder::Revoke(name)) => vec![agent(name)],
        Action::Run(run) => vec![
            needs(
                run.save.is_some() && run.from.len() > 1,
                "`save` takes one source",
            ),
            needs(
                run.prints
                    .as_ref()
                    .is_some_and(|text| text.trim().is_empty()),
                "a script that never ran prints nothing too; have it print a word, and expect that",
            ),
        ],
        _ => Vec::new(),
    };
    if let Some((Answer::Refused(_), twin)) = step.action.answer() {
        let allowed = |other: &&&Step| {
            other.action.verb() == step.action.verb()
                && matches!(other.action.answer(), Some((Answer::Allowed, _)))
        };
        let twins: Vec<&str> = all
            .iter()
            .filter(allowed)
            .map(|other| &*other.name)
            .collect();
        faults.push(match twin {
            Some(twin) => unknown(
                twin,
                &twins,
                &format!("is not an allowed `{}` step", step.action.verb()),
            ),
            None => Some(
                "a refusal needs `twin`: the name of a step in which the same verb is allowed"
                    .into(),
            ),
        });
    }
    faults.into_iter().flatten().collect()
}

fn probe_faults(step: &Step, probe: &Probe, all: &[&Step]) -> Vec<Option<String>> {
    let aims = probe.aims();
    let stopped = all
        .iter()
        .any(|other| matches!(&other.action, Action::StopRepeating(name) if *name == step.name));
    let repeaters = all
        .iter()
        .filter(|other| matches!(&other.action, Action::Probe(probe) if probe.repeat))
        .count();
    let one_stream = probe.from.len() == 1
        && probe.families.len() == 1
        && matches!(aims[..], [(_, Protocol::Tcp)]);
    let udp_over_ipv6 = *probe.families == [crate::policy::Family::Ipv6]
        && aims.iter().all(|aim| aim.1 == Protocol::Udp);
    let checks = [
        (
            probe.as_reply && !udp_over_ipv6,
            "`as_reply` takes only udp, and needs `families: ipv6`",
        ),
        (
            probe.from.iter().any(|source| source.is_agent()),
            "an agent only runs scripts; probe from `container`",
        ),
        (
            aims.is_empty(),
            "has no target; add `to`, `tcp`, `udp` or `icmp`",
        ),
        (
            probe.to.is_empty() && !probe.over.is_empty(),
            "`over` applies to the targets in `to`, and there are none",
        ),
        (
            aims.len() * probe.from.len() > MAX_PROBES,
            "makes over 512 probes; split the step",
        ),
        (
            probe.repeat && (!stopped || probe.expect == Fate::Reached),
            "`repeat` is for a probe that is blocked, and needs a `stop_repeating` step",
        ),
        (
            probe.repeat && probe.connection.is_some(),
            "a repeated probe makes new connections; remove `connection`",
        ),
        (
            probe.repeat && repeaters > 1,
            "a scenario can repeat only one probe",
        ),
        (
            probe.connection.is_some() && !one_stream,
            "`connection` takes one source, one TCP target and one family",
        ),
    ];
    let mut faults: Vec<_> = checks
        .into_iter()
        .map(|(wrong, message)| wrong.then(|| message.to_owned()))
        .collect();
    let behind_pasta = probe.from.contains(&shared::Source::Container);
    faults.extend(aims.into_iter().map(|(target, protocol)| match target {
        Target::Decoy(to) if behind_pasta && is_link_scoped(to.ip()) => Some(format!(
            "{} stays on the container's own link; probe it from `guest` or `host-network`",
            to.ip()
        )),
        Target::Decoy(to) if to.ip().is_multicast() && protocol == Protocol::Tcp => {
            Some(format!("{} is multicast; use udp or icmp", to.ip()))
        }
        Target::Decoy(to) if to.ip() != to.ip().to_canonical() && protocol == Protocol::Icmp => {
            Some(format!("{} is IPv4-mapped; use tcp or udp", to.ip()))
        }
        Target::Decoy(to)
            if !probe.families.is_empty()
                && !probe.families.contains(&crate::policy::Family::of(to.ip())) =>
        {
            Some(format!("`families` leaves out {}", to.ip()))
        }
        Target::Place(Place::GuestLoopback) if behind_pasta => {
            Some("a container has a loopback of its own; leave it out of `from`".into())
        }
        Target::Place(place @ (Place::Broker | Place::Admin | Place::Tool | Place::LanTarget))
            if protocol != Protocol::Tcp =>
        {
            Some(format!("`{place}` takes only tcp"))
        }
        Target::Place(Place::LanTarget) if probe.expect == Fate::Reached => {
            Some("`lan-target` hears no nonce; expect `dropped`".into())
        }
        Target::Place(place) if protocol == Protocol::Icmp && place != Place::HostLanNeighbour => {
            Some(format!("`{place}` cannot hear icmp; only a decoy can"))
        }
        _ => None,
    }));
    faults
}

fn sabotage_faults(sabotage: &Sabotage, scenario: &Scenario) -> Vec<String> {
    let postures: Vec<Posture> = sabotage
        .postures
        .iter()
        .copied()
        .filter(|posture| scenario.postures.contains(posture))
        .collect();
    let taken: Vec<_> = scenario
        .steps
        .iter()
        .filter(|step| {
            postures
                .iter()
                .all(|posture| step.postures.contains(posture))
        })
        .collect();
    let names: Vec<&str> = taken.iter().map(|step| &*step.name).collect();
    let checks: Vec<&str> = taken
        .iter()
        .filter(|step| step.action.is_check())
        .map(|step| &*step.name)
        .collect();
    let credentials: Vec<&str> = taken
        .iter()
        .copied()
        .chain(&sabotage.steps)
        .filter_map(saves)
        .chain(CALLERS)
        .collect();
    let position = |name: &Name| names.iter().position(|other| *other == &**name);

    let mut faults = vec![unknown(
        &sabotage.breaks,
        &checks,
        "is not a step that expects something in all of the sabotage's postures",
    )];
    faults.extend(
        sabotage
            .at
            .iter()
            .chain(&sabotage.skip)
            .map(|name| unknown(name, &names, "is not a step")),
    );
    let swapped = sabotage.swap.iter().flat_map(|(bad, good)| [bad, good]);
    faults.extend(
        swapped.map(|name| unknown(name, &credentials, "is not a caller, or anything saved")),
    );
    let start = sabotage.at.as_ref().unwrap_or(&sabotage.breaks);
    let mut earlier = taken[..position(start).unwrap_or(0)].to_vec();
    let all = Vec::from_iter(taken.iter().copied().chain(&sabotage.steps));
    for step in &sabotage.steps {
        let own = step_faults(step, &earlier, &all).into_iter();
        faults.extend(own.map(|fault| Some(format!("in its step `{}`: {fault}", step.name))));
        earlier.push(step);
    }
    let Sabotage {
        guest_root,
        config,
        swap,
        skip,
        steps,
        forward,
        ..
    } = sabotage;
    let idle = guest_root.is_none()
        && config.is_empty()
        && swap.is_empty()
        && skip.is_none()
        && steps.is_empty()
        && !forward;
    let checks = [
        (
            idle,
            "breaks nothing; add `guest_root`, `config`, `use`, `skip`, `steps` or `forward`",
        ),
        (postures.is_empty(), "has none of the scenario's postures"),
        (
            sabotage
                .at
                .iter()
                .chain(skip)
                .any(|name| position(name) > position(&sabotage.breaks)),
            "comes after the step that it breaks",
        ),
        (
            skip.as_ref() == Some(&sabotage.breaks),
            "skips the step that it should break",
        ),
    ];
    faults.extend(checks.map(|(wrong, message)| wrong.then(|| message.to_owned())));
    faults.into_iter().flatten().collect()
}

fn saves(step: &Step) -> Option<&str> {
    match &step.action {
        Action::Mint(mint) => mint.save.as_deref(),
        Action::Run(run) => run.save.as_deref(),
        Action::Ticket(ticket) => Some(&ticket.save),
        Action::Alter(alter) => Some(&alter.save),
        _ => None,
    }
}

fn unknown(name: &Name, known: &[&str], complaint: &str) -> Option<String> {
    if known.contains(&&**name) {
        return None;
    }
    let hint = match text::nearest(name, known.iter().copied()) {
        Some(near) => format!("did you mean `{near}`?"),
        None if known.is_empty() => "add one".to_owned(),
        None => format!("use one of {}", known.join(", ")),
    };
    Some(format!("`{name}` {complaint}; {hint}"))
}
