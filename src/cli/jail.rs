//! Opens the jail that a command's `CONFIG` argument names.

use anyhow::Result;

use super::ConfigArg;
use crate::config;
use crate::host::backend::BootOptions;
use crate::host::instance::{Instance, Jail};
use crate::util::{progress, text};

/// Opens the jail with a fully checked config, for commands that start or run something.
pub fn open(config: &ConfigArg) -> Result<Jail> {
    let config = config::load(config.config.as_deref())?;
    config::require_own_state(&config)?;
    Jail::open(&config, BootOptions::default())
}

/// Opens the jail for commands that only inspect or stop it. These must work with a broken config.
pub fn open_for_control(config: &ConfigArg) -> Result<Instance> {
    Instance::open(
        config::load_for_control(config.config.as_deref())?,
        BootOptions::default(),
    )
}

/// Warns about each agent whose directory cannot be mounted.
pub fn warn_about_mounts(config: &config::UncheckedConfig) {
    for fault in config::mount_faults(config) {
        progress::warn(text::one_line(&format!(
            "{} cannot be started: {}",
            fault.agent, fault.message
        )));
    }
}
