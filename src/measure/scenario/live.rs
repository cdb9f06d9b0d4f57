//! Decides which steps of a user's scenario may run on a live jail.

use super::{Action, HostFact, Place, ProbeStep, Scenario, Target};
use crate::config::yaml::{Problem, Source};
use crate::measure::probe::shared;

const USE_THE_LAB: &str = "run this scenario with `lever acceptance --scenarios`";

/// Returns a problem for each part of the scenario that could change a live jail, or that needs
/// something that only the lab has.
pub fn problems(scenario: &Scenario, source: &Source) -> Vec<Problem> {
    let mut found = Vec::new();
    for (index, step) in scenario.steps.iter().enumerate() {
        if let Some(reason) = refusal(&step.action).filter(|_| !step.lab_only) {
            found.push(source.problem(&["steps", &index.to_string(), step.action.verb()], reason));
        }
    }
    if scenario.cleanup.is_some() {
        let reason = format!("`lever verify` runs no script of yours; remove it, or {USE_THE_LAB}");
        found.push(source.problem(&["cleanup"], reason));
    }
    found
}

fn refusal(action: &Action) -> Option<String> {
    let reason = match action {
        Action::Read(_) | Action::Mounts(_) | Action::GetWithoutCertificate(_) => return None,
        Action::Verify(_) | Action::Listen(_) | Action::Wait(_) => return None,
        Action::Process(_) | Action::Dial(_) | Action::State(_) => return None,
        Action::Host(fact) if !matches!(fact, HostFact::Stopped | HostFact::Destroyed) => {
            return None;
        }
        Action::Connect(connect)
            if connect.needs_no_seal()
                && *connect.from == [shared::Source::Guest]
                && connect.connection.is_none() =>
        {
            return None;
        }
        Action::Probe(probe) => probe_refusal(probe)?,
        Action::Run(_) => {
            "a script could change your jail or your files, so `lever verify` runs none; \
             check files with `read`"
        }
        // A new verb is refused until it is listed above.
        _ => {
            "this step changes the jail or needs the lab, so `lever verify` cannot take it; \
             add `lab_only: true` if it only prepares the lab"
        }
    };
    Some(format!("{reason}, or {USE_THE_LAB}"))
}

fn probe_refusal(probe: &ProbeStep) -> Option<&'static str> {
    use Place::{Admin, Broker, GuestLoopback, HostLan, HostPaths, NeighbourPort};
    let is_on_any_jail = |(target, _): &(Target, _)| {
        matches!(
            target,
            Target::Place(Broker | Admin | NeighbourPort | HostPaths | HostLan | GuestLoopback)
        )
    };
    if !probe.targets().iter().all(is_on_any_jail) {
        return Some(
            "an address needs a decoy, which would change your jail's routes, and some names \
             exist only in the lab; probe broker, admin, neighbour-port, host-paths, host-lan \
             or guest-loopback",
        );
    }
    if *probe.from != [shared::Source::Guest] {
        return Some(
            "`lever verify` starts no container, and probes only as the run user; write `from: guest`",
        );
    }
    if probe.layer.is_some() {
        return Some("`layer` takes one of your jail's firewalls away; remove it");
    }
    if probe.repeat || probe.as_reply || probe.connection.is_some() {
        return Some(
            "`lever verify` sends only plain probes; remove `repeat`, `as_reply` and `connection`",
        );
    }
    None
}
