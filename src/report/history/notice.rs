//! The notice that tells the user to measure a backend again after it was upgraded.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use super::History;
use crate::report::run_kind::RunKind;
use crate::results::{Guarantee, Run, Subject};
use crate::util::text;

/// How many recent runs the notice reads. The limit keeps a long history from slowing `apply`.
const NOTICE_DEPTH: usize = 50;

/// The parts of a run that the upgrade notice needs.
struct RunCoverage {
    subject: Subject,
    lan_target: Option<SocketAddr>,
    measured: BTreeSet<Guarantee>,
}

impl RunCoverage {
    fn of(run: Run) -> Self {
        let measured = run.results.iter().filter(|case| case.verdict.is_measured());
        // The notice's command runs only built-in scenarios, so it asks only for their guarantees.
        let measured = measured.map(|case| case.guarantee);
        let measured = measured.filter(|guarantee| !guarantee.is_own()).collect();
        Self {
            lan_target: run.lan_target(),
            measured,
            subject: run.subject,
        }
    }
}

impl History {
    pub(super) fn upgrade_notice(&self, backend: &str, installed: &str) -> Option<String> {
        let recent = |kind| {
            let runs = self.newest_first(kind, backend).take(NOTICE_DEPTH);
            Vec::from_iter(runs.map(|(_, run)| RunCoverage::of(run)))
        };
        // Use stand-in runs only if there are no real runs, so that a stand-in cannot silence a
        // notice about the real backend.
        let runs = Some(recent(RunKind::Acceptance)).filter(|runs| !runs.is_empty());
        let runs = runs.unwrap_or_else(|| recent(RunKind::StandIn));
        let old = &runs
            .iter()
            .find(|run| run.subject.backend_version != installed)?
            .subject;
        let before = format!(
            "{}{}",
            old.backend_version,
            if old.stand_in { " (stand-in)" } else { "" }
        );
        let mut command = format!("lever acceptance --backend {backend}");
        // Suggest the last `--lan-target` with a caution, because on another network that address
        // may belong to a stranger's device.
        let target = runs.iter().find_map(|run| run.lan_target);
        command.extend(
            target.map(|target| format!(" --lan-target {}", text::shell_word(&target.to_string()))),
        );
        let run = if target.is_some() {
            "if its last --lan-target is still a device of yours, run"
        } else {
            "run"
        };
        let notice = if runs.first()?.subject.backend_version == installed {
            let lacking = &measured(&runs, &old.backend_version) - &measured(&runs, installed);
            let lacking: Vec<_> = lacking.iter().map(Guarantee::to_string).collect();
            if lacking.is_empty() {
                return None;
            }
            format!(
                "measured here on {backend} {before}, but not yet on {installed}: {}; {run}: {command}",
                lacking.join(", ")
            )
        } else {
            format!(
                "{backend} is now {installed}, but was last measured here at {before}; {run}: {command}"
            )
        };
        Some(text::one_line(&notice))
    }
}

fn measured(runs: &[RunCoverage], version: &str) -> BTreeSet<Guarantee> {
    let of_version = runs
        .iter()
        .filter(|run| run.subject.backend_version == version);
    of_version.flat_map(|run| &run.measured).copied().collect()
}
