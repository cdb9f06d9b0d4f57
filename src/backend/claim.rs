//! Lima and OrbStack know machines by name alone, and another instance may have used the name.

use anyhow::{Result, ensure};

use super::{Backend, Machine};
use crate::store;

const FILE: &str = "claim.json";

#[derive(serde::Serialize, serde::Deserialize)]
struct Claim {
    version: u32,
    name: String,
}

/// Records that this instance has made or adopted the machine.
pub fn stake(machine: &Machine) -> Result<()> {
    if is_staked(machine)? {
        return Ok(());
    }
    let claim = Claim { version: 1, name: machine.name.clone() };
    store::write_synced(&machine.state_dir.join(FILE), &serde_json::to_vec(&claim)?)
}

/// Fails unless the machine is this instance's, or could be adopted by it.
pub fn require(backend: &dyn Backend, machine: &Machine) -> Result<()> {
    ensure!(
        is_staked(machine)? || backend.widenings()?.is_empty(),
        "this instance did not make the machine {}, so it is left alone; \
         change `name` in the config, or remove the machine with the backend's own tool",
        machine.name
    );
    Ok(())
}

fn is_staked(machine: &Machine) -> Result<bool> {
    Ok(store::read_versioned::<Claim>(&machine.state_dir.join(FILE), 1)?
        .is_some_and(|claim| claim.name == machine.name))
}
