//! The broker's way to the workers.

use std::path::PathBuf;

use super::Jail;
use crate::config;
use crate::config::Config;
use crate::host::broker::Dispatch;
use crate::protocol::agents::{Phase, WorkerList, WorkerOrder};
use crate::protocol::{Reason, Refusal};
use crate::util::{progress, text};

/// Reads the config for each order, as a command on the host would.
pub struct Dispatcher {
    pub config: PathBuf,
}

impl Dispatch for Dispatcher {
    fn order(&self, worker: &str, order: WorkerOrder) -> Result<Phase, Refusal> {
        let config = match order {
            WorkerOrder::Start(_) | WorkerOrder::Resume => config::load(Some(&self.config))
                .and_then(|config| config::require_mounts(&config, worker).map(|()| config)),
            WorkerOrder::Suspend | WorkerOrder::Stop => {
                config::load_for_control(Some(&self.config))
            }
        };
        in_jail(config, |jail| jail.order_worker(worker, order))
    }

    fn list(&self) -> Result<WorkerList, Refusal> {
        in_jail(config::load_for_control(Some(&self.config)), Jail::workers)
    }

    fn set_clock(&self) -> anyhow::Result<()> {
        Jail::open(config::load_for_control(Some(&self.config))?, None)?.set_clock()
    }
}

fn in_jail<T>(
    config: anyhow::Result<Config>,
    work: impl FnOnce(&Jail) -> anyhow::Result<T>,
) -> Result<T, Refusal> {
    // A config's faults quote its lines, which are not for agents.
    let config = config.map_err(|error| {
        progress::warn(format_args!("{error:#}"));
        Reason::JailUnavailable.because(
            "the config no longer passes its checks, as when a worker's directory has become a link; \
             the operator can run `lever config check`",
        )
    })?;
    Jail::open(config, None)
        .and_then(|jail| work(&jail))
        .map_err(|error| {
            let failed =
                |error| Reason::JailUnavailable.because(text::clip(&format!("{error:#}"), 600));
            error.downcast().unwrap_or_else(failed)
        })
}
