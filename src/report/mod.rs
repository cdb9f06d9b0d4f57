//! Reads results, and renders them: a run's report in five formats, the matrix, the diff of two
//! runs, and the history.
//!
//! Any string in a result may come from a guest or from someone else's file. `grid` and `notes`
//! hold such strings unescaped, and each format escapes them as it writes.

mod access;
mod attacker_changes;
mod cell_status;
mod diff;
mod diff_output;
mod escape;
mod files;
mod grid;
pub mod history;
mod html;
mod junit;
mod lost_checks;
mod markdown;
mod matrix;
mod merge;
mod notes;
mod run_kind;
mod run_summary;
mod sandbox_rows;
mod scope;
mod style;
mod table;
#[cfg(test)]
mod tests;

pub use diff::{Diff, diff, diff_after_upgrade};
pub use diff_output::DiffFormat;
pub use escape::json;
pub use files::{read, read_baseline, save_all};
use grid::Grid;
pub use matrix::Matrix;
pub use style::Style;

use crate::results::Run;
use crate::util::ci_log;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
    Junit,
    Markdown,
    Html,
}

/// Renders the report of one run. `style` affects only the table format.
pub fn render(run: &Run, format: Format, style: Style) -> String {
    render_grid(
        &Grid::of_run(run),
        || escape::json(&run.stored()),
        format,
        style,
    )
}

fn render_grid(grid: &Grid, json: impl FnOnce() -> String, format: Format, style: Style) -> String {
    let (output, escapes) = match format {
        Format::Json => return json(),
        Format::Table => (table::render(grid, style), ci_log::TEXT),
        Format::Junit => (junit::render(grid), ci_log::MARKUP),
        Format::Markdown => (markdown::render(grid), ci_log::TEXT),
        Format::Html => (html::render(grid), ci_log::MARKUP),
    };
    ci_log::escape_commands(&output, escapes)
}
