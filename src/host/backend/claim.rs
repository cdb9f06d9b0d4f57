//! Records which machine belongs to an instance.
//!
//! Lima and OrbStack identify machines only by name, and another instance may use the same name.

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::{Backend, Machine, State, open};
use crate::config::BackendKind;
use crate::util::files;

const FILE: &str = "claim.json";

#[derive(PartialEq, serde::Serialize, serde::Deserialize)]
struct Claim {
    version: u32,
    name: String,
    /// Earlier releases did not write this field.
    #[serde(default)]
    backend: Option<String>,
}

/// Records that this instance has created or adopted the machine.
pub fn record(kind: BackendKind, machine: &Machine) -> Result<()> {
    let claim = Claim {
        version: 1,
        name: machine.name.clone(),
        backend: Some(kind.to_string()),
    };
    if read(machine)?.as_ref() == Some(&claim) {
        return Ok(());
    }
    files::write_synced(&machine.state_dir.join(FILE), &serde_json::to_vec(&claim)?)
}

/// Fails unless this instance has claimed the machine, or the machine's settings match this
/// instance's config.
pub fn require(backend: &dyn Backend, machine: &Machine) -> Result<()> {
    ensure!(
        is_claimed(machine)? || machine.tree.is_some() && backend.config_drift()?.is_empty(),
        "this instance did not make the machine {}, so Lever will not touch it; \
         change `name` in the config, or remove the machine with the backend's own tool",
        machine.name
    );
    Ok(())
}

/// A machine that mounts nothing cannot be recognised by its tree, and may hold another instance's
/// work. So only the instance that made it may start it.
pub fn refuse_to_adopt_a_copy(
    kind: BackendKind,
    backend: &dyn Backend,
    machine: &Machine,
) -> Result<()> {
    if kind == BackendKind::Qemu || machine.tree.is_some() || !backend.exists()? {
        return Ok(());
    }
    require(backend, machine)
}

/// Returns the backend and name of the machine that this instance last claimed. If the claim names
/// no backend, assumes `kind`.
fn latest(kind: BackendKind, machine: &Machine) -> Result<Option<(BackendKind, String)>> {
    let named = |name: String| BackendKind::from_str(&name, false).ok();
    Ok(read(machine)?.map(|claim| (claim.backend.and_then(named).unwrap_or(kind), claim.name)))
}

/// Fails if the instance still has a machine running under an earlier `backend` or `name`. Lever
/// would lose track of that machine if it went on.
pub fn refuse_if_another_runs(kind: BackendKind, machine: &Machine) -> Result<()> {
    let claimed = latest(kind, machine)?.filter(|(other, _)| *other != BackendKind::Qemu);
    for (other, name) in claimed
        .into_iter()
        .chain([(BackendKind::Qemu, machine.name.clone())])
    {
        // A copied instance has the original's claim but a different tree, so check the tree too.
        let runs_this_tree = || -> Result<bool> {
            let backend = open(
                other,
                Machine {
                    name: name.clone(),
                    ..machine.clone()
                },
            )?;
            Ok(backend.state()? == State::Running
                && (other == BackendKind::Qemu || backend.config_drift()?.is_empty()))
        };
        ensure!(
            (other, &name) == (kind, &machine.name) || !runs_this_tree().unwrap_or(false),
            "this instance still has the machine {name} running on {other}; run `lever stop` before \
             you change `name` or `backend`. If `stop` does not find the machine, restore their old values first"
        );
    }
    Ok(())
}

fn is_claimed(machine: &Machine) -> Result<bool> {
    Ok(read(machine)?.is_some_and(|claim| claim.name == machine.name))
}

fn read(machine: &Machine) -> Result<Option<Claim>> {
    files::read_versioned(&machine.state_dir.join(FILE), 1)
}
