//! `lever apply`, `status`, `exec`, `stop`, `destroy` and `egress`.

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::json;

use super::{ConfigArg, TextOrJson, print, print_json};
use crate::config;
use crate::host::backend::{Halt, State};
use crate::host::instance::{Applied, BOOTING, Jail};
use crate::policy::{Drift, Family, Posture, restore_text};
use crate::report::history;
use crate::util::exit::Exit;
use crate::util::{ci_log, process, progress, text};

#[derive(Args)]
#[command(after_help = "Examples:\n  lever apply\n  lever apply --dry-run shop/lever.yaml")]
pub struct ApplyArgs {
    #[command(flatten)]
    config: ConfigArg,
    /// Say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// How to print what was done
    #[arg(long, value_enum, default_value = "text")]
    format: TextOrJson,
}

#[derive(Args)]
#[command(after_help = "Example:\n  lever status --format json")]
pub struct StatusArgs {
    #[command(flatten)]
    config: ConfigArg,
    /// How to print the state
    #[arg(long, value_enum, default_value = "text")]
    format: TextOrJson,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  lever exec -- ls /lever\n  lever exec shop/lever.yaml --agent manager -- bash"
)]
pub struct ExecArgs {
    #[command(flatten)]
    config: ConfigArg,
    /// Run it in this agent's container
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// The program and its arguments. Its stdin, output and exit code are passed through
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

#[derive(Subcommand)]
pub enum EgressCommand {
    /// Print both families' rules, as input for iptables-restore. It needs no VM
    #[command(after_help = "Example:\n  lever egress show --format json")]
    Show {
        #[command(flatten)]
        config: ConfigArg,
        /// With json, print the policy as well
        #[arg(long, value_enum, default_value = "text")]
        format: TextOrJson,
    },
}

pub fn apply(args: ApplyArgs) -> Result<Exit> {
    let jail = open(&args.config)?;
    process::catch_interrupts()?;
    let version = jail.backend.version()?;
    if let Some(notice) = history::upgrade_notice(&jail.config.backend.to_string(), &version) {
        progress::warn(notice);
    }
    jail.config.remarks.iter().for_each(progress::say);
    warn_of_mounts(&jail.config);
    if args.dry_run {
        return dry_run(&jail, args.format);
    }
    let calls_before = jail.guest_calls();
    let mut applied = jail.apply()?;
    if !applied.started && jail.review_agents()? {
        progress::warn(
            "the manager still runs as an older config said; `lever up` restarts it with this one",
        );
    }
    applied.guest_calls = jail.guest_calls() - calls_before;
    if args.format == TextOrJson::Json {
        return print_json(&applied).map(|()| Exit::Ok);
    }
    print_rows(&applied_rows(&jail, &applied))
}

pub(super) fn applied_rows(jail: &Jail, applied: &Applied) -> Vec<(&'static str, String)> {
    let firewall = match (applied.committed, applied.started) {
        (false, _) => "verified, unchanged".to_owned(),
        (true, true) => "committed and verified".to_owned(),
        (true, false) => format!("rebuilt and verified; it had {}", listed(&applied.drift)),
    };
    let or_running = |started| {
        if started {
            "started"
        } else {
            "already running"
        }
    };
    vec![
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
    ]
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
        None => {
            format!(
                "the {} rules would be committed; `lever egress show` prints them",
                jail.config.egress
            )
        }
        Some([]) => "no change".to_owned(),
        Some(drift) => format!("would be rebuilt; it has {}", listed(drift)),
    };
    let broker = if plan.start_broker {
        "would be started"
    } else {
        "no change"
    };
    print_rows(&[
        ("machine", machine.to_owned()),
        ("firewall", firewall),
        ("broker", broker.to_owned()),
    ])?;
    if !plan.diff.is_empty() {
        print(&text::lines(&plan.diff))?;
    }
    Ok(Exit::Ok)
}

