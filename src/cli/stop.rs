//! `lever stop` and `lever destroy`: shut an instance down.

use anyhow::Result;
use clap::Args;

use super::ConfigArg;
use super::jail::open_for_control;
use super::output::print;
use crate::config;
use crate::host::backend::Halt;
use crate::util::exit::Exit;
use crate::util::{process, progress};

pub fn stop(config: ConfigArg) -> Result<Exit> {
    let jail = open_for_control(&config)?;
    process::catch_interrupts()?;
    progress::step("Stopping the jail", || jail.stop(Halt::Shutdown))?;
    print(&format!(
        "{} is {}.",
        jail.config.machine_name(),
        jail.backend.state()?
    ))?;
    Ok(Exit::Ok)
}

#[derive(Args)]
#[command(after_help = "Examples:\n  lever destroy\n  lever destroy --force")]
pub struct DestroyArgs {
    #[command(flatten)]
    config: ConfigArg,
    /// Delete a private copy even if it has work that was not pulled
    #[arg(long)]
    force: bool,
}

pub fn destroy(DestroyArgs { config, force }: DestroyArgs) -> Result<Exit> {
    let jail = open_for_control(&config)?;
    process::catch_interrupts()?;
    if !force {
        super::copy::refuse_to_drop_work(&jail)?;
    }
    let is_known = jail.config.state_dir().exists() || jail.backend.exists().unwrap_or(true);
    progress::step("Removing the jail", || jail.destroy())?;
    if !is_known {
        let (name, state) = (jail.config.machine_name(), config::STATE_DIR);
        let advice = format!(
            "If you moved {state} while the VM was running, move it back and run this command again"
        );
        return print(&format!(
            "No machine {name} was found, and there is no saved state. {advice}."
        ))
        .map(|()| Exit::Ok);
    }
    print(&format!(
        "{} is gone. The tree is untouched.",
        jail.config.machine_name()
    ))?;
    Ok(Exit::Ok)
}
