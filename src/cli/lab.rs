//! `lever lab`: hidden commands that Lever runs as child processes.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;

use crate::measure;
use crate::util::exit::Exit;

/// What a run starts Lever again for.
#[derive(Subcommand)]
pub enum LabCommand {
    TrySeal,
    Sweep { dir: PathBuf, lifeline: PathBuf },
}

pub fn run(command: LabCommand) -> Result<Exit> {
    match command {
        LabCommand::TrySeal => measure::lab::seal::enter()?,
        LabCommand::Sweep { dir, lifeline } => {
            crate::host::instance::janitor::sweep(&dir, &lifeline)?
        }
    }
    Ok(Exit::Ok)
}
