//! `lever broker`, `revoke` and `reload`: run and control the broker.

use std::ffi::OsString;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use rustls::pki_types::ServerName;

use super::ConfigArg;
use super::output::print;
use crate::config;
use crate::host::agents::Dispatcher;
use crate::host::broker;
use crate::host::broker::Admin;
use crate::host::network::proxy_process::ProxyProcess;
use crate::util::exit::Exit;

#[derive(Subcommand)]
pub enum BrokerCommand {
    /// Run the broker in the foreground, without a VM
    #[command(
        after_help = "Example:\n  lever broker serve --alias host.lima.internal --alias 192.168.5.2"
    )]
    Serve {
        #[command(flatten)]
        config: ConfigArg,
        /// Add this DNS name or IP address to the broker's certificate; may be repeated
        #[arg(long, value_name = "NAME_OR_IP", value_parser = parse_alias)]
        alias: Vec<String>,
    },
    /// Invalidate every token minted so far. Agents can still mint new tokens
    #[command(after_help = "Example:\n  lever broker bump-epoch")]
    BumpEpoch(ConfigArg),
    #[command(hide = true)]
    KeepTool {
        program: OsString,
        arguments: Vec<OsString>,
    },
}

#[derive(Args)]
#[command(after_help = "Example:\n  lever revoke worker")]
pub struct RevokeArgs {
    /// The name of a worker or of the manager
    agent: String,
    #[command(flatten)]
    config: ConfigArg,
}

#[derive(Args)]
#[command(after_help = "Example:\n  $EDITOR lever.yaml && lever reload")]
pub struct ReloadArgs {
    #[command(flatten)]
    config: ConfigArg,
}

pub fn run(command: BrokerCommand) -> Result<Exit> {
    match command {
        BrokerCommand::Serve { config, alias } => {
            let config = config::load(config.path().as_deref())?;
            let dispatcher = Dispatcher::new(&config);
            broker::serve(config, &alias, Box::new(dispatcher))?
        }
        BrokerCommand::BumpEpoch(config) => {
            let epoch = broker::bump_epoch(&load_for_control(&config)?)?;
            print(&format!(
                "The epoch is now {epoch}. All earlier tokens are invalid."
            ))?;
        }
        BrokerCommand::KeepTool { program, arguments } => {
            broker::run_tool_shim(program, arguments)?
        }
    }
    Ok(Exit::Ok)
}

pub fn revoke(args: RevokeArgs) -> Result<Exit> {
    broker::revoke(&load_for_control(&args.config)?, &args.agent)
        .context("the revocation failed")?;
    print(&format!("Revoked {}.", args.agent))?;
    Ok(Exit::Ok)
}

pub fn reload(args: ReloadArgs) -> Result<Exit> {
    let config = config::load(args.config.path().as_deref())?;
    config::require_own_state(&config)?;
    super::jail::warn_about_mounts(&config);
    // The running broker listens on the applied config's port, which the file may have changed.
    let applied = config::applied_in(&config.root).ok().flatten();
    let admin = Admin::new(applied.as_ref().unwrap_or(&config));
    // A new tool's port must be closed in the egress proxy before the tool listens.
    ProxyProcess::new(&config, false).close_tool_ports()?;
    admin.reload()?;
    anyhow::ensure!(
        admin.epoch()?.config_hash == broker::config_hash(&config),
        "the broker reloaded the file that it was started with, which differs from {}; restart the broker with that config",
        config.path.display()
    );
    print("Reloaded the grants and tools.")?;
    Ok(Exit::Ok)
}

/// Loads the config without checking its paths. Revoking an agent and reading the audit log must
/// work even after an agent has damaged the tree, or the config has been broken.
pub fn load_for_control(config: &ConfigArg) -> Result<config::UncheckedConfig> {
    config::load_for_control(config.path().as_deref())
}

fn parse_alias(text: &str) -> Result<String, &'static str> {
    ServerName::try_from(text)
        .map(|_| text.to_owned())
        .map_err(|_| "give a DNS name or an IP address")
}
