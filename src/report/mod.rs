//! Everything that reads results: the five formats, the history, the matrix and the diff.
//!
//! Any string in a result may come from a guest or a foreign file. `grid` and `notes` carry it raw,
//! and each format escapes it as it writes.

mod changes;
mod checks;
mod diff;
mod escape;
mod files;
mod grid;
pub mod history;
mod html;
mod junit;
mod markdown;
mod matrix;
mod merge;
mod notes;
mod standing;
mod style;
mod table;
#[cfg(test)]
mod tests;

pub use changes::DiffFormat;
pub use diff::{diff, diff_after_upgrade};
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

/// One run's report. Only the table heeds `style`.
pub fn render(run: &Run, format: Format, style: Style) -> String {
    render_grid(&Grid::of_run(run), || escape::json(run), format, style)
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
