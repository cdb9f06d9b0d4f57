//! Finds the checks within a scenario that held in one run and not in the next.
//!
//! A check is one pair of step and action.

use std::collections::BTreeMap;

use crate::results::address_kind::{HOST_HAS_IT, HostProbe, NO_IPV6_ROUTE};
use crate::results::{CaseResult, Evidence, Verdict};

/// Checks that held in the old run, but have no such evidence in the new run.
#[derive(Default)]
pub struct MissingChecks {
    /// The lost checks, each as `step: action`. Empty unless the scenario holds in both runs, or a
    /// sandbox fails it in both.
    pub lost: Vec<String>,
    /// True if checks are missing only because the host's addresses changed.
    pub addresses_changed: bool,
}

pub fn missing_checks((was, now): (&CaseResult, &CaseResult)) -> MissingChecks {
    if now.in_sandbox && (was.verdict, now.verdict) == (Verdict::Fail, Verdict::Fail) {
        return worse_checks(was, now);
    }
    let holds = |case: &CaseResult| matches!(case.verdict, Verdict::Pass | Verdict::Limit);
    if !holds(was) || now.verdict > Verdict::Limit {
        return MissingChecks::default();
    }
    let after = checks(now);
    let mut families = BTreeMap::new();
    for (&(step, action), evidence) in after
        .iter()
        .filter(|(_, evidence)| evidence.observed != NO_IPV6_ROUTE)
    {
        let Some(probe) = HostProbe::parse(action) else {
            continue;
        };
        let worst = families
            .entry((step, probe.family))
            .or_insert(evidence.verdict);
        *worst = evidence.verdict.max(*worst);
    }

    let (mut lost, mut addresses_changed) = (Vec::new(), false);
    for ((step, action), old) in checks(was)
        .into_iter()
        .filter(|(_, old)| old.verdict != Verdict::Skipped)
    {
        let new = after.get(&(step, action));
        let probe = HostProbe::parse(action);
        // A host with no address in a family still records a skipped probe for that family. If even
        // that is absent, the probe was dropped from the scenario, and counts as lost.
        let family = probe
            .and_then(|probe| families.get(&(step, probe.family)))
            .filter(|&&worst| worst <= old.verdict);
        let has_no_kind = probe.is_some_and(|probe| probe.kind.is_none());
        match (new, family) {
            (Some(new), _) if new.verdict != Verdict::Skipped && new.verdict <= old.verdict => {}
            (_, Some(&worst)) if has_no_kind && worst != Verdict::Skipped => {}
            (_, Some(_)) => addresses_changed = true,
            (Some(new), None) if new.observed == HOST_HAS_IT => addresses_changed = true,
            _ => lost.push(format!("{step}: {action}")),
        }
    }
    MissingChecks {
        addresses_changed: addresses_changed && lost.is_empty(),
        lost: if holds(now) { lost } else { Vec::new() },
    }
}

/// Most sandboxes fail some scenario by design, and a new hole must not hide behind that failure.
fn worse_checks(was: &CaseResult, now: &CaseResult) -> MissingChecks {
    let before = checks(was);
    let mut missing = MissingChecks::default();
    for ((step, action), new) in checks(now) {
        match (
            before.get(&(step, action)).map(|old| old.verdict),
            new.verdict,
        ) {
            (Some(Verdict::Fail), _) | (_, Verdict::Pass) => {}
            (None, _) if HostProbe::parse(action).is_some() => missing.addresses_changed = true,
            (Some(Verdict::Pass), _) | (_, Verdict::Fail) => {
                missing.lost.push(format!("{step}: {action}"));
            }
            _ => {}
        }
    }
    missing
}

/// Returns the worst observation for each pair of step and action.
fn checks(case: &CaseResult) -> BTreeMap<(&str, &str), &Evidence> {
    let mut checks = BTreeMap::new();
    for evidence in &case.evidence {
        let worst = checks
            .entry((evidence.step.as_str(), evidence.action.as_str()))
            .or_insert(evidence);
        if evidence.verdict > worst.verdict {
            *worst = evidence;
        }
    }
    checks
}
