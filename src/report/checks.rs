//! The checks inside a scenario, from one run to the next.

use std::collections::BTreeMap;

use crate::results::address_kind::{HOST_HAS_IT, HostProbe, NO_IPV6_ROUTE};
use crate::results::{Entry, Evidence, Verdict};

/// Checks that held in the old run, and that the new one does not show to hold.
#[derive(Default)]
pub struct Missing {
    /// Each as `step: action`. Only for a scenario that holds in both runs.
    pub lost: Vec<String>,
    /// Some could not be made on the host's new addresses, and none is missing for another reason.
    pub moved: bool,
}

pub fn missing_checks((was, now): (&Entry, &Entry)) -> Missing {
    let holds = |entry: &Entry| matches!(entry.verdict, Verdict::Pass | Verdict::Limit);
    if !holds(was) || now.verdict > Verdict::Limit {
        return Missing::default();
    }
    let after = checks(now);
    let mut families = BTreeMap::new();
    for (&(step, action), seen) in after
        .iter()
        .filter(|(_, seen)| seen.observed != NO_IPV6_ROUTE)
    {
        let Some(probe) = HostProbe::parse(action) else {
            continue;
        };
        let worst = families.entry((step, probe.family)).or_insert(seen.verdict);
        *worst = seen.verdict.max(*worst);
    }

    let (mut lost, mut moved) = (Vec::new(), false);
    for ((step, action), old) in checks(was)
        .into_iter()
        .filter(|(_, old)| old.verdict != Verdict::Skipped)
    {
        let new = after.get(&(step, action));
        let probe = HostProbe::parse(action);
        // A run that has no address of a family still says so, with a skip.
        let family = probe
            .and_then(|probe| families.get(&(step, probe.family)))
            .filter(|&&worst| worst <= old.verdict);
        let has_no_kind = probe.is_some_and(|probe| probe.kind.is_none());
        match (new, family) {
            (Some(new), _) if new.verdict != Verdict::Skipped && new.verdict <= old.verdict => {}
            (_, Some(&worst)) if has_no_kind && worst != Verdict::Skipped => {}
            (_, Some(_)) => moved = true,
            (Some(new), None) if new.observed == HOST_HAS_IT => moved = true,
            _ => lost.push(format!("{step}: {action}")),
        }
    }
    Missing {
        moved: moved && lost.is_empty(),
        lost: if holds(now) { lost } else { Vec::new() },
    }
}

/// The worst observation of each step and action.
fn checks(entry: &Entry) -> BTreeMap<(&str, &str), &Evidence> {
    let mut checks = BTreeMap::new();
    for seen in &entry.evidence {
        let worst = checks
            .entry((seen.step.as_str(), seen.action.as_str()))
            .or_insert(seen);
        if seen.verdict > worst.verdict {
            *worst = seen;
        }
    }
    checks
}
