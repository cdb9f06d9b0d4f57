//! `lever matrix`: shows results side by side, or compares two results.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};

use super::output::print;
use crate::report;
use crate::report::{DiffFormat, Format, Matrix, Style};
use crate::util::exit::Exit;

const EXAMPLES: &str = "\
Examples:
  lever matrix                              this host's results and the shipped results
  lever matrix qemu/result.json lima/result.json
  lever matrix --sandboxes                  the results of `lever measure`
  lever matrix --format html > matrix.html
  lever matrix diff before.json after.json";

const DIFF_EXAMPLES: &str = "\
Examples:
  lever matrix diff before/result.json after/result.json
  lever matrix diff before after --format markdown";

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true, after_help = EXAMPLES)]
pub struct MatrixArgs {
    #[command(subcommand)]
    command: Option<MatrixCommand>,
    /// Result files, or directories written by --out [default: this host's history and the shipped
    /// results]
    #[arg(value_name = "RESULT")]
    results: Vec<PathBuf>,
    /// Show only the results that ship with Lever
    #[arg(long, conflicts_with = "results")]
    shipped: bool,
    /// Show only the sandboxes that `lever measure` has measured here, with a row for each scenario
    #[arg(long, conflicts_with_all = ["results", "shipped"])]
    sandboxes: bool,
    /// The output format
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Subcommand)]
enum MatrixCommand {
    /// List what changed between two results, and exit 1 if something got worse
    #[command(after_help = DIFF_EXAMPLES)]
    Diff {
        /// The earlier result, used as the baseline
        old: PathBuf,
        /// The result to compare with the baseline
        new: PathBuf,
        /// The output format
        #[arg(long, value_enum, default_value_t)]
        format: DiffFormat,
    },
}

pub fn run(args: MatrixArgs) -> Result<Exit> {
    if let Some(MatrixCommand::Diff { old, new, format }) = args.command {
        let diff = report::diff(&report::read(&old)?, &report::read(&new)?);
        print(&diff.render(format, Style::for_stdout()))?;
        return Ok(diff.exit());
    }
    let matrix = match args.results.as_slice() {
        [] if args.shipped => Matrix::shipped(),
        [] if args.sandboxes => Matrix::sandboxes(),
        [] => Matrix::known(),
        paths => Matrix::of_files(paths),
    }?;
    print(&matrix.render(args.format, Style::for_stdout()))?;
    Ok(Exit::Ok)
}
