//! Several runs of one subject, as one.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;

use super::standing::Standing;
use crate::policy::Posture;
use crate::results::{Entry, Guarantee, NotRun, Run, Verdict};

/// What makes two entries measurements of the same thing.
pub type Key = (Guarantee, String, Posture);

/// Which entry stands when several runs have the same scenario.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// The latest one that really measured it again. Runs must be added oldest first.
    Latest,
    Worst,
}

pub fn key(entry: &Entry) -> Key {
    (entry.guarantee, entry.scenario.clone(), entry.posture)
}

/// Takes runs one at a time, so that its memory does not grow with their number.
pub struct Merger {
    keep: Keep,
    entries: BTreeMap<(Key, Option<String>), Kept>,
    /// What each version of Lever left out or skipped. Another version may list scenarios that no longer exist.
    not_run: BTreeMap<String, BTreeMap<Key, NotRun>>,
    /// The latest run, without its entries.
    latest: Option<Run>,
    sealed: bool,
}

struct Kept {
    entry: Entry,
    date: Option<Timestamp>,
    lever_version: String,
}

impl Merger {
    pub fn new(keep: Keep) -> Self {
        Self {
            keep,
            entries: BTreeMap::new(),
            not_run: BTreeMap::new(),
            latest: None,
            sealed: true,
        }
    }

    pub fn add(&mut self, mut run: Run) {
        let date = trusted_date(&run);
        let not_run = self.not_run.entry(run.lever_version.clone()).or_default();
        for left in std::mem::take(&mut run.not_run) {
            not_run.insert((left.guarantee, left.scenario.clone(), left.posture), left);
        }
        for entry in std::mem::take(&mut run.results) {
            if entry.verdict == Verdict::Skipped {
                let (guarantee, scenario, posture) = key(&entry);
                not_run.insert(
                    key(&entry),
                    NotRun {
                        scenario,
                        guarantee,
                        posture,
                    },
                );
            }
            let slot = (key(&entry), entry.sabotage.clone());
            let new = Kept {
                entry,
                date,
                lever_version: run.lever_version.clone(),
            };
            if self
                .entries
                .get(&slot)
                .is_none_or(|old| new.replaces(old, self.keep))
            {
                self.entries.insert(slot, new);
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

    /// The result has the date and the subject of the latest run.
    pub fn finish(mut self) -> Option<Run> {
        let mut merged = self.latest?;
        let mut not_run = self
            .not_run
            .remove(&merged.lever_version)
            .unwrap_or_default();
        // What an older Lever measured is shown, and is still left for this one to run.
        for ((key, _), kept) in &self.entries {
            if kept.lever_version == merged.lever_version {
                not_run.remove(key);
            }
        }
        merged.subject.sealed = self.sealed;
        merged.results = self.entries.into_values().map(|kept| kept.entry).collect();
        merged.not_run = not_run.into_values().collect();
        Some(merged)
    }
}

impl Kept {
    /// Where the dates do not tell which is later, the worse entry stands.
    fn replaces(&self, old: &Self, keep: Keep) -> bool {
        if keep == Keep::Latest && old.date.is_some() && old.date < self.date {
            return supersedes(&self.entry, &old.entry);
        }
        (badness(&self.entry), self.date) >= (badness(&old.entry), old.date)
    }
}

/// `None` sorts before every date, so a run from the future is never the latest.
pub fn trusted_date(run: &Run) -> Option<Timestamp> {
    (!run.is_dated_in_the_future()).then_some(run.started_at)
}

/// A run that skipped the steps which showed a failure or a limit does not clear it.
fn supersedes(new: &Entry, old: &Entry) -> bool {
    match (old.verdict, new.verdict) {
        (old, Verdict::Skipped) => old == Verdict::Skipped,
        (Verdict::Fail, Verdict::Inconclusive) => false,
        (Verdict::Fail | Verdict::Limit, now) if now < old.verdict => {
            steps(old, old.verdict).is_disjoint(&steps(new, Verdict::Skipped))
        }
        _ => true,
    }
}

fn steps(entry: &Entry, verdict: Verdict) -> HashSet<&str> {
    entry
        .evidence
        .iter()
        .filter(|seen| seen.verdict == verdict)
        .map(|seen| seen.step.as_str())
        .collect()
}

fn badness(entry: &Entry) -> Standing {
    Standing::of(entry.verdict, entry.sabotage.is_some())
}
