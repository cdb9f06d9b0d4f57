//! `lever egress log`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use crate::cli::jail::open_for_control;
use crate::cli::output::print_if_read;
use crate::cli::{ConfigArg, TextOrJson};
use crate::host::backend::State;
use crate::host::instance::Instance;
use crate::host::network::proxy::log::{Record, Subject};
use crate::policy::Protocol;
use crate::policy::names::{AllowEntry, Destination, EgressRule};
use crate::util::exit::Exit;
use crate::util::{ci_log, progress, text};

const PROXY_POLL: Duration = Duration::from_millis(200);
/// Asking the guest for its counts takes a process there.
const FIREWALL_POLL: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct LogArgs {
    #[command(flatten)]
    config: ConfigArg,
    /// Show only what was blocked
    #[arg(long)]
    denied: bool,
    /// Keep running, and print a record again whenever its count changes
    #[arg(short, long)]
    follow: bool,
    /// The output format. JSON has one object per line
    #[arg(long, value_enum, default_value = "text")]
    format: TextOrJson,
}

#[derive(Serialize)]
struct JsonRecord<'a> {
    #[serde(flatten)]
    record: &'a Record,
    denied: bool,
}

struct Printer<'a> {
    args: &'a LogArgs,
    /// The counts in the last records of each source.
    counts: [HashMap<Subject, u64>; 3],
    lines: usize,
}

pub fn run(args: LogArgs) -> Result<Exit> {
    let instance = open_for_control(&args.config)?;
    let mut printer = Printer {
        args: &args,
        counts: Default::default(),
        lines: 0,
    };
    // The host's records come first, because the guest can delay its answer.
    let mut firewalls_read = None::<Instant>;
    let records = loop {
        let records = instance.proxy_records()?;
        let mut is_read = printer.print_changed(0, records.clone())?;
        if firewalls_read.is_none_or(|at| at.elapsed() >= FIREWALL_POLL) {
            if instance.backend.state()? == State::Running {
                let sources = [
                    Instance::host_firewall_records,
                    Instance::guest_firewall_records,
                ];
                for (index, source) in (1..).zip(sources) {
                    match source(&instance) {
                        Ok(records) => is_read &= printer.print_changed(index, records)?,
                        Err(error) => progress::warn(format_args!(
                            "a firewall's counts are missing: {error:#}"
                        )),
                    }
                }
            }
            firewalls_read = Some(Instant::now());
        }
        if !args.follow || !is_read {
            break records;
        }
        std::thread::sleep(PROXY_POLL);
    };
    if printer.lines == 0 {
        progress::say("The egress log has no such records.");
    } else if let Some(entry) =
        latest_to_allow(&records).filter(|_| args.format == TextOrJson::Text)
    {
        progress::say(format_args!("To allow a host: lever egress allow {entry}"));
    }
    Ok(Exit::Ok)
}

impl Printer<'_> {
    /// Returns `false` if the reader has closed the pipe.
    fn print_changed(&mut self, source: usize, mut records: Vec<Record>) -> Result<bool> {
        records.retain(|record| !self.args.denied || record.subject.rule.is_denial());
        records.sort_by(|a, b| (a.last, &a.subject).cmp(&(b.last, &b.subject)));
        let counts = records.iter().map(|own| (own.subject.clone(), own.count));
        let earlier = std::mem::replace(&mut self.counts[source], counts.collect());
        records.retain(|record| earlier.get(&record.subject) != Some(&record.count));
        for record in &records {
            let line = match self.args.format {
                TextOrJson::Json => {
                    let denied = record.subject.rule.is_denial();
                    text::json(&JsonRecord { record, denied }, text::JsonLayout::Compact)?
                }
                TextOrJson::Text if self.lines == 0 => {
                    let heading = columns("LAST", "COUNT", "RESULT", "RULE", "DESTINATION");
                    format!("{heading}\n{}", text_line(record))
                }
                TextOrJson::Text => text_line(record),
            };
            self.lines += 1;
            if !print_if_read(&line)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn text_line(record: &Record) -> String {
    let Subject {
        host,
        port,
        protocol,
        rule,
    } = &record.subject;
    let result = match rule {
        EgressRule::AllowHosts => "allowed",
        _ if rule.is_denial() => "blocked",
        _ => "failed",
    };
    let mut to = match (protocol, port) {
        (Protocol::Icmp, _) => format!("{host} ping"),
        (_, 0) => format!("{host:?}"),
        _ if host.contains(':') => format!("[{host}]:{port}"),
        _ => format!("{host}:{port}"),
    };
    if *protocol == Protocol::Udp {
        to += " udp";
    }
    to.extend(record.detail.iter().map(|detail| format!(" ({detail})")));
    let last = record.last.strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
    let line = columns(
        &last,
        &record.count.to_string(),
        result,
        &rule.to_string(),
        &to,
    );
    ci_log::escape_commands(&text::one_line(&line), ci_log::TEXT)
}

fn columns(last: &str, count: &str, result: &str, rule: &str, to: &str) -> String {
    format!("{last:<20}  {count:>5}  {result:<7}  {rule:<17}  {to}")
}

/// The entry that would allow the latest name that was not listed, unless it has been allowed since.
fn latest_to_allow(records: &[Record]) -> Option<AllowEntry> {
    let unlisted = records
        .iter()
        .filter(|own| own.subject.rule == EgressRule::NotListed);
    let latest = unlisted.max_by_key(|own| own.last)?;
    let is_later = |own: &Record| own.subject.host == latest.subject.host && own.last > latest.last;
    let to = Destination {
        host: latest.subject.host.parse().ok()?,
        port: latest.subject.port,
    };
    (!records.iter().any(is_later)).then(|| AllowEntry::for_destination(&to, false))
}
