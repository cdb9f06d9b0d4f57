//! `lever exec`: runs a command in the jail.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;

use super::ConfigArg;
use super::jail::open;
use crate::host::instance::GuestUser;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  lever exec -- ls /lever\n  lever exec shop/lever.yaml --agent manager -- bash"
)]
pub struct ExecArgs {
    #[command(flatten)]
    config: ConfigArg,
    /// Run the command in this agent's container
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Run the command as root in the VM. Root can change the guest's firewall
    #[arg(long, conflicts_with = "agent")]
    root: bool,
    /// The program and its arguments. Lever passes stdin, the output and the exit code through
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

pub fn run(args: ExecArgs) -> Result<ExitCode> {
    let (jail, terminal) = (open(&args.config)?, super::agents::terminal());
    let command = match &args.agent {
        Some(name) => jail.exec_in(jail.agent(name)?, &args.command, terminal.as_deref())?,
        None if args.root => jail.exec(GuestUser::Root, &args.command, terminal.as_deref())?,
        None => jail.exec(GuestUser::RunUser, &args.command, terminal.as_deref())?,
    };
    command.run().map(ExitCode::from)
}
