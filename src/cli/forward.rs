//! `lever forward`: opens a port of an agent on the host's loopback.

use anyhow::Result;
use clap::Args;

use super::ConfigArg;
use super::jail::open_for_control;
use super::output::print;
use crate::config::Port;
use crate::host::agents::Forward;
use crate::util::exit::Exit;
use crate::util::{process, progress};

#[derive(Args)]
#[command(
    after_help = "Examples:\n  lever forward 3000\n  lever forward 8080:3000 --agent reports"
)]
pub struct ForwardArgs {
    /// The agent's port, or HOST-PORT:PORT. A host port of 0 takes a free one
    #[arg(value_name = "PORT", value_parser = parse_ports)]
    ports: (u16, u16),
    #[command(flatten)]
    config: ConfigArg,
    /// The agent that listens
    #[arg(long, value_name = "NAME", default_value = "manager")]
    agent: String,
}

pub fn run(args: ForwardArgs) -> Result<Exit> {
    let (jail, (host_port, port)) = (open_for_control(&args.config)?, args.ports);
    process::catch_interrupts()?;
    let forward = Forward::listen(&jail, jail.agent(&args.agent)?, host_port, port)?;
    print(&format!("http://127.0.0.1:{}", forward.host_port()?))?;
    progress::say(format_args!(
        "Forwarding to port {port} of {}. Press Ctrl-C to stop.",
        args.agent
    ));
    forward.serve().map(|()| Exit::Ok)
}

fn parse_ports(text: &str) -> Result<(u16, u16), String> {
    let (host, port) = text.split_once(':').unwrap_or((text, text));
    let port = port.parse::<Port>()?.get();
    let host = if host == "0" {
        0
    } else {
        host.parse::<Port>()?.get()
    };
    Ok((host, port))
}
