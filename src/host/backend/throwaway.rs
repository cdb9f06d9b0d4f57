//! Converts the settings of a throwaway jail to boot options.

use super::{BootOptions, Machine, SnapshotScripts};
use crate::config::Config;

/// The settings of a machine that lasts for one run.
#[derive(Debug, Clone, Default)]
pub struct Throwaway {
    /// Becomes [`SnapshotScripts::keyed`].
    pub warm_up: String,
    /// Becomes [`SnapshotScripts::unkeyed`] and its stdin.
    pub head_start: (String, &'static [u8]),
    /// Leaves the machine running after Lever exits, so that the user can inspect it.
    pub kept: bool,
}

impl From<Throwaway> for BootOptions {
    fn from(throwaway: Throwaway) -> Self {
        let (unkeyed, unkeyed_stdin) = throwaway.head_start;
        Self {
            may_emulate: true,
            shares_cached_files: true,
            dies_with_lever: !throwaway.kept,
            leaves_one_cpu_free: true,
            keeps_accel: true,
            snapshot: Some(SnapshotScripts {
                keyed: throwaway.warm_up,
                unkeyed,
                unkeyed_stdin,
            }),
        }
    }
}

impl Machine {
    pub fn new(config: &Config, throwaway: Option<Throwaway>) -> Self {
        Self::with_options(config, throwaway.map(BootOptions::from).unwrap_or_default())
    }
}
