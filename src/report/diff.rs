//! What changed between two runs, and whether anything was lost.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::checks::{Missing, missing_checks};
use super::merge::{Key, key};
use super::{grid, standing};
use crate::policy::Posture;
use crate::results::address_kind::HostProbe;
use crate::results::{BackendAlone, Entry, Guarantee, Run, Verdict};
use crate::util::exit::Exit;

#[derive(Debug, Serialize)]
pub struct Diff {
    diff_schema: u32,
    pub(super) old: String,
    pub(super) new: String,
    regressed: bool,
    /// How many scenarios, counted once for each posture, are the same in both.
    pub(super) unchanged: usize,
    pub(super) changes: Vec<Change>,
    pub(super) backend_alone: Vec<BackendChange>,
    pub(super) warnings: Vec<String>,
    #[serde(skip)]
    pub(super) run_all: String,
    /// Whether the old run gives anything to compare with.
    #[serde(skip)]
    pub(super) comparable: bool,
}

#[derive(Debug, Serialize)]
pub(super) struct Change {
    pub kind: ChangeKind,
    pub guarantee: Guarantee,
    pub scenario: String,
    pub posture: Posture,
    pub old: Option<Verdict>,
    pub new: Option<Verdict>,
    pub reason: Option<String>,
    /// Checks that held, and that a scenario which still holds no longer shows to hold.
    pub lost_checks: Vec<String>,
    pub rerun: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum ChangeKind {
    Regressed,
    Changed,
    Improved,
    New,
    NotRerun,
}

/// A change in what the backend does to a probe that Lever's firewall lets through.
#[derive(Debug, Serialize)]
pub(super) struct BackendChange {
    pub scenario: String,
    pub posture: Posture,
    pub step: String,
    pub action: String,
    pub old: BackendAlone,
    pub new: BackendAlone,
}

/// Compares with a baseline that the user chose: whatever held there and is absent now is lost.
pub fn diff(old: &Run, new: &Run) -> Diff {
    compare(old, new, Coverage::Whole)
}

/// Compares with the previous version unasked: a scenario that this run left out is only "not rerun".
pub fn diff_after_upgrade(old: &Run, new: &Run) -> Diff {
    compare(old, new, Coverage::Selected)
}

impl Diff {
    pub fn regressed(&self) -> bool {
        self.regressed
    }

