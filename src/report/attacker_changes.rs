//! Finds the guarantees that hold against a different attacker in one run than in the next.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::diff::{ChangeKind, Coverage};
use super::lost_checks::missing_checks;
use super::merge::{CaseKey, case_key};
use crate::results::{Attacker, CaseResult, Guarantee, Holding, Run, Verdict};

#[derive(Debug, Serialize)]
pub(super) struct AttackerChange {
    pub kind: ChangeKind,
    pub guarantee: Guarantee,
    pub old: Holding,
    pub new: Holding,
}

/// The old and the new result of each case that both runs have.
type Pairs<'a> = BTreeMap<CaseKey, (&'a CaseResult, &'a CaseResult)>;

pub(super) fn between(old: &Run, new: &Run, coverage: Coverage) -> Vec<AttackerChange> {
    let before = BTreeMap::from_iter(old.results.iter().map(|case| (case_key(case), case)));
    let pair = |now| Some((case_key(now), (*before.get(&case_key(now))?, now)));
    let pairs: Pairs = new.results.iter().filter_map(pair).collect();
    let change = |guarantee: Guarantee| {
        let [was, now] = [old, new].map(|run| run.holding(guarantee).unwrap_or_default());
        // If the guarantee only gained or lost its usual attacker, its cases' changes say it all.
        let is_usual =
            |held: Holding| held.attacker.is_none() || held.attacker == guarantee.attacker();
        if was.attacker == now.attacker || (is_usual(was) && is_usual(now)) {
            return None;
        }
        let kind = match was.attacker {
            Some(lost) if now.attacker < was.attacker => {
                classify_drop(guarantee, lost, new, &pairs, coverage)
            }
            _ => classify_rise(guarantee, &pairs),
        };
        Some(AttackerChange {
            kind,
            guarantee,
            old: was,
            new: now,
        })
    };
    let guarantees = BTreeSet::from_iter(old.guarantees().chain(new.guarantees()));
    let mut changes: Vec<_> = guarantees.into_iter().filter_map(change).collect();
    changes.sort_by_key(|change| change.kind);
    changes
}

fn classify_drop(
    guarantee: Guarantee,
    lost: Attacker,
    new: &Run,
    pairs: &Pairs,
    coverage: Coverage,
) -> ChangeKind {
    let mut addresses_changed = false;
    let results = new.results.iter();
    for now in results.filter(|case| case.guarantee == guarantee && case.attacker() <= Some(lost)) {
        let pair = pairs.get(&case_key(now)).copied();
        let is_weakened = pair.is_some_and(|(was, _)| now.attacker() < was.attacker());
        if now.verdict > Verdict::Pass || is_weakened {
            return ChangeKind::Regressed;
        }
        if now.attacker() == Some(lost) && now.has_skipped() {
            if !pair.is_some_and(|pair| missing_checks(pair).addresses_changed) {
                return ChangeKind::Regressed;
            }
            addresses_changed = true;
        }
    }
    match coverage {
        _ if addresses_changed => ChangeKind::Changed,
        Coverage::Whole => ChangeKind::Regressed,
        Coverage::Selected => ChangeKind::NotRerun,
    }
}

/// A result that was copied from the other posture does not clear a failure that really ran.
fn classify_rise(guarantee: Guarantee, pairs: &Pairs) -> ChangeKind {
    let mut pairs = pairs.values();
    if pairs.any(|(was, now)| was.guarantee == guarantee && now.only_seems_better_than(was)) {
        ChangeKind::NotRerun
    } else {
        ChangeKind::Improved
    }
}
