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
        /// A further name or address for the serving certificate; may be repeated
        #[arg(long, value_name = "NAME_OR_IP", value_parser = alias)]
        alias: Vec<String>,
    },
    /// End every token minted so far. Agents may mint again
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
    /// A worker's name, or the manager's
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
            let config = config::load(config.config.as_deref())?;
            let dispatcher = Dispatcher {
                config: config.path.clone(),
            };
            broker::serve(config, &alias, Box::new(dispatcher))?
        }
        BrokerCommand::BumpEpoch(config) => {
            let epoch = broker::bump_epoch(&load_for_control(&config)?)?;
            print(&format!(
                "The epoch is now {epoch}. Every earlier token is dead."
            ))?;
        }
        BrokerCommand::KeepTool { program, arguments } => broker::keeper::keep(program, arguments)?,
    }
    Ok(Exit::Ok)
}

pub fn revoke(args: RevokeArgs) -> Result<Exit> {
    broker::revoke(&load_for_control(&args.config)?, &args.agent)
        .context("the revocation failed")?;
    print(&format!("Revoked {}.", args.agent)).map(|()| Exit::Ok)
}

pub fn reload(args: ReloadArgs) -> Result<Exit> {
    let config = config::load(args.config.config.as_deref())?;
    config::require_own_state(&config)?;
    super::jail::warn_of_mounts(&config);
    let admin = Admin::new(
        &config::applied_in(&config.root)
            .ok()
            .flatten()
            .unwrap_or_else(|| config.clone()),
    );
    admin.reload()?;
    anyhow::ensure!(
        admin.epoch()?.config_hash == broker::config_hash(&config),
        "the broker reloaded the file that it was started with, which differs from {}; restart it with this one",
        config.path.display()
    );
    print("Reloaded the grants and tools.").map(|()| Exit::Ok)
}

/// Stopping an agent, or asking what it did, must work even after it has damaged the tree, and after a bad edit of the config.
pub fn load_for_control(config: &ConfigArg) -> Result<config::Config> {
    config::load_for_control(config.config.as_deref())
}

fn alias(text: &str) -> Result<String, &'static str> {
    ServerName::try_from(text)
        .map(|_| text.to_owned())
        .map_err(|_| "give a DNS name or an IP address")
}
