//! `lever apply`: makes the jail and its broker match the config.

use anyhow::Result;
use clap::Args;

use super::jail::{open, warn_about_mounts};
use super::output::{print, print_json, print_rows};
use super::{ConfigArg, TextOrJson};
use crate::host::backend::State;
use crate::host::instance::{Applied, Jail};
use crate::host::network::host_firewall::HostFirewallState;
use crate::policy::Drift;
use crate::report::history;
use crate::util::exit::Exit;
use crate::util::{process, progress, text};

#[derive(Args)]
#[command(after_help = "Examples:\n  lever apply\n  lever apply --dry-run shop/lever.yaml")]
pub struct ApplyArgs {
    #[command(flatten)]
    config: ConfigArg,
    /// Print what would change, and leave the VM, the firewall and the broker as they are
    #[arg(long)]
    dry_run: bool,
    /// The output format
    #[arg(long, value_enum, default_value = "text")]
    format: TextOrJson,
}

pub fn run(args: ApplyArgs) -> Result<Exit> {
    let jail = open(&args.config)?;
    process::catch_interrupts()?;
    let version = jail.backend.version()?;
    if let Some(notice) = history::upgrade_notice(&jail.config.backend.to_string(), &version) {
        progress::warn(notice);
    }
    jail.config.remarks.iter().for_each(progress::say);
    warn_about_mounts(&jail.config);
    if args.dry_run {
        return dry_run(&jail, args.format);
    }
    let calls_before = jail.guest_calls();
    let mut applied = super::jail::apply(&jail)?;
    if !applied.started && jail.stop_outdated_workers()?.manager {
        progress::warn(
            "the manager is still running with an older config; run `lever up` to restart it with the current config",
        );
    }
    applied.guest_calls = jail.guest_calls() - calls_before;
    if args.format == TextOrJson::Json {
        return print_json(&applied).map(|()| Exit::Ok);
    }
    print_rows(&applied_rows(&jail, &applied))
}

pub fn applied_rows(jail: &Jail, applied: &Applied) -> Vec<(&'static str, String)> {
    let firewall = match (applied.committed, applied.started) {
        (false, _) => "verified, unchanged".to_owned(),
        (true, true) => "committed and verified".to_owned(),
        (true, false) => format!(
            "rebuilt and verified; it had {}",
            drift_list(&applied.drift)
        ),
    };
    let or_running = |started| {
        if started {
            "started"
        } else {
            "already running"
        }
    };
    let mut rows = vec![
        (
            "machine",
            format!(
                "{} on {}, {}",
                jail.config.machine_name(),
                jail.config.backend,
                or_running(applied.started)
            ),
        ),
        ("firewall", format!("{}, {firewall}", jail.config.egress)),
        (
            "broker",
            format!(
                "port {}, {}",
                jail.config.broker.jail_port,
                or_running(applied.broker_started)
            ),
        ),
    ];
    rows.splice(2..2, host_firewall_row(Some(applied.host_firewall)));
    rows
}

/// A backend that never has a firewall on the host gets no row.
pub fn host_firewall_row(state: Option<HostFirewallState>) -> Option<(&'static str, String)> {
    let state = state.filter(|&state| state != HostFirewallState::Unsupported)?;
    Some(("network", state.describe()))
}

fn dry_run(jail: &Jail, format: TextOrJson) -> Result<Exit> {
    let plan = jail.plan()?;
    if format == TextOrJson::Json {
        return print_json(&plan).map(|()| Exit::Ok);
    }
    let machine = match (plan.machine, plan.provision) {
        (State::Absent, _) => "would be created and started",
        (State::Stopped, _) => "would be started",
        (State::Running, true) => "would be provisioned",
        (State::Running, false) => "no change",
    };
    let firewall = match plan.drift.as_deref() {
        None if plan.host_firewall == Some(HostFirewallState::Dead) => "not checked".to_owned(),
        None => {
            format!(
                "the {} rules would be committed; `lever egress show` prints them",
                jail.config.egress
            )
        }
        Some([]) => "no change".to_owned(),
        Some(drift) => format!("would be rebuilt; it has {}", drift_list(drift)),
    };
    let broker = if plan.start_broker {
        "would be started"
    } else {
        "no change"
    };
    let host_firewall = match plan.host_firewall {
        Some(HostFirewallState::Dead) => Some("its process would be started again".to_owned()),
        Some(HostFirewallState::Differs) => {
            Some("the host's firewall would be given the config's rules".to_owned())
        }
        Some(HostFirewallState::Verified) => Some("no change".to_owned()),
        other => host_firewall_row(other).map(|(_, text)| text),
    };
    let mut rows = vec![("machine", machine.to_owned()), ("firewall", firewall)];
    rows.extend(host_firewall.map(|text| ("network", text)));
    rows.push(("broker", broker.to_owned()));
    print_rows(&rows)?;
    if !plan.diff.is_empty() {
        print(&text::lines(&plan.diff))?;
    }
    Ok(Exit::Ok)
}

pub fn drift_list(drift: &[Drift]) -> String {
    drift
        .iter()
        .map(Drift::to_string)
        .collect::<Vec<_>>()
        .join(", ")
}
