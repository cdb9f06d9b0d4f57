//! `lever status`: prints the state of an instance.

use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::apply::{drift_list, host_firewall_row};
use super::jail::open_for_control;
use super::output::{print_json, print_rows};
use super::{ConfigArg, TextOrJson};
use crate::host::backend::State;
use crate::host::instance::BOOTING_MESSAGE;
use crate::host::network::host_firewall::HostFirewallState;
use crate::util::exit::Exit;

#[derive(Args)]
#[command(after_help = "Example:\n  lever status --format json")]
pub struct StatusArgs {
    #[command(flatten)]
    config: ConfigArg,
    /// The output format
    #[arg(long, value_enum, default_value = "text")]
    format: TextOrJson,
}

pub fn run(args: StatusArgs) -> Result<Exit> {
    let jail = open_for_control(&args.config)?;
    let machine = jail.backend.state()?;
    let booting = machine == State::Running && jail.is_booting();
    let host_firewall = (machine == State::Running)
        .then(|| jail.host_firewall_state())
        .transpose()?;
    let is_unreachable = booting || host_firewall == Some(HostFirewallState::Dead);
    let check = (machine == State::Running && !is_unreachable)
        .then(|| jail.check())
        .transpose()?;
    let broker = if jail.broker().is_running() {
        State::Running
    } else {
        State::Stopped
    };
    let config = &jail.config;
    let agents = if config.manager.agent.image.is_some() && !is_unreachable {
        jail.phases()?
    } else {
        Vec::new()
    };
    if args.format == TextOrJson::Json {
        print_json(&json!({
            "name": config.name, "backend": config.backend, "egress": config.egress,
            "machine": machine, "booting": booting, "broker": broker, "agents": agents,
            "drift": check.as_ref().map(|check| &check.firewall.drift),
            "host_firewall": host_firewall,
            "widenings": check.as_ref().map(|check| &check.config_drift),
            "stale_prefixes": check.as_ref().map(|check| check.stale_prefixes),
        }))?;
        return Ok(Exit::Ok);
    }
    let firewall = match &check {
        None => "not checked".to_owned(),
        Some(check) if !check.firewall.drift.is_empty() => {
            format!("{}; run `lever apply`", drift_list(&check.firewall.drift))
        }
        Some(check) if check.stale_prefixes => {
            "out of date, because the host has changed networks; run `lever apply`".to_owned()
        }
        Some(_) => "verified".to_owned(),
    };
    let machine = if booting {
        BOOTING_MESSAGE.to_owned()
    } else {
        machine.to_string()
    };
    let mut rows = vec![
        (
            "machine",
            format!("{} on {}, {machine}", config.machine_name(), config.backend),
        ),
        ("firewall", format!("{}, {firewall}", config.egress)),
        (
            "broker",
            format!("port {}, {broker}", config.broker.jail_port),
        ),
    ];
    rows.splice(2..2, host_firewall_row(host_firewall.filter(|_| !booting)));
    rows.extend(
        agents
            .iter()
            .map(|agent| ("agent", format!("{}, {}", agent.slug, agent.phase))),
    );
    rows.extend(
        check
            .into_iter()
            .flat_map(|check| check.config_drift)
            .map(|drift| ("drift", drift)),
    );
    print_rows(&rows)
}
