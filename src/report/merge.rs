//! Several runs of one subject, as one.

use std::collections::{BTreeMap, HashSet};

use super::standing::Standing;
use crate::config::Posture;
use crate::results::{Entry, Guarantee, NotRun, Run, Verdict};

/// What makes two entries measurements of the same thing.
pub type Key = (Guarantee, String, Posture);

/// Which entry stands when several runs have the same scenario.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// The latest one that really measured it again.
    Latest,
    Worst,
}

pub fn key(entry: &Entry) -> Key {
    (entry.guarantee, entry.scenario.clone(), entry.posture)
}

/// The result has the date and the subject of the latest run.
pub fn merge(mut runs: Vec<Run>, keep: Keep) -> Option<Run> {
    runs.sort_by_key(|run| run.started_at);
    let mut entries = BTreeMap::new();
    let mut not_run = BTreeMap::new();
    let version = runs.last()?.lever_version.clone();
    for run in &mut runs {
        for entry in std::mem::take(&mut run.results) {
            let slot = (key(&entry), entry.sabotage.clone());
            let stands = match entries.get(&slot) {
                None => true,
                Some((when, _, old)) if keep == Keep::Latest && *when < run.started_at => {
                    supersedes(&entry, old)
                }
                Some((_, _, old)) => badness(&entry) >= badness(old),
            };
            let is_stale = entries.get(&slot).is_some_and(|(_, is_current, _)| !is_current);
            if !stands && is_stale && run.lever_version == version && entry.verdict == Verdict::Skipped {
                let Entry { scenario, guarantee, posture, .. } = entry;
                not_run.insert(slot.0, NotRun { scenario, guarantee, posture });
            } else if stands {
                entries.insert(slot, (run.started_at, run.lever_version == version, entry));
            }
        }
        // Another version of Lever may list scenarios that no longer exist.
        if run.lever_version == version {
            let left = std::mem::take(&mut run.not_run).into_iter();
            not_run.extend(left.map(|left| ((left.guarantee, left.scenario.clone(), left.posture), left)));
        }
    }
    // What an older Lever measured is shown, and is still left for this one to run.
    for ((key, _), _) in entries.iter().filter(|(_, (_, is_current, _))| *is_current) {
        not_run.remove(key);
    }
    let sealed = runs.iter().all(|run| run.subject.sealed);
    let mut merged = runs.pop()?;
    merged.subject.sealed = sealed;
    merged.results = entries.into_values().map(|(_, _, entry)| entry).collect();
    merged.not_run = not_run.into_values().collect();
    Some(merged)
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
    entry.evidence.iter().filter(|seen| seen.verdict == verdict).map(|seen| seen.step.as_str()).collect()
}

fn badness(entry: &Entry) -> Standing {
    Standing::of(entry.verdict, entry.sabotage.is_some())
}
