//! `lever egress allow` and `remove`.

use anyhow::{Result, bail};
use clap::Args;

use crate::cli::ConfigArg;
use crate::cli::output::print;
use crate::config::{self, UncheckedConfig};
use crate::host::backend::{BootOptions, State};
use crate::host::instance::Instance;
use crate::host::network::{presets, proxy_process};
use crate::policy::Posture;
use crate::policy::names::{AllowEntry, Decision, Target};
use crate::util::exit::{BadInput, Exit};
use crate::util::progress;

#[derive(Args)]
pub struct EditArgs {
    /// A preset, NAME, *.NAME, NAME:PORT or ADDRESS:PORT. The prefix private: allows a host on your
    /// own network
    #[arg(value_name = "NAME")]
    entry: AllowEntry,
    #[command(flatten)]
    config: ConfigArg,
}

pub fn allow(EditArgs { entry, config }: EditArgs) -> Result<Exit> {
    let before = load_closed(&config)?;
    if let Some(Decision::Denied(denial)) = decide(&before, &entry)? {
        bail!(BadInput::new(format!(
            "deny_hosts has {denial}, and that wins; remove it from {} first",
            before.path.display()
        )));
    }
    let after = config::allow_host(&before.path, &entry)?;
    let when = enforce(after, |list| {
        if !list.contains(&entry) {
            list.push(entry.clone());
        }
    })?;
    print(&format!("Allowed {entry}{when}."))?;
    Ok(Exit::Ok)
}

pub fn remove(EditArgs { entry, config }: EditArgs) -> Result<Exit> {
    let before = load_closed(&config)?;
    let after = config::remove_host(&before.path, &entry)?;
    let (was_listed, remaining) = (after.text != before.text, decide(&after, &entry)?);
    // Even if the file has not changed, it may be ahead of the running jail.
    let when = enforce(after, |list| list.retain(|own| own.target != entry.target))?;
    match remaining {
        Some(Decision::Allowed(other)) => {
            progress::warn(format_args!(
                "{entry} is still allowed, by {other}; remove that, or list the name in deny_hosts"
            ));
            Ok(Exit::Failed)
        }
        _ if was_listed => print(&format!("Removed {entry}{when}.")).map(|()| Exit::Ok),
        _ => bail!(BadInput::new(format!(
            "allow_hosts has no entry {entry}; write it as {} does",
            before.path.display()
        ))),
    }
}

fn load_closed(config: &ConfigArg) -> Result<UncheckedConfig> {
    let config = config::load_unchecked(config.path().as_deref())?;
    config::require_own_state(&config)?;
    if config.egress == Posture::Open {
        bail!(BadInput::new(format!(
            "this jail is open, so allow_hosts has no effect; set `egress: closed` in {}, or use \
             deny_hosts there, and run `lever apply`",
            config.path.display()
        )));
    }
    Ok(config)
}

/// What `config` decides for a host that `entry` stands for, on the port where it allows most. A
/// preset stands for no single host.
fn decide(config: &UncheckedConfig, entry: &AllowEntry) -> Result<Option<Decision>> {
    let rules = proxy_process::rules_for(config)?.compile();
    let examples = match &entry.target {
        Target::Preset(_) => Vec::new(),
        Target::Hosts(hosts) => hosts.examples(),
    };
    let decisions = examples.iter().map(|to| rules.decide(to));
    Ok(decisions.max_by_key(Decision::is_allowed))
}

/// Returns the end of a sentence that says when the change takes effect.
fn enforce(config: UncheckedConfig, change: impl Fn(&mut Vec<AllowEntry>)) -> Result<&'static str> {
    let instance = Instance::open(config, BootOptions::default())?;
    if instance.backend.state()? != State::Running {
        instance.egress_proxy().enforce_if_running()?;
        presets::refresh(&instance.config)?;
        return Ok(", from the jail's next start");
    }
    instance.change_allowed_hosts(change)?;
    Ok("")
}
