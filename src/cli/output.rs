//! Writes a command's results to stdout.

use std::io::Write;

use anyhow::{Context, Result};

use crate::util::exit::Exit;
use crate::util::{ci_log, text};

/// Writes `text` and a line break to stdout. A closed pipe is not an error.
pub fn print(text: &str) -> Result<()> {
    print_if_read(text).map(drop)
}

/// Like [`print`], but returns `false` if the reader has closed the pipe.
pub fn print_if_read(text: &str) -> Result<bool> {
    match writeln!(std::io::stdout(), "{}", text.trim_end_matches('\n')) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write to stdout"),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&text::json(value, text::JsonLayout::Pretty)?)
}

/// Prints text that may quote a guest or a result file, escaped so that a CI runner does not take
/// it for a workflow command.
pub fn print_text(text: &str) -> Result<()> {
    print(&ci_log::escape_commands(text, ci_log::TEXT))
}

/// Prints one `label  value` line for each row.
pub fn print_rows(rows: &[(&str, String)]) -> Result<Exit> {
    let lines = rows
        .iter()
        .map(|(label, value)| format!("{label:<9} {}\n", text::one_line(value)));
    print(&ci_log::escape_commands(
        &String::from_iter(lines),
        ci_log::TEXT,
    ))?;
    Ok(Exit::Ok)
}
