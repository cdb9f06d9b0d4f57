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
pub use files::{read, read_baseline, save_all};
pub use matrix::Matrix;
pub use style::Style;

use crate::results::Run;
use grid::Grid;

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
    render_grid(&Grid::of_run(run), run, format, style)
}

fn render_grid(grid: &Grid, json: &impl serde::Serialize, format: Format, style: Style) -> String {
    match format {
        Format::Table => table::render(grid, style),
        Format::Json => escape::json(json),
        Format::Junit => junit::render(grid),
        Format::Markdown => markdown::render(grid),
        Format::Html => html::render(grid),
    }
}
