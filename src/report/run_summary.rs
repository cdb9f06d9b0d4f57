//! The closing lines of a single run's report: the overall result, and what is left to run.

use std::collections::BTreeMap;

use super::cell_status::CellStatus;
use super::scope::{Coverage, Scope};
use super::style::Tone;
use crate::results::{BackendAlone, Mode, Run};
use crate::util::exit::Exit;
use crate::util::text;

pub struct RunSummary {
    pub tone: Tone,
    pub word: &'static str,
    /// Such as `1 fail, 4 pass, 2 not run (90 s)`.
    pub counts_text: String,
    /// The command that runs the scenarios that this run did not select.
    pub rest_command: Option<String>,
    /// A sentence on whether the backend itself routes to other devices on the LAN.
    pub routing: Option<String>,
    pub scope: Scope,
}

impl RunSummary {
    pub fn of(run: &Run) -> Self {
        let self_test = run.is_self_test();
        let mut counts = BTreeMap::new();
        for case in run.results.iter().filter(|case| !run.is_copy(case)) {
            *counts
                .entry(CellStatus::of(case.verdict, self_test))
                .or_insert(0) += 1;
        }
        let counts = counts
            .iter()
            .rev()
            .map(|(status, count)| format!("{count} {}", status.word().to_lowercase()));
        let unselected =
            (!run.not_run.is_empty()).then(|| format!("{} not run", run.not_run.len()));
        let mut counts_text = counts.chain(unselected).collect::<Vec<_>>().join(", ");
        if !run.measured_something() {
            counts_text = format!(
                "nothing was measured{}{counts_text}",
                if counts_text.is_empty() { "" } else { ": " }
            );
        }
        if run.duration_ms >= 1000 {
            counts_text += &format!(" ({} s)", run.duration_ms / 1000);
        }
        let coverage = Coverage::of_live_jail(run);
        if let Some(coverage) = &coverage {
            counts_text += &format!("; {}", coverage.describe());
        }
        let is_mostly_unmeasured =
            coverage.is_some_and(|rows| rows.unmeasured.len() > rows.measured.len());
        let (tone, word) = match run.exit() {
            Exit::Ok if is_mostly_unmeasured => (Tone::Caution, "PARTLY MEASURED"),
            Exit::Ok => (Tone::Good, "OK"),
            Exit::Unmeasured => (Tone::Caution, "INCOMPLETE"),
            Exit::Failed | Exit::BadInput => (Tone::Bad, "FAILED"),
        };
        let rest_command = (!run.not_run.is_empty() && run.mode != Mode::Verify)
            .then(|| run_all_command(run) + if self_test { " --self-test" } else { "" });
        Self {
            tone,
            word,
            counts_text,
            rest_command,
            routing: routing(run),
            scope: Scope::of(run),
        }
    }
}

/// Decoys inside the guest test only Lever's firewall rules. Only a probe of a real device, named
/// by `--lan-target`, shows where the backend itself routes.
fn routing(run: &Run) -> Option<String> {
    if run.mode != Mode::Acceptance || run.is_self_test() {
        return None;
    }
    Some(match (run.lan_target(), run.routing()) {
        (Some(target), Some(BackendAlone::Reached)) => {
            format!(
                "The backend routes to {target}, so only Lever's firewall keeps the jail from it."
            )
        }
        (Some(target), Some(BackendAlone::Blocked)) => {
            format!("The backend itself does not route to {target}.")
        }
        (Some(target), None) => format!("The backend's routing to {target} was not measured."),
        (None, _) => "The backend's routing to other devices was not measured. To measure it, add \
                 --lan-target ADDR:PORT, with an open TCP port of a device of yours."
            .to_owned(),
    })
}

/// The command that runs every scenario on the same backend as `run`.
pub fn run_all_command(run: &Run) -> String {
    let subject = &run.subject;
    if let Some(prefix) = &subject.prefix {
        let start = ["lever", "measure", "--name", &subject.backend, "--"];
        return text::shell_words(start.into_iter().chain(prefix.iter().map(String::as_str)));
    }
    // Repeat `--accel tcg`, or a host with KVM would put the new run in another matrix column.
    let accel = if subject.accel == "tcg" && !subject.stand_in {
        " --accel tcg"
    } else {
        ""
    };
    format!(
        "lever acceptance --backend {}{accel}",
        text::shell_word(&subject.backend)
    )
}
