//! Compares two runs, and decides whether the new run is a regression.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::attacker_changes::{self, AttackerChange};
use super::lost_checks::{MissingChecks, missing_checks};
use super::merge::{CaseKey, case_key};
use super::{run_kind, run_summary};
use crate::policy::Posture;
use crate::results::address_kind::HostProbe;
use crate::results::{BackendAlone, CaseResult, Guarantee, Run, Verdict};
use crate::util::exit::Exit;

#[derive(Debug, Serialize)]
pub struct Diff {
    diff_schema: u32,
    pub(super) old: String,
    pub(super) new: String,
    regressed: bool,
    /// How many cases have the same verdict in both runs.
    pub(super) unchanged: usize,
    pub(super) changes: Vec<Change>,
    pub(super) holds_against: Vec<AttackerChange>,
    pub(super) backend_alone: Vec<BackendChange>,
    pub(super) warnings: Vec<String>,
    /// The command that runs every scenario on the new run's backend.
    #[serde(skip)]
    pub(super) run_all_command: String,
    /// Whether the old run measured anything.
    #[serde(skip)]
    pub(super) comparable: bool,
}

#[derive(Debug, Serialize)]
pub(super) struct Change {
    pub kind: ChangeKind,
    pub guarantee: Guarantee,
    pub scenario: String,
    pub posture: Posture,
    #[serde(skip)]
    pub in_sandbox: bool,
    pub old: Option<Verdict>,
    pub new: Option<Verdict>,
    pub reason: Option<String>,
    /// Checks that held in the old run but not in the new, although the scenario's verdict is no worse.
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

/// A change in whether the backend delivers a probe that Lever's firewall lets through.
#[derive(Debug, Serialize)]
pub(super) struct BackendChange {
    pub scenario: String,
    pub posture: Posture,
    pub step: String,
    pub action: String,
    pub old: BackendAlone,
    pub new: BackendAlone,
}

/// Compares with a baseline that the user chose. A case that held in the baseline and is absent
/// from the new run is a regression.
pub fn diff(old: &Run, new: &Run) -> Diff {
    compare(old, new, Coverage::Whole)
}

/// Compares automatically with the backend's previous version. A case that the new run did not
/// select is listed as "not rerun", and is not a regression.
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

/// Whether the new run is expected to repeat the whole old run, or only the selected scenarios.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Coverage {
    Whole,
    Selected,
}

