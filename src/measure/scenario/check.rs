//! Finds the mistakes in a scenario that its types cannot rule out.
//!
//! Most of these mistakes would make a check that can never fail.

use super::{
    Action, Answer, ApplyExpectation, BrokerAction, BrokerPort, Delivery, Heartbeat, Name, Place,
    ProbeStep, Recorded, Request, Sabotage, Scenario, Step, Target, network_steps,
};
use crate::config::yaml::{Problem, Source};
use crate::measure::probe::shared;
use crate::policy::{Posture, Protocol, is_link_scoped};
use crate::protocol::Reason;
use crate::util::text;

const AGENTS: [&str; 3] = ["manager", "worker", "sibling"];
const CALLERS: [&str; 5] = ["manager", "worker", "sibling", "nobody", "stranger"];
const ADMIN_CALLERS: [&str; 3] = ["operator", "nobody", "stranger"];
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
        let steps: Vec<_> = scenario
            .steps
            .iter()
            .filter(|step| step.postures.contains(&posture))
            .collect();
        if !steps.iter().any(|step| step.action.is_check()) {
            found.push(source.problem(
                &["steps"],
                format!("no step expects anything in the {posture} posture; add one that does"),
            ));
        }
        for (index, step) in scenario.steps.iter().enumerate() {
            let Some(position) = steps.iter().position(|other| std::ptr::eq(*other, step)) else {
                continue;
            };
            let path = ["steps", &index.to_string(), step.action.verb()];
            found.extend(
                step_problems(step, &steps[..position], &steps)
                    .iter()
                    .map(|problem| source.problem(&path, problem)),
            );
        }
    }
    for (index, step) in scenario.steps.iter().enumerate() {
        let mut problem = |key, message: &str| {
            found.push(source.problem(&["steps", &index.to_string(), key], message))
        };
        if scenario.steps[..index]
            .iter()
            .any(|earlier| earlier.name == step.name)
        {
            problem("name", "an earlier step has that name; choose another");
        }
        let is_in_each_posture = scenario
            .postures
            .iter()
            .all(|posture| step.postures.contains(posture));
        if scenario.any_posture && !is_in_each_posture {
            problem(
                "postures",
                "with `any_posture` only one posture runs, so this step could be left out; remove one of the two keys",
            );
        }
        if !step
            .postures
            .iter()
            .any(|posture| scenario.postures.contains(posture))
        {
            problem(
                "postures",
                "has none of the scenario's postures, so the step would never be taken",
            );
        }
    }
    for (index, sabotage) in scenario.sabotage.iter().enumerate() {
        let problems = sabotage_problems(sabotage, scenario);
        found.extend(
            problems
                .iter()
                .map(|problem| source.problem(&["sabotage", &index.to_string()], problem)),
        );
    }
    found
}

