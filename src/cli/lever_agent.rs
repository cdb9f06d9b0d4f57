//! The arguments of `lever-agent`, the program that Lever installs in the guest.

use std::io::{stdin, stdout};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, Subcommand};

#[cfg(target_os = "linux")]
use crate::guest::container::boot;
use crate::guest::container::enrol::IdentityStore;
use crate::guest::container::{capability, gateway, manager};
#[cfg(target_os = "linux")]
use crate::guest::control;
use crate::guest::copy;
#[cfg(target_os = "linux")]
use crate::measure::probe::in_guest;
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
        identity: IdentityStore,
        /// A loopback address. Port 0 takes a free one; the URL is printed on stdout
        #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:8462", value_parser = loopback)]
        listen: SocketAddr,
        /// Renew the certificate this often, such as 2s or 1h, if that is sooner than half of its lifetime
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
    /// Be a container's first process
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Boot(IdentityStore),
    /// Join an agent's terminal
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Attach { agent: String },
    /// Run a command with the environment of this container's agent
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Run {
        #[arg(long)]
        dir: Option<PathBuf>,
        #[arg(last = true, required = true)]
        argv: Vec<String>,
    },
    /// Be the root helper, and answer one request of the control protocol
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Control { request: Option<String> },
    /// Answer one request about the private copy in this directory
    #[command(hide = true)]
    Copy { tree: PathBuf },
    /// Connect stdin and stdout to a port in an agent's container
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Forward { agent: String, port: u16 },
    /// Be the guest's resolver
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Resolver,
    /// Be the runner's probe server
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    ProbeServer,
    /// Be one of the runner's probers
    #[cfg(target_os = "linux")]
    #[command(hide = true, name = "source")]
    Prober,
    /// Be the probe program of `lever measure`
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    SandboxProbe,
}

pub fn main() -> ExitCode {
    exit::finish("lever-agent", run(Cli::parse().command))
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Enrol(identity) => drop(block_on(identity.ensure_identity())?),
        Command::Gateway {
            identity,
            listen,
            renew_every,
        } => block_on(gateway::serve(identity, listen, renew_every))?,
        Command::ServeCapability(identity) => block_on(capability::serve(identity))?,
        Command::Manager(args) => block_on(manager::run(args))?,
        #[cfg(target_os = "linux")]
        Command::Boot(identity) => return block_on(boot::boot(identity)),
        #[cfg(target_os = "linux")]
        Command::Attach { agent } => control::relay::attach(&agent)?,
        #[cfg(target_os = "linux")]
        Command::Run { dir, argv } => return boot::run(dir.as_deref(), &argv),
        #[cfg(target_os = "linux")]
        Command::Control { request } => control::serve(request)?,
        Command::Copy { tree } => copy::serve(&tree, &mut stdin().lock(), &mut stdout().lock())?,
        #[cfg(target_os = "linux")]
        Command::Forward { agent, port } => control::relay::forward(&agent, port)?,
        #[cfg(target_os = "linux")]
        Command::Resolver => block_on(crate::guest::resolver::serve())?,
        #[cfg(target_os = "linux")]
        Command::ProbeServer => in_guest::run_server()?,
        #[cfg(target_os = "linux")]
        Command::Prober => in_guest::run_prober()?,
        #[cfg(target_os = "linux")]
        Command::SandboxProbe => crate::measure::sandbox::probe::run()?,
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
