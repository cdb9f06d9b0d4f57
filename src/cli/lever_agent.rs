//! The arguments of `lever-agent`, the program that Lever installs in the guest.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, Subcommand};

#[cfg(target_os = "linux")]
use crate::guest::container::boot;
use crate::guest::container::enrol::IdentityStore;
use crate::guest::container::{capability, gateway, manager};
#[cfg(target_os = "linux")]
use crate::measure::probe::helper;
use crate::util::{block_on, exit};

/// Lever's helper inside the jail.
#[derive(Parser)]
#[command(name = "lever-agent", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Trade the ticket for a certificate, unless the saved one still works
    #[command(
        after_help = "Example:\n  lever-agent enrol --bootstrap /run/lever/bootstrap.json --dir ~/.lever-id"
    )]
    Enrol(IdentityStore),
    /// Serve the broker's routes on loopback, adding this agent's certificate and LLM token
    #[command(
        after_help = "Example:\n  lever-agent gateway &\n  ANTHROPIC_BASE_URL=http://127.0.0.1:8462/llm claude"
    )]
    Gateway {
        #[command(flatten)]
        home: IdentityStore,
        /// A loopback address. Port 0 takes a free one; the URL is printed on stdout
        #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:8462", value_parser = loopback)]
        listen: SocketAddr,
        /// Renew the certificate this often, such as 2s or 1h, if that is before its half life
        #[arg(long, value_name = "DURATION", value_parser = gateway::parse_interval)]
        renew_every: Option<Duration>,
    },
    /// Be an MCP server on stdio, with the tools `request` and `delegate`
    #[command(
        after_help = "Example:\n  claude mcp add lever-capability -- lever-agent serve-capability"
    )]
    ServeCapability(IdentityStore),
    /// Direct workers, and send and read messages. In a container this is `lever-manager`
    #[command(
        bin_name = "lever-manager",
        after_help = "Example:\n  lever-manager agent start reports --task 'Summarise table A'"
    )]
    Manager(manager::Args),
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Boot(IdentityStore),
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Attach,
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Run {
        #[arg(last = true, required = true)]
        argv: Vec<String>,
    },
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Control { request: Option<String> },
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    ProbeServer,
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Source,
}

pub fn main() -> ExitCode {
    exit::finish("lever-agent", run(Cli::parse().command))
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Enrol(home) => drop(block_on(home.ensure_identity())?),
        Command::Gateway {
            home,
            listen,
            renew_every,
        } => block_on(gateway::serve(home, listen, renew_every))?,
        Command::ServeCapability(home) => block_on(capability::serve(home))?,
        Command::Manager(args) => block_on(manager::run(args))?,
        #[cfg(target_os = "linux")]
        Command::Boot(home) => return block_on(boot::boot(home)),
        #[cfg(target_os = "linux")]
        Command::Attach => boot::attach()?,
        #[cfg(target_os = "linux")]
        Command::Run { argv } => return boot::run(&argv),
        #[cfg(target_os = "linux")]
        Command::Control { request } => crate::guest::control::serve(request)?,
        #[cfg(target_os = "linux")]
        Command::ProbeServer => helper::run_server()?,
        #[cfg(target_os = "linux")]
        Command::Source => helper::run_prober()?,
    }
    Ok(ExitCode::SUCCESS)
}

fn loopback(text: &str) -> Result<SocketAddr, String> {
    match text.parse::<SocketAddr>() {
        Ok(address) if address.ip().is_loopback() => Ok(address),
        Ok(_) => {
            Err("whoever reaches the gateway acts as this agent, so use a loopback address".into())
        }
        Err(_) => Err("write it as 127.0.0.1:8462".into()),
    }
}
