//! `lever audit`: prints the broker's audit log.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;

use super::broker::load_for_control;
use super::{ConfigArg, TextOrJson};
use crate::host::broker::audit::{Filter, Reader};
use crate::util::exit::Exit;
use crate::util::{ci_log, progress, text};

const FOLLOW_POLL: Duration = Duration::from_millis(200);

#[derive(Args)]
#[command(
    after_help = "Examples:\n  lever audit --denied --agent worker\n  lever audit --follow --format json"
)]
pub struct AuditArgs {
    #[command(flatten)]
    config: ConfigArg,
    /// Keep running, and print new records as they are written
    #[arg(short, long)]
    follow: bool,
    /// Show only refusals
    #[arg(long)]
    denied: bool,
    /// Show only this agent's requests, the actions taken for it, and uses of the tokens that it
    /// delegated
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// The output format. JSON has one object per line
    #[arg(long, value_enum, default_value = "text")]
    format: TextOrJson,
}

pub fn run(args: AuditArgs) -> Result<Exit> {
    let filter = Filter {
        denied: args.denied,
        agent: args.agent,
    };
    let mut reader = Reader::new(&load_for_control(&args.config)?.state_dir(), filter);
    let mut out = BufWriter::new(io::stdout().lock());
    let mut printed_any = false;
    loop {
        let record = reader.next_entry()?;
        let written = match (&record, args.format) {
            (Some(record), TextOrJson::Text) => {
                writeln!(
                    out,
                    "{}",
                    ci_log::escape_commands(&record.to_string(), ci_log::TEXT)
                )
            }
            (Some(record), TextOrJson::Json) => {
                writeln!(out, "{}", text::json(record, text::JsonLayout::Compact)?)
            }
            (None, _) => out.flush(),
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(Exit::Ok),
            written => written.context("cannot write to stdout")?,
        }
        match record {
            Some(_) => printed_any = true,
            None if args.follow => std::thread::sleep(FOLLOW_POLL),
            None => break,
        }
    }
    if !printed_any {
        progress::say("The audit log has no such entries.");
    }
    Ok(Exit::Ok)
}
