//! Prints a finished run, adds it to the history, and compares it with an earlier run.

use std::path::Path;

use anyhow::Result;

use super::out_dir;
use super::output::print;
use crate::report::{self, Diff, DiffFormat, Format, Style, history};
use crate::results::Run;
use crate::util::{files, progress};

/// Returns the comparison with `baseline`, or else with the version that was measured before.
///
/// `saved` is the result of writing `out`. Its error waits until the run is printed and stored.
pub fn publish(
    run: &Run,
    saved: Result<()>,
    baseline: Option<&Run>,
    out: Option<&Path>,
    format: Format,
) -> Result<Option<Diff>> {
    let printed = print(&report::render(run, format, Style::for_stdout()));
    save_to_history(run);
    saved?;
    let diff = match baseline {
        Some(baseline) => Some(report::diff(baseline, run)),
        None => history::previous_version(run)
            .map(|previous| report::diff_after_upgrade(&previous, run)),
    };
    if let Some((out, diff)) = out.zip(diff.as_ref()) {
        let text = diff.render(DiffFormat::Markdown, Style::PLAIN);
        files::write_synced(&out.join(out_dir::DIFF), text.as_bytes())?;
    }
    printed?;
    match (&diff, format) {
        (None, _) => {}
        (Some(diff), Format::Table) => {
            print(&format!(
                "\n{}",
                diff.render(DiffFormat::Table, Style::for_stdout())
            ))?;
        }
        (Some(diff), _) => progress::say(diff.render(DiffFormat::Table, Style::PLAIN)),
    }
    Ok(diff)
}

/// Only warns on failure, because the run's exit code must reflect the measurement.
pub fn save_to_history(run: &Run) {
    if let Err(error) = history::save(run) {
        progress::warn(format_args!(
            "cannot save this run to the history: {error:#}"
        ));
    }
}
