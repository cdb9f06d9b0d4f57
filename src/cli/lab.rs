//! `lever lab`: hidden commands that Lever runs as child processes.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;

use crate::measure;
use crate::util::exit::Exit;

#[derive(Subcommand)]
pub enum LabCommand {
    /// Enter a sealed network namespace and exit, to find out whether this host allows that
    TrySeal,
    /// Run as one job of `lever acceptance --jobs`, which sends its requests to stdin
    Job,
    /// Run as the cleanup process, which removes a throwaway jail after its run has ended
    Sweep { dir: PathBuf, pipe: PathBuf },
    /// Keep the canaries of `lever measure` outside its sealed lab
    #[cfg(target_os = "linux")]
    Witness,
    /// Run as newuidmap or newgidmap in the lab of `lever measure`
    #[cfg(target_os = "linux")]
    MapIds {
        socket: PathBuf,
        map: String,
        numbers: Vec<u32>,
    },
}

pub fn run(command: LabCommand) -> Result<Exit> {
    match command {
        LabCommand::TrySeal => measure::lab::seal::enter()?,
        LabCommand::Job => measure::jobs::serve()?,
        LabCommand::Sweep { dir, pipe } => crate::host::instance::cleanup::run(&dir, &pipe)?,
        #[cfg(target_os = "linux")]
        LabCommand::Witness => measure::sandbox::witness::serve()?,
        #[cfg(target_os = "linux")]
        LabCommand::MapIds {
            socket,
            map,
            numbers,
        } => measure::sandbox::id_maps::request(&socket, &map, &numbers)?,
    }
    Ok(Exit::Ok)
}