pub fn status(args: StatusArgs) -> Result<Exit> {
    let jail = open_for_control(&args.config)?;
    let machine = jail.backend.state()?;
    let booting = machine == State::Running && jail.is_booting();
    let check = (machine == State::Running && !booting)
        .then(|| jail.check())
        .transpose()?;
    let broker = if jail.broker().is_running() {
        State::Running
    } else {
        State::Stopped
    };
    let config = &jail.config;
    let agents = if config.manager.agent.image.is_some() && !booting {
        jail.phases()?
    } else {
        Vec::new()
    };
    if args.format == TextOrJson::Json {
        print_json(&json!({
            "name": config.name, "backend": config.backend, "egress": config.egress,
            "machine": machine, "booting": booting, "broker": broker, "agents": agents,
            "drift": check.as_ref().map(|check| &check.firewall.drift),
            "widenings": check.as_ref().map(|check| &check.widenings),
            "stale_prefixes": check.as_ref().map(|check| check.stale_prefixes),
        }))?;
        return Ok(Exit::Ok);
    }
    let firewall = match &check {
        None => "not checked".to_owned(),
        Some(check) if !check.firewall.drift.is_empty() => {
            format!("{}; run `lever apply`", listed(&check.firewall.drift))
        }
        Some(check) if check.stale_prefixes => {
            "made for another network of the host's; run `lever apply`".to_owned()
        }
        Some(_) => "verified".to_owned(),
    };
    let machine = if booting {
        BOOTING.to_owned()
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
    rows.extend(
        agents
            .iter()
            .map(|agent| ("agent", format!("{}, {}", agent.slug, agent.phase))),
    );
    rows.extend(
        check
            .into_iter()
            .flat_map(|check| check.widenings)
            .map(|widening| ("drift", widening)),
    );
    print_rows(&rows)
}

pub fn exec(args: ExecArgs) -> Result<ExitCode> {
    let (jail, terminal) = (open(&args.config)?, super::agents::terminal());
    let command = match &args.agent {
        Some(name) => jail.exec_in(jail.agent(name)?, &args.command, terminal.as_deref())?,
        None => jail.exec(&args.command, terminal.as_deref())?,
    };
    command.run().map(ExitCode::from)
}

pub fn stop(config: ConfigArg) -> Result<Exit> {
    let jail = open_for_control(&config)?;
    process::catch_interrupts()?;
    progress::step("Stopping the jail", || jail.stop(Halt::Shutdown))?;
    print(&format!(
        "{} is {}.",
        jail.config.machine_name(),
        jail.backend.state()?
    ))
    .map(|()| Exit::Ok)
}

pub fn destroy(config: ConfigArg) -> Result<Exit> {
    let jail = open_for_control(&config)?;
    process::catch_interrupts()?;
    let is_known =
        jail.config.state_dir().exists() || !matches!(jail.backend.state(), Ok(State::Absent));
    progress::step("Removing the jail", || jail.destroy())?;
    if !is_known {
        let (name, state) = (jail.config.machine_name(), config::STATE_DIR);
        let advice = format!("If you moved {state} while it ran, put that back and run this again");
        return print(&format!(
            "No machine {name} was found, and no state of one. {advice}."
        ))
        .map(|()| Exit::Ok);
    }
    print(&format!(
        "{} is gone. The tree is untouched.",
        jail.config.machine_name()
    ))
    .map(|()| Exit::Ok)
}

pub fn egress(EgressCommand::Show { config, format }: EgressCommand) -> Result<Exit> {
    let policy =
        Jail::open(config::load_text(config.config.as_deref())?, None)?.intended_policy()?;
    if policy.posture == Posture::Open && policy.resolvers.is_empty() {
        progress::say(
            "note: `lever apply` also accepts the guest's resolver, which it reads from the running guest",
        );
    }
    let [v6, v4] = Family::BOTH.map(|family| policy.rules(family));
    match format {
        TextOrJson::Text => print(&format!(
            "# IPv6\n{}\n# IPv4\n{}",
            restore_text(&v6, &[]),
            restore_text(&v4, &[])
        ))?,
        TextOrJson::Json => {
            let [v6, v4] =
                [v6, v4].map(|rules| Vec::from_iter(rules.iter().map(ToString::to_string)));
            print_json(&json!({"policy": policy, "ipv6": v6, "ipv4": v4}))?;
        }
    }
    Ok(Exit::Ok)
}

pub(super) fn open(config: &ConfigArg) -> Result<Jail> {
    let config = config::load(config.config.as_deref())?;
    config::require_own_state(&config)?;
    Jail::open(config, None)
}

pub(super) fn warn_of_mounts(config: &config::Config) {
    for fault in config::mount_faults(config) {
        progress::warn(text::one_line(&format!(
            "{} cannot be started: {}",
            fault.agent, fault.message
        )));
    }
}

pub(super) fn open_for_control(config: &ConfigArg) -> Result<Jail> {
    Jail::open(config::load_for_control(config.config.as_deref())?, None)
}

fn listed(drift: &[Drift]) -> String {
    drift
        .iter()
        .map(Drift::to_string)
        .collect::<Vec<_>>()
        .join(", ")
}

pub(super) fn print_rows(rows: &[(&str, String)]) -> Result<Exit> {
    let lines = rows
        .iter()
        .map(|(label, value)| format!("{label:<9} {}\n", text::one_line(value)));
    print(&ci_log::escape_commands(
        &String::from_iter(lines),
        ci_log::TEXT,
    ))
    .map(|()| Exit::Ok)
}