fn compare(old: &Run, new: &Run, coverage: Coverage) -> Diff {
    let replaced_by_stand_in = new.subject.stand_in && !old.subject.stand_in;
    let before = worst_cases(old);
    let after = if replaced_by_stand_in {
        BTreeMap::new()
    } else {
        worst_cases(new)
    };
    // A new Lever version may rename steps, so lost checks then say nothing about the backend.
    let same_checks = coverage == Coverage::Whole || old.lever_version == new.lever_version;
    let keys: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    let (mut changes, mut unchanged, mut addresses_differ) = (Vec::new(), 0, false);
    for key in keys {
        let (was, now) = (before.get(key).copied(), after.get(key).copied());
        let MissingChecks {
            lost: lost_checks,
            addresses_changed,
        } = was.zip(now).map(missing_checks).unwrap_or_default();
        let (old, new) = (was.map(|case| case.verdict), now.map(|case| case.verdict));
        let kind = match classify(old, new, coverage) {
            _ if !lost_checks.is_empty() && same_checks => Some(ChangeKind::Regressed),
            Some(ChangeKind::Improved)
                if was
                    .zip(now)
                    .is_some_and(|(was, now)| now.only_seems_better_than(was)) =>
            {
                Some(ChangeKind::NotRerun)
            }
            // The scenario was skipped because the host no longer has an address to probe.
            Some(ChangeKind::Regressed) if new == Some(Verdict::Skipped) && addresses_changed => {
                Some(ChangeKind::Changed)
            }
            None if !lost_checks.is_empty() => Some(ChangeKind::Changed),
            kind => kind,
        };
        addresses_differ |= addresses_changed;
        let Some(kind) = kind else {
            unchanged += usize::from(old == new);
            continue;
        };
        let (guarantee, scenario, posture) = key.clone();
        let reason = now.and_then(reason);
        let rerun = now
            .or(was)
            .map(|case| case.rerun.clone())
            .filter(|rerun| !rerun.is_empty());
        changes.push(Change {
            kind,
            guarantee,
            scenario,
            posture,
            in_sandbox: now.or(was).is_some_and(|case| case.in_sandbox),
            old,
            new,
            reason,
            lost_checks,
            rerun,
        });
    }
    changes.sort_by_key(|change| (change.kind, std::cmp::Reverse(change.new)));
    let holds_against = if replaced_by_stand_in {
        Vec::new()
    } else {
        attacker_changes::between(old, new, coverage)
    };
    let mut kinds = changes
        .iter()
        .map(|change| change.kind)
        .chain(holds_against.iter().map(|change| change.kind));
    Diff {
        diff_schema: 1,
        old: run_kind::display_name(old),
        new: run_kind::display_name(new),
        regressed: kinds.any(|kind| kind == ChangeKind::Regressed),
        unchanged,
        changes,
        holds_against,
        backend_alone: backend_changes(old, new),
        warnings: warnings(old, new, addresses_differ),
        run_all_command: run_summary::run_all_command(new),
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

/// Returns the worst result for each key. A self-test has several, one for each sabotage.
fn worst_cases(run: &Run) -> BTreeMap<CaseKey, &CaseResult> {
    let mut cases: Vec<_> = run.results.iter().collect();
    cases.sort_by_key(|case| case.verdict);
    let mut worst = BTreeMap::new();
    worst.extend(cases.into_iter().map(|case| (case_key(case), case)));
    worst
}

fn reason(case: &CaseResult) -> Option<String> {
    let deciding = case
        .evidence
        .iter()
        .find(|evidence| evidence.verdict == case.verdict && evidence.verdict != Verdict::Pass);
    let observed = || {
        deciding.map(|evidence| {
            format!(
                "{}: expected {}, observed {}",
                evidence.step, evidence.expected, evidence.observed
            )
        })
    };
    case.reason.clone().or_else(observed)
}

fn has_same_target(old: &Run, new: &Run) -> bool {
    old.routing().is_some() && new.routing().is_some() && old.lan_target() == new.lan_target()
}

fn backend_changes(old: &Run, new: &Run) -> Vec<BackendChange> {
    let evidence = [old, new]
        .into_iter()
        .flat_map(|run| &run.results)
        .flat_map(|case| &case.evidence);
    let mut host_probes = evidence
        .filter(|evidence| evidence.backend_alone.is_some())
        .filter_map(|evidence| HostProbe::parse(&evidence.action));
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

/// Returns what the backend alone did with each probe. A probe that was sent several times counts
/// as reached if any attempt arrived. Unless `by_kind` is set, all of the host's addresses in one
/// family count as one probe.
fn backend_alone(
    run: &Run,
    by_kind: bool,
    with_target: bool,
) -> BTreeMap<(&str, Posture, &str, &str), BackendAlone> {
    let mut outcomes = BTreeMap::new();
    for case in &run.results {
        for (evidence, alone) in case
            .evidence
            .iter()
            .filter_map(|evidence| Some((evidence, evidence.backend_alone?)))
        {
            let action = HostProbe::parse(&evidence.action)
                .filter(|_| !by_kind)
                .map_or(&*evidence.action, |probe| probe.family);
            let probe = (
                case.scenario.as_str(),
                case.posture,
                evidence.step.as_str(),
                action,
            );
            if (with_target || !evidence.is_of_lan_target())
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
            old.access.is_some() != new.access.is_some(),
            "Only one of the runs is a --policy run, so they have no check in common.",
        ),
        (
            was.backend != now.backend,
            "The runs are of different backends.",
        ),
        (was.prefix != now.prefix, "The runs had different prefixes."),
        (
            was.sealed != now.sealed,
            "Only one of the runs was sealed, and some probes run only in a sealed lab.",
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
            was.backend_version != now.backend_version
                && !has_same_target(old, new)
                && !new.is_of_sandbox(),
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
        worst_cases(run)
            .into_iter()
            .filter(|(_, case)| case.verdict == Verdict::Fail)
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
