//! `lever acceptance CONFIG --policy`: measures the user's own config in a lab.

use anyhow::{Result, bail};
use clap::Args;

use crate::config::UncheckedConfig;
use crate::measure::{Finished, LabOptions, policy};
use crate::results::{Mode, Run};
use crate::util::exit::BadInput;

#[derive(Args)]
pub struct PolicyArgs {
    /// Measure the grants, ports, posture and directories of CONFIG, in place of the scenarios. Its
    /// tree, key and tools are not touched
    #[arg(
        id = "policy",
        long = "policy",
        conflicts_with_all = ["quick", "all", "jobs", "only", "posture", "scenarios", "list", "keep", "lan_target"]
    )]
    pub is_wanted: bool,
}

pub fn measure(
    config: Option<&UncheckedConfig>,
    baseline: Option<&Run>,
    options: LabOptions,
) -> Result<Finished> {
    let Some(config) = config else {
        bail!(BadInput::new(
            "--policy needs the config to measure, as in `lever acceptance lever.yaml --policy`"
        ));
    };
    if baseline.is_some_and(|run| run.mode != Mode::Policy) {
        bail!(BadInput::new(
            "--baseline: that result is not of a --policy run; name the result of an earlier one"
        ));
    }
    Ok(policy::measure(config, &options)?)
}
