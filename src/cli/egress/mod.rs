//! `lever egress`: what a jail may reach, and what it has tried to.

mod check;
mod edit;
mod log;
mod show;

use anyhow::Result;
use clap::Subcommand;

use crate::util::exit::Exit;

#[derive(Subcommand)]
pub enum EgressCommand {
    /// Add a host to allow_hosts, in lever.yaml and in the running jail
    #[command(
        after_help = "Examples:\n  lever egress allow npm\n  lever egress allow '*.example.org'\n  lever egress allow private:db.example.net:5432"
    )]
    Allow(edit::EditArgs),
    /// Remove a host from allow_hosts, and cut its open connections
    #[command(after_help = "Example:\n  lever egress remove api.example.com")]
    Remove(edit::EditArgs),
    /// Say which rule decides a connection. Exits with 1 if it is blocked. This sends nothing
    #[command(after_help = "Example:\n  lever egress check db.example.net:5432")]
    Check(check::CheckArgs),
    /// Show the hosts that the jail has asked for, and what its firewalls have dropped
    #[command(
        after_help = "Examples:\n  lever egress log --denied\n  lever egress log --follow --format json"
    )]
    Log(log::LogArgs),
    /// Print the IPv6 and IPv4 rules in iptables-restore format. This needs no VM
    #[command(after_help = "Example:\n  lever egress show --format json")]
    Show(show::ShowArgs),
}

pub fn run(command: EgressCommand) -> Result<Exit> {
    match command {
        EgressCommand::Allow(args) => edit::allow(args),
        EgressCommand::Remove(args) => edit::remove(args),
        EgressCommand::Check(args) => check::run(args),
        EgressCommand::Log(args) => log::run(args),
        EgressCommand::Show(args) => show::run(args),
    }
}