/// `all` are the steps that run in one posture, and `earlier` are those that come before `step`.
fn step_problems(step: &Step, earlier: &[&Step], all: &[&Step]) -> Vec<String> {
    let saved: Vec<&str> = earlier.iter().filter_map(|step| saved_name(step)).collect();
    let require_saved = |name: &Name| unknown_name(name, &saved, "is saved by no earlier step");
    let caller = |name: &Name| unknown_name(name, &CALLERS, "is not a caller");
    let agent = |name: &Name| unknown_name(name, &AGENTS, "is not one of the lab's agents");
    let problem_if = |is_wrong: bool, message: &str| is_wrong.then(|| message.to_owned());
    let mut problems = match &step.action {
        Action::Probe(probe) => probe_problems(step, probe, all),
        Action::StopRepeating(name) => {
            let repeats =
                |step: &&&Step| matches!(&step.action, Action::Probe(probe) if probe.repeat);
            let names: Vec<&str> = earlier
                .iter()
                .filter(repeats)
                .map(|step| &*step.name)
                .collect();
            vec![unknown_name(
                name,
                &names,
                "is not an earlier probe with `repeat: true`",
            )]
        }
        Action::Connect(connect) => super::name_steps::connect_problems(connect, earlier),
        Action::Copy(action) => vec![super::copy_steps::copy_problem(*action, earlier)],
        Action::HostChanges(changes) => vec![super::copy_steps::changes_problem(*changes, earlier)],
        Action::Network(action) => network_steps::action_problems(action),
        Action::Heartbeat(Heartbeat::Silent | Heartbeat::Heard) => {
            let starts = |step: &&Step| matches!(step.action, Action::Heartbeat(Heartbeat::Start));
            vec![problem_if(
                !earlier.iter().any(starts),
                "no heartbeat is running; add an earlier step with `heartbeat: start`",
            )]
        }
        Action::Listen(listen) => vec![
            problem_if(
                listen.on.len() * listen.over.len() > MAX_LISTENERS,
                "makes over 16 listeners; split the step",
            ),
            problem_if(
                listen.over.contains(&Protocol::Icmp),
                "nothing listens for icmp; use tcp or udp",
            ),
            problem_if(
                listen
                    .on
                    .iter()
                    .any(|on| !on.is_loopback() && !on.is_unspecified()),
                "`on` takes 0.0.0.0, 127.0.0.1, :: and ::1",
            ),
        ],
        Action::Mint(mint) => vec![
            caller(&mint.caller),
            problem_if(
                mint.save.is_some() && mint.expect != Answer::Allowed,
                "a refused mint returns no token; remove `save`",
            ),
            problem_if(
                mint.expires_within.is_some() && mint.expect != Answer::Allowed,
                "a refused mint returns no token; remove `expires_within`",
            ),
            mint.audit.as_ref().and_then(recorded_problem),
        ],
        Action::Call(call) => vec![
            caller(&call.caller),
            call.token.as_ref().and_then(require_saved),
            problem_if(
                (call.expect == Answer::Allowed) != call.returns.is_some(),
                "an allowed call needs `returns`, and a refused one has none",
            ),
        ],
        Action::Request(request) => {
            let callers = match request.port {
                BrokerPort::Jail => &CALLERS[..],
                BrokerPort::Admin => &ADMIN_CALLERS,
            };
            let mut problems = vec![
                unknown_name(&request.caller, callers, "is not a caller"),
                request.token.as_ref().and_then(require_saved),
            ];
            problems.extend(request_problems(request));
            problems
        }
        Action::Ticket(ticket) => {
            vec![unknown_name(
                &ticket.worker,
                &AGENTS[1..],
                "is not one of the lab's workers",
            )]
        }
        Action::Enrol(enrol) => vec![agent(&enrol.applicant), require_saved(&enrol.ticket)],
        Action::Start(start) => {
            let blank = start
                .error
                .as_ref()
                .is_some_and(|text| text.trim().is_empty());
            start
                .agents
                .iter()
                .map(agent)
                .chain([problem_if(
                    blank,
                    "any failure would match an empty `error`",
                )])
                .collect()
        }
        Action::Apply(apply) => vec![
            problem_if(
                matches!(&apply.expect, ApplyExpectation::Error(text) if text.trim().is_empty()),
                "any failure would match an empty `error`",
            ),
            problem_if(
                !apply.finds.is_empty() && apply.expect != ApplyExpectation::Rebuilt,
                "only a rebuild names drift; remove `finds`, or write `expect: rebuilt`",
            ),
        ],
        Action::Exec(exec) => vec![problem_if(
            exec.expect.is_blank(),
            "an empty text would match a script that never ran; expect a word",
        )],
        Action::Alter(alter) => vec![require_saved(&alter.token)],
        Action::Broker(BrokerAction::Revoke(name)) => vec![agent(name)],
        Action::Broker(BrokerAction::Restart) => {
            let mut since_apply = earlier
                .iter()
                .rev()
                .map(|step| &step.action)
                .take_while(|action| !matches!(action, Action::Apply(_)));
            vec![problem_if(
                since_apply.any(|action| matches!(action, Action::Broker(BrokerAction::Reload(_)))),
                "the lab cannot restart a reloaded broker; restart it before the reload",
            )]
        }
        Action::Broker(BrokerAction::Reload(reload)) => reload.withdraw.iter().map(agent).collect(),
        Action::Run(run) => vec![
            problem_if(
                run.save.is_some() && run.from.len() > 1,
                "`save` takes one source",
            ),
            problem_if(
                run.prints
                    .as_ref()
                    .is_some_and(|text| text.trim().is_empty()),
                "a script that never ran prints nothing too; have it print a word, and expect that",
            ),
        ],
        _ => Vec::new(),
    };
    if let Some((Answer::Failed(reason), _)) = step.action.answer() {
        problems.push(problem_if(
            reason != Reason::UpstreamUnavailable,
            "`failed` takes only `upstream-unavailable`; use `refused` for other reasons",
        ));
    }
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
        problems.push(match twin {
            Some(twin) => unknown_name(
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
    problems.into_iter().flatten().collect()
}

fn request_problems(request: &Request) -> Vec<Option<String>> {
    let is_allowed = request.expect == Answer::Allowed;
    let is_admin = request.port == BrokerPort::Admin;
    let has_text = request
        .contains
        .as_ref()
        .is_some_and(|text| !text.is_empty());
    // Some admin routes and every MCP notification have an empty reply.
    let needs_text = !is_admin && request.upstream.is_none() && request.certifies.is_none();
    let has_recorder = ["/mcp/", "/llm/"]
        .iter()
        .any(|prefix| request.route.contains(prefix))
        && !request.route.contains(" /mcp/db");
    let checks = [
        (
            !request.route.contains(" /"),
            "write `route` as a method and a path, such as `GET /tools`",
        ),
        (
            if is_allowed {
                needs_text && !has_text
            } else {
                has_text
            },
            "an allowed request needs `contains`, and a refused one has none",
        ),
        (
            !request.lacks.is_empty() && !has_text,
            "an empty reply lacks everything too; add `contains`",
        ),
        (
            !is_allowed && (request.certifies.is_some() || request.upstream.is_some()),
            "only an allowed request takes `certifies` or `upstream`",
        ),
        (
            request.upstream.is_some() && !has_recorder,
            "only the external tools and the model API record what they receive; remove `upstream`",
        ),
        (
            is_admin && !request.headers.is_empty(),
            "a request to the admin port takes no `headers`; choose the token with `as` or `token`",
        ),
        (
            request.padding > 0 && !request.body.contains("$PADDING"),
            "`padding` replaces `$PADDING`, and the body has none",
        ),
    ];
    let mut problems = Vec::from(checks.map(|(wrong, message)| wrong.then(|| message.to_owned())));
    problems.extend(
        request
            .upstream
            .iter()
            .chain(&request.audit)
            .map(recorded_problem),
    );

    let mut sent = format!("{}\n{}", request.route, request.body);
    sent.extend(
        request
            .headers
            .iter()
            .map(|(name, value)| format!("\n{name}: {value}")),
    );
    let sent = sent.to_lowercase();
    let absent = request.upstream.iter().flat_map(|upstream| &upstream.lacks);
    problems.extend(absent.map(|text| {
        let was_sent = text == "$API_KEY" || sent.contains(&text.to_lowercase());
        (!was_sent).then(|| {
            format!(
                "the request does not hold `{text}`, so the upstream would always lack it; send it"
            )
        })
    }));
    problems
}

fn recorded_problem(recorded: &Recorded) -> Option<String> {
    let is_blank = recorded.has.iter().all(|text| text.trim().is_empty());
    is_blank
        .then(|| "any record would match an empty `has`; name some text of the record".to_owned())
}

fn probe_problems(step: &Step, probe: &ProbeStep, all: &[&Step]) -> Vec<Option<String>> {
    let targets = probe.targets();
    let stopped = all
        .iter()
        .any(|other| matches!(&other.action, Action::StopRepeating(name) if *name == step.name));
    let repeated_probes = all
        .iter()
        .filter(|other| matches!(&other.action, Action::Probe(probe) if probe.repeat))
        .count();
    let one_stream = probe.from.len() == 1
        && probe.families.len() == 1
        && matches!(targets[..], [(_, Protocol::Tcp)]);
    let udp_over_ipv6 = *probe.families == [crate::policy::Family::Ipv6]
        && targets.iter().all(|target| target.1 == Protocol::Udp);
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
            targets.is_empty(),
            "has no target; add `to`, `tcp`, `udp` or `icmp`",
        ),
        (
            probe.to.is_empty() && !probe.over.is_empty(),
            "`over` applies to the targets in `to`, and there are none",
        ),
        (
            targets.len() * probe.from.len() > MAX_PROBES,
            "makes over 512 probes; split the step",
        ),
        (
            probe.repeat && (!stopped || probe.expect == Delivery::Reached),
            "`repeat` is for a probe that is blocked, and needs a `stop_repeating` step",
        ),
        (
            probe.repeat && probe.connection.is_some(),
            "a repeated probe makes new connections; remove `connection`",
        ),
        (
            probe.repeat && repeated_probes > 1,
            "a scenario can repeat only one probe",
        ),
        (
            probe.connection.is_some() && !one_stream,
            "`connection` takes one source, one TCP target and one family",
        ),
    ];
    let mut problems: Vec<_> = checks
        .into_iter()
        .map(|(wrong, message)| wrong.then(|| message.to_owned()))
        .collect();
    problems.extend(network_steps::probe_problems(probe));
    let behind_pasta = probe.from.contains(&shared::Source::Container);
    problems.extend(targets.into_iter().map(|(target, protocol)| match target {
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
        Target::Place(Place::LanTarget) if probe.expect == Delivery::Reached => Some(
            "`lan-target` is sent no nonce, so it cannot be `reached`; expect `dropped`".into(),
        ),
        Target::Place(place) if protocol == Protocol::Icmp && place != Place::HostLanNeighbour => {
            Some(format!("`{place}` cannot receive icmp; only a decoy can"))
        }
        _ => None,
    }));
    problems
}

fn sabotage_problems(sabotage: &Sabotage, scenario: &Scenario) -> Vec<String> {
    let postures: Vec<Posture> = sabotage
        .postures
        .iter()
        .copied()
        .filter(|posture| scenario.postures.contains(posture))
        .collect();
    let steps: Vec<_> = scenario
        .steps
        .iter()
        .filter(|step| {
            postures
                .iter()
                .all(|posture| step.postures.contains(posture))
        })
        .collect();
    let names: Vec<&str> = steps.iter().map(|step| &*step.name).collect();
    let checks: Vec<&str> = steps
        .iter()
        .filter(|step| step.action.is_check())
        .map(|step| &*step.name)
        .collect();
    let credentials: Vec<&str> = steps
        .iter()
        .copied()
        .chain(&sabotage.steps)
        .filter_map(saved_name)
        .chain(CALLERS)
        .chain(["operator"])
        .collect();
    let position = |name: &Name| names.iter().position(|other| *other == &**name);

    let mut problems = vec![unknown_name(
        &sabotage.breaks,
        &checks,
        "is not a step that expects something in all of the sabotage's postures",
    )];
    problems.extend(
        sabotage
            .at
            .iter()
            .chain(&sabotage.skip)
            .map(|name| unknown_name(name, &names, "is not a step")),
    );
    let swapped = sabotage.swap.iter().flat_map(|(bad, good)| [bad, good]);
    problems.extend(
        swapped.map(|name| unknown_name(name, &credentials, "is not a caller, or anything saved")),
    );
    let mut earlier = steps[..position(sabotage.start()).unwrap_or(0)].to_vec();
    let all = Vec::from_iter(steps.iter().copied().chain(&sabotage.steps));
    for step in &sabotage.steps {
        let own = step_problems(step, &earlier, &all).into_iter();
        problems.extend(own.map(|problem| Some(format!("in its step `{}`: {problem}", step.name))));
        earlier.push(step);
    }
    let Sabotage {
        guest_root,
        config,
        swap,
        skip,
        steps: added_steps,
        forward,
        ..
    } = sabotage;
    let breaks_nothing = guest_root.is_none()
        && config.is_empty()
        && swap.is_empty()
        && skip.is_none()
        && added_steps.is_empty()
        && !forward;
    let checks = [
        (
            breaks_nothing,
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
    problems.extend(checks.map(|(wrong, message)| wrong.then(|| message.to_owned())));
    problems.into_iter().flatten().collect()
}

fn saved_name(step: &Step) -> Option<&str> {
    match &step.action {
        Action::Mint(mint) => mint.save.as_deref(),
        Action::Run(run) => run.save.as_deref(),
        Action::Ticket(ticket) => Some(&ticket.save),
        Action::Alter(alter) => Some(&alter.save),
        _ => None,
    }
}

/// If `name` is not in `known`, returns the complaint with a suggestion.
fn unknown_name(name: &Name, known: &[&str], complaint: &str) -> Option<String> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_whose_check_could_not_fail_is_refused() {
        let mistakes = [
            (
                "route: POST /mcp/notes/, upstream: { has: [a], lacks: [cookie] }",
                "does not hold `cookie`",
            ),
            (
                "route: POST /mcp/notes/, upstream: { has: [] }",
                "empty `has`",
            ),
            (
                "route: POST /mcp/db/, upstream: { has: [a] }",
                "remove `upstream`",
            ),
            (
                "route: POST /renew, certifies: worker, lacks: [a]",
                "add `contains`",
            ),
            (
                "route: GET /tools, contains: a, padding: 9",
                "the body has none",
            ),
            ("route: POST /reload, port: admin", "is not a caller"),
            (
                "route: GET /tools, expect: { failed: no-token }",
                "takes only",
            ),
        ];
        for (keys, complaint) in mistakes {
            let text = format!(
                "id: a\nguarantee: capabilities\ntitle: A\nsteps: [{{ name: a, request: {{ as: worker, {keys} }} }}]"
            );
            let error = Scenario::read(&Source::new("a.yaml", &text), "a.yaml").unwrap_err();
            assert!(error.to_string().contains(complaint), "{error}");
        }
    }
}