    pub fn exit(&self) -> Exit {
        match (self.regressed(), self.comparable) {
            (true, _) => Exit::Failed,
            (false, true) => Exit::Ok,
            (false, false) => Exit::Unmeasured,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Coverage {
    Whole,
    Selected,
}

fn compare(old: &Run, new: &Run, coverage: Coverage) -> Diff {
    let imitated = new.subject.stand_in && !old.subject.stand_in;
    let before = worst_entries(old);
    let after = if imitated {
        BTreeMap::new()
    } else {
        worst_entries(new)
    };
    // An upgrade of Lever itself may rename steps, which says nothing about the backend.
    let same_checks = coverage == Coverage::Whole || old.lever_version == new.lever_version;
    let keys: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    let (mut changes, mut unchanged, mut addresses_differ) = (Vec::new(), 0, false);
    for key in keys {
        let (was, now) = (before.get(key).copied(), after.get(key).copied());
        let Missing {
            lost: lost_checks,
            moved,
        } = was.zip(now).map(missing_checks).unwrap_or_default();
        let (old, new) = (
            was.map(|entry| entry.verdict),
            now.map(|entry| entry.verdict),
        );
        let kind = match classify(old, new, coverage) {
            _ if !lost_checks.is_empty() && same_checks => Some(ChangeKind::Regressed),
            // The host has no address left at which to probe it.
            Some(ChangeKind::Regressed) if new == Some(Verdict::Skipped) && moved => {
                Some(ChangeKind::Changed)
            }
            None if !lost_checks.is_empty() => Some(ChangeKind::Changed),
            kind => kind,
        };
        addresses_differ |= moved;
        let Some(kind) = kind else {
            unchanged += usize::from(old == new);
            continue;
        };
        let (guarantee, scenario, posture) = key.clone();
        let reason = now.and_then(reason);
        let rerun = now
            .or(was)
            .map(|entry| entry.rerun.clone())
            .filter(|rerun| !rerun.is_empty());
        changes.push(Change {
            kind,
            guarantee,
            scenario,
            posture,
            old,
            new,
            reason,
            lost_checks,
            rerun,
        });
    }
    changes.sort_by_key(|change| (change.kind, std::cmp::Reverse(change.new)));
    Diff {
        diff_schema: 1,
        old: standing::name(old),
        new: standing::name(new),
        regressed: changes
            .iter()
            .any(|change| change.kind == ChangeKind::Regressed),
        unchanged,
        changes,
        backend_alone: backend_changes(old, new),
        warnings: warnings(old, new, addresses_differ),
        run_all: grid::run_all(new),
        comparable: old.measured_something(),
    }
}

fn classify(old: Option<Verdict>, new: Option<Verdict>, coverage: Coverage) -> Option<ChangeKind> {
    use Verdict::{Fail, Inconclusive, Limit, Pass, Skipped};
    Some(match (old, new) {
        _ if old == new => return None,
        (None | Some(Skipped), None | Some(Skipped)) => return None,
        (_, None) if coverage == Coverage::Selected => ChangeKind::NotRerun,
        (_, Some(Fail)) | (Some(Pass), _) => ChangeKind::Regressed,
        (None | Some(Skipped), _) => ChangeKind::New,
        (_, Some(Pass)) | (Some(Fail), Some(Limit)) => ChangeKind::Improved,
        (Some(Limit), _) => ChangeKind::Regressed,
        (Some(Fail | Inconclusive), _) => ChangeKind::Changed,
    })
}

/// A self-test has an entry for each sabotage.
fn worst_entries(run: &Run) -> BTreeMap<Key, &Entry> {
    let mut entries: Vec<_> = run.results.iter().collect();
    entries.sort_by_key(|entry| entry.verdict);
    let mut worst = BTreeMap::new();
    worst.extend(entries.into_iter().map(|entry| (key(entry), entry)));
    worst
}

fn reason(entry: &Entry) -> Option<String> {
    let culprit = entry
        .evidence
        .iter()
        .find(|seen| seen.verdict == entry.verdict && seen.verdict != Verdict::Pass);
    let observed = || {
        culprit.map(|seen| {
            format!(
                "{}: expected {}, observed {}",
                seen.step, seen.expected, seen.observed
            )
        })
    };
    entry.reason.clone().or_else(observed)
}

fn has_same_target(old: &Run, new: &Run) -> bool {
    old.routing().is_some() && new.routing().is_some() && old.lan_target() == new.lan_target()
}

fn backend_changes(old: &Run, new: &Run) -> Vec<BackendChange> {
    let seen = [old, new]
        .into_iter()
        .flat_map(|run| &run.results)
        .flat_map(|entry| &entry.evidence);
    let mut host_probes = seen
        .filter(|seen| seen.backend_alone.is_some())
        .filter_map(|seen| HostProbe::parse(&seen.action));
    let (by_kind, same_target) = (
        host_probes.all(|probe| probe.kind.is_some()),
        has_same_target(old, new),
    );
    let backend_alone = |run| backend_alone(run, by_kind, same_target);
    let after = backend_alone(new);
    let changed = backend_alone(old).into_iter().filter_map(|(probe, old)| {
        let new = *after.get(&probe).filter(|new| **new != old)?;
        let (scenario, posture, step, action) = probe;
        Some(BackendChange {
            scenario: scenario.into(),
            posture,
            step: step.into(),
            action: action.into(),
            old,
            new,
        })
    });
    let mut changed: Vec<_> = changed.collect();
    changed.sort_by_key(|change| change.new == BackendAlone::Blocked);
    changed
}

/// A probe that was sent several times counts as reached if it ever was. Unless `by_kind`, the host's
/// addresses of one family are one probe.
fn backend_alone(
    run: &Run,
    by_kind: bool,
    with_target: bool,
) -> BTreeMap<(&str, Posture, &str, &str), BackendAlone> {
    let mut outcomes = BTreeMap::new();
    for entry in &run.results {
        for (seen, alone) in entry
            .evidence
            .iter()
            .filter_map(|seen| Some((seen, seen.backend_alone?)))
        {
            let action = HostProbe::parse(&seen.action)
                .filter(|_| !by_kind)
                .map_or(&*seen.action, |probe| probe.family);
            let probe = (
                entry.scenario.as_str(),
                entry.posture,
                seen.step.as_str(),
                action,
            );
            if (with_target || !seen.is_of_lan_target())
                && outcomes.get(&probe) != Some(&BackendAlone::Reached)
            {
                outcomes.insert(probe, alone);
            }
        }
    }
    outcomes
}

fn warnings(old: &Run, new: &Run, addresses_differ: bool) -> Vec<String> {
    let (was, now) = (&old.subject, &new.subject);
    let warnings = [
        (
            was.stand_in || now.stand_in,
            "A stand-in is made for tests, and measures no real backend.",
        ),
        (
            old.is_self_test() || new.is_self_test(),
            "A self-test's verdicts are of a jail broken on purpose.",
        ),
        (
            was.backend != now.backend,
            "The runs are of different backends.",
        ),
        (
            was.sealed != now.sealed,
            "Only one of the runs was sealed, and some probes need the seal.",
        ),
        (
            old.lever_version != new.lever_version,
            "Different versions of Lever made the runs; scenarios may differ.",
        ),
        (
            addresses_differ,
            "The host's addresses differ. Kinds of address that it no longer has were not compared.",
        ),
        (
            was.backend_version != now.backend_version && !has_same_target(old, new),
            "The backend's routing to other devices was not compared. Both runs must measure it, with the same --lan-target.",
        ),
        (
            new.started_at < old.started_at,
            "The new run is the earlier one. Are the two swapped?",
        ),
        (!old.measured_something(), "The old run measured nothing."),
    ];
    let mut warnings: Vec<_> = warnings
        .iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, text)| (*text).to_owned())
        .collect();
    let failing = |run| {
        worst_entries(run)
            .into_iter()
            .filter(|(_, entry)| entry.verdict == Verdict::Fail)
            .map(|(key, _)| key)
    };
    let failed: BTreeSet<_> = failing(old).collect();
    let still: BTreeSet<_> = failing(new)
        .filter(|key| failed.contains(key))
        .map(|(_, scenario, _)| scenario)
        .collect();
    if !still.is_empty() {
        warnings.push(format!(
            "Failing in both runs: {}.",
            Vec::from_iter(still).join(", ")
        ));
    }
    warnings
}
