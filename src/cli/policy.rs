//! `lever acceptance CONFIG --policy`: measures the user's own config in a lab.

use std::path::Path;

use anyhow::{Result, bail};
use clap::Args;

use crate::config::{self, BackendKind, Resources};
use crate::measure::Finished;
use crate::measure::policy::{self, Plan};
use crate::results::{Mode, Run};
use crate::util::exit::BadInput;

#[derive(Args)]
pub struct PolicyArgs {
    /// Measure the grants, ports, posture and directories of CONFIG, in place of the scenarios. Its
    /// tree, key and tools are not touched
    #[arg(
        id = "policy",
        long = "policy",
        conflicts_with_all = ["all", "only", "posture", "scenarios", "list", "keep", "lan_target"]
    )]
    pub is_wanted: bool,
}

/// The other flags of `lever acceptance` that apply to a policy run.
pub struct Options<'a> {
    pub config: Option<&'a Path>,
    pub backend: BackendKind,
    pub resources: Resources,
    pub self_test: bool,
    pub baseline: Option<&'a Run>,
    pub wants_logs: bool,
    pub command: String,
}

pub fn measure(options: Options) -> Result<Finished> {
    let Some(path) = options.config else {
        bail!(BadInput::new(
            "--policy needs the config to measure, as in `lever acceptance lever.yaml --policy`"
        ));
    };
    if options.baseline.is_some_and(|run| run.mode != Mode::Policy) {
        bail!(BadInput::new(
            "--baseline: that result is not of a --policy run; name the result of an earlier one"
        ));
    }
    let config = config::load_unchecked(Some(path))?;
    Ok(policy::measure(&Plan {
        config: &config,
        backend: options.backend,
        // The policy does not depend on the VM's size, and the real jail may be using that memory.
        resources: Resources {
            memory_mib: super::acceptance::LAB_MEMORY_MIB,
            accel: options.resources.accel,
            ..Resources::default()
        },
        self_test: options.self_test,
        wants_logs: options.wants_logs,
        command: options.command,
    })?)
}
