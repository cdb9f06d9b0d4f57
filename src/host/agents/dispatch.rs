//! Carrying out the manager's orders for workers, on behalf of the broker.
//!
//! An order acts on the config that was last applied. An edit of `lever.yaml` has no effect on it
//! until `lever apply` or `lever reload`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::config::{self, Config};
use crate::host::backend::BootOptions;
use crate::host::broker::Dispatch;
use crate::host::instance::{GuestProgram, Instance, InstanceLock, Jail};
use crate::protocol::agents::{Phase, WorkerList, WorkerOrder};
use crate::protocol::{Reason, Refusal};
use crate::util::{progress, text};

pub struct Dispatcher {
    /// The directory of the instance's config.
    root: PathBuf,
}

impl Dispatch for Dispatcher {
    fn order(&self, worker: &str, order: WorkerOrder) -> Result<Phase, Refusal> {
        self.carry_out(worker, order).map_err(refusal)
    }

    fn list(&self) -> Result<WorkerList, Refusal> {
        self.instance()?.workers().map_err(refusal)
    }

    fn set_clock(&self) -> Result<()> {
        self.instance()?.set_clock()
    }
}

impl Dispatcher {
    pub fn new(config: &Config) -> Self {
        GuestProgram::keep_open(config.backend);
        Self {
            root: config.root.clone(),
        }
    }

    fn carry_out(&self, worker: &str, order: WorkerOrder) -> Result<Phase> {
        match order {
            WorkerOrder::Start(task) => {
                let (jail, lock) = self.locked_jail(worker)?;
                jail.start_worker(&lock, worker, task)
            }
            WorkerOrder::Resume => {
                let (jail, lock) = self.locked_jail(worker)?;
                jail.resume_worker(&lock, worker)
            }
            WorkerOrder::Suspend => self.instance()?.suspend_worker(worker),
            WorkerOrder::Stop => self.instance()?.stop_worker(worker),
        }
    }

    fn instance(&self) -> Result<Instance, Refusal> {
        let applied = config::applied_in(&self.root);
        let config = applied.and_then(|config| config.context("no config has been applied"));
        Instance::open(config.map_err(config_refusal)?, BootOptions::default()).map_err(refusal)
    }

    /// Reads the config after taking the lock. Otherwise an order that waited for `lever apply`
    /// would start the worker with the config from before it.
    fn locked_jail(&self, worker: &str) -> Result<(Jail, InstanceLock)> {
        let lock = self.instance()?.lock_running()?;
        let config = config::load_applied(&self.root).map_err(config_refusal)?;
        config::require_mounts(&config, worker).map_err(config_refusal)?;
        Ok((Jail::open(&config, BootOptions::default())?, lock))
    }
}

/// A config error quotes the config, which agents must not see. So it goes only to the broker's log.
fn config_refusal(error: anyhow::Error) -> Refusal {
    progress::warn(format_args!("{error:#}"));
    Reason::JailUnavailable.because(
        "the config no longer passes its checks, as when a worker's directory has become a link; \
         the operator can run `lever config check`, and then `lever apply`",
    )
}

fn refusal(error: anyhow::Error) -> Refusal {
    let unavailable =
        |error| Reason::JailUnavailable.because(text::clip(&format!("{error:#}"), 600));
    error.downcast().unwrap_or_else(unavailable)
}
