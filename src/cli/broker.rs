//! `lever broker`, `revoke`, `reload` and `audit`.

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use rustls::pki_types::ServerName;

use super::{ConfigArg, TextOrJson, print};
use crate::config;
use crate::host::agents::Dispatcher;
use crate::host::broker;
use crate::host::broker::Admin;
use crate::host::broker::audit::{Filter, Reader};
use crate::util::exit::Exit;
use crate::util::{ci_log, progress};

const FOLLOW_POLL: Duration = Duration::from_millis(200);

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

#[derive(Args)]
#[command(
    after_help = "Examples:\n  lever audit --denied --agent worker\n  lever audit --follow --format json"
)]
pub struct AuditArgs {
    #[command(flatten)]
    config: ConfigArg,
    /// Keep printing entries as they are written
    #[arg(short, long)]
    follow: bool,
    /// Show only refusals
    #[arg(long)]
    denied: bool,
    /// Show only what this agent did, what was done for it, and the uses of what it delegated
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// json prints one object a line
    #[arg(long, value_enum, default_value = "text")]
    format: TextOrJson,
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
            let epoch = broker::bump_epoch(&locate(&config)?)?;
            print(&format!(
                "The epoch is now {epoch}. Every earlier token is dead."
            ))?;
        }
        BrokerCommand::KeepTool { program, arguments } => broker::keeper::keep(program, arguments)?,
    }
    Ok(Exit::Ok)
}

pub fn revoke(args: RevokeArgs) -> Result<Exit> {
    broker::revoke(&locate(&args.config)?, &args.agent).context("the revocation failed")?;
    print(&format!("Revoked {}.", args.agent)).map(|()| Exit::Ok)
}

pub fn reload(args: ReloadArgs) -> Result<Exit> {
    let config = config::load(args.config.config.as_deref())?;
    config::require_own_state(&config)?;
    super::instance::warn_of_mounts(&config);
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

pub fn audit(args: AuditArgs) -> Result<Exit> {
    let filter = Filter {
        denied: args.denied,
        agent: args.agent,
    };
    let mut reader = Reader::new(&locate(&args.config)?.state_dir(), filter);
    let mut out = BufWriter::new(io::stdout().lock());
    let mut any = false;
    loop {
        let entry = reader.next_entry()?;
        let written = match (&entry, args.format) {
            (Some(entry), TextOrJson::Text) => {
                writeln!(
                    out,
                    "{}",
                    ci_log::escape_commands(&entry.to_string(), ci_log::TEXT)
                )
            }
            (Some(entry), TextOrJson::Json) => {
                writeln!(
                    out,
                    "{}",
                    crate::util::text::json(entry, crate::util::text::JsonLayout::Compact)?
                )
            }
            (None, _) => out.flush(),
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(Exit::Ok),
            written => written.context("cannot write to stdout")?,
        }
        match entry {
            Some(_) => any = true,
            None if args.follow => std::thread::sleep(FOLLOW_POLL),
            None => break,
        }
    }
    if !any {
        progress::say("The audit log has no such entries.");
    }
    Ok(Exit::Ok)
}

/// Stopping an agent, or asking what it did, must work even after it has damaged the tree, and after a bad edit of the config.
fn locate(config: &ConfigArg) -> Result<config::Config> {
    config::load_for_control(config.config.as_deref())
}

fn alias(text: &str) -> Result<String, &'static str> {
    ServerName::try_from(text)
        .map(|_| text.to_owned())
        .map_err(|_| "give a DNS name or an IP address")
}
