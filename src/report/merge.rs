//! Merges several runs of the same backend and version into one run.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;

use super::cell_status::CellStatus;
use crate::policy::Posture;
use crate::results::{CaseResult, Guarantee, NotRun, Run, Verdict};

/// Two case results with the same key measure the same thing.
pub type CaseKey = (Guarantee, String, Posture);

/// Which result to keep when several runs have the same case.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// The latest result that really measured the case again. Add runs oldest first.
    Latest,
    Worst,
}

pub fn case_key(case: &CaseResult) -> CaseKey {
    (case.guarantee, case.scenario.clone(), case.posture)
}

/// Takes one run at a time, so that memory use does not grow with the number of runs.
pub struct Merger {
    keep: Keep,
    cases: BTreeMap<(CaseKey, Option<String>), Kept>,
    /// The unselected and skipped cases, by Lever version. Only the latest run's version is used,
    /// because another version may list scenarios that no longer exist.
    not_run: BTreeMap<String, BTreeMap<CaseKey, NotRun>>,
    /// The latest run, without its cases.
    latest: Option<Run>,
    sealed: bool,
}

struct Kept {
    case: CaseResult,
    date: Option<Timestamp>,
    lever_version: String,
}

impl Merger {
    pub fn new(keep: Keep) -> Self {
        Self {
            keep,
            cases: BTreeMap::new(),
            not_run: BTreeMap::new(),
            latest: None,
            sealed: true,
        }
    }

    pub fn add(&mut self, mut run: Run) {
        let date = trusted_date(&run);
        let not_run = self.not_run.entry(run.lever_version.clone()).or_default();
        for unselected in std::mem::take(&mut run.not_run) {
            not_run.insert(
                (
                    unselected.guarantee,
                    unselected.scenario.clone(),
                    unselected.posture,
                ),
                unselected,
            );
        }
        for mut case in std::mem::take(&mut run.results) {
            // The merged run has no `tested`, so each case must say this itself.
            case.own = run.is_own(&case);
            if case.verdict == Verdict::Skipped {
                let (guarantee, scenario, posture) = case_key(&case);
                not_run.insert(
                    case_key(&case),
                    NotRun {
                        scenario,
                        guarantee,
                        posture,
                        against: case.against,
                    },
                );
            }
            let id = (case_key(&case), case.sabotage.clone());
            let new = Kept {
                case,
                date,
                lever_version: run.lever_version.clone(),
            };
            if self
                .cases
                .get(&id)
                .is_none_or(|old| new.replaces(old, self.keep))
            {
                self.cases.insert(id, new);
            }
        }
        self.sealed &= run.subject.sealed;
        if self
            .latest
            .as_ref()
            .is_none_or(|latest| date >= trusted_date(latest))
        {
            self.latest = Some(run);
        }
    }

    /// Returns the merged run, which has the date and subject of the latest run.
    pub fn finish(mut self) -> Option<Run> {
        let mut merged = self.latest?;
        let mut not_run = self
            .not_run
            .remove(&merged.lever_version)
            .unwrap_or_default();
        // A case that only another Lever version measured is shown, but also stays in `not_run`.
        for ((key, _), kept) in &self.cases {
            if kept.lever_version == merged.lever_version {
                not_run.remove(key);
            }
        }
        // A scenario that the latest version does not have cannot raise what a guarantee holds
        // against, because no run of that version could measure it again.
        self.cases.retain(|(key, _), kept| {
            let case = &kept.case;
            let could_raise = case.verdict == Verdict::Pass
                && !case.own
                && case.attacker() > case.guarantee.attacker();
            !could_raise || kept.lever_version == merged.lever_version || not_run.contains_key(key)
        });
        merged.subject.sealed = self.sealed;
        // These hashes describe only the latest run.
        merged.tested = None;
        merged.results = self.cases.into_values().map(|kept| kept.case).collect();
        merged.not_run = not_run.into_values().collect();
        Some(merged)
    }
}

impl Kept {
    /// If the dates do not show which result is later, the worse result is kept.
    fn replaces(&self, old: &Self, keep: Keep) -> bool {
        if keep == Keep::Latest && old.date.is_some() && old.date < self.date {
            return supersedes(&self.case, &old.case);
        }
        (severity(&self.case), self.date) >= (severity(&old.case), old.date)
    }
}

/// Returns `None` for a run dated in the future. `None` sorts before every date, so such a run is
/// never the latest.
pub fn trusted_date(run: &Run) -> Option<Timestamp> {
    (!run.is_dated_in_the_future()).then_some(run.started_at)
}

/// Whether a later result replaces an earlier one. A failure or limit is not cleared by a run that
/// skipped the steps that showed it, nor by a result that was measured only in the other posture.
fn supersedes(new: &CaseResult, old: &CaseResult) -> bool {
    if new.only_seems_better_than(old) {
        return false;
    }
    match (old.verdict, new.verdict) {
        (old, Verdict::Skipped) => old == Verdict::Skipped,
        (Verdict::Fail, Verdict::Inconclusive) => false,
        (Verdict::Fail | Verdict::Limit, now) if now < old.verdict => {
            steps(old, old.verdict).is_disjoint(&steps(new, Verdict::Skipped))
        }
        _ => true,
    }
}

fn steps(case: &CaseResult, verdict: Verdict) -> HashSet<&str> {
    case.evidence
        .iter()
        .filter(|evidence| evidence.verdict == verdict)
        .map(|evidence| evidence.step.as_str())
        .collect()
}

fn severity(case: &CaseResult) -> CellStatus {
    CellStatus::of(case.verdict, case.sabotage.is_some())
}
