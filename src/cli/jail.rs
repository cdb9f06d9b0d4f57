//! Opens the jail that a command's `CONFIG` argument names.

use anyhow::Result;

use super::ConfigArg;
use crate::config;
use crate::host::backend::BootOptions;
use crate::host::instance::{Applied, Instance, Jail};
use crate::host::jails;
use crate::util::{progress, text};

/// Opens the jail with a fully checked config, for commands that start or run something.
pub fn open(config: &ConfigArg) -> Result<Jail> {
    let config = config::load(config.path().as_deref())?;
    config::require_own_state(&config)?;
    Jail::open(&config, BootOptions::default())
}

/// Opens the jail for commands that only inspect or stop it. These must work with a broken config.
pub fn open_for_control(config: &ConfigArg) -> Result<Instance> {
    Instance::open(
        config::load_for_control(config.path().as_deref())?,
        BootOptions::default(),
    )
}

/// Does a bring-up, and makes the instance known to `lever ls`.
pub fn apply(jail: &Jail) -> Result<Applied> {
    if let Err(error) = jails::register(&jail.config) {
        progress::detail(format_args!(
            "`lever ls` will not list this jail: {error:#}"
        ));
    }
    super::copy::warning_about_history(jail, || jail.apply())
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
