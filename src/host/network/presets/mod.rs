//! The hosts that each preset stands for.

use anyhow::Result;

use crate::config::UncheckedConfig;
use crate::policy::names::{HostEntry, Preset};

pub struct Presets;

/// Returns the presets as they were last worked out. This runs no program and uses no network.
pub fn saved(_config: &UncheckedConfig) -> Result<Presets> {
    Ok(Presets)
}

/// Works out the config's package presets again, saves them, and says what has changed.
pub fn refresh(_config: &UncheckedConfig) -> Result<()> {
    Ok(())
}

impl Presets {
    pub fn hosts(&self, _preset: Preset) -> Vec<HostEntry> {
        Vec::new()
    }
}
