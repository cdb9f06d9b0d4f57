//! An instance: one config's VM, broker and state directory.
//!
//! [`Instance`] can inspect, stop and destroy them, and works even if the config's files are
//! broken. [`Jail`] adds everything that starts something, and needs a fully checked config.

pub mod agent_build;
mod apply;
mod broker_process;
pub mod build_machine;
mod check;
pub mod cleanup;
mod clock;
mod control;
mod exec;
mod guest_state;
mod lock;
mod private_copy;
mod provision;
pub mod setup;

use std::cell::Cell;
use std::ops::Deref;
use std::time::Duration;

use anyhow::{Result, ensure};

pub use self::apply::Applied;
pub use self::broker_process::BrokerProcess;
pub use self::check::{BOOTING_MESSAGE, Check};
pub use self::control::GuestProgram;
pub use self::exec::{Exec, GuestUser};
pub use self::lock::InstanceLock;
pub use self::provision::{agent_installation, snapshot_scripts};
use crate::config::{Config, UncheckedConfig};
use crate::host::backend::{self, Backend, BootOptions, Halt, Machine, State};
use crate::host::network::proxy_process::ProxyProcess;
use crate::util::files;

pub struct Instance {
    pub config: UncheckedConfig,
    pub backend: Box<dyn Backend>,
    machine: Machine,
    guest_calls: Cell<u64>,
}

/// An instance that was opened with a checked [`Config`], so it may be brought up and run agents.
pub struct Jail(Instance);

impl Jail {
    pub fn open(config: &Config, boot: BootOptions) -> Result<Self> {
        Instance::open(UncheckedConfig::clone(config), boot).map(Self)
    }
}

impl Deref for Jail {
    type Target = Instance;

    fn deref(&self) -> &Instance {
        &self.0
    }
}

impl Instance {
    pub fn open(config: UncheckedConfig, boot: BootOptions) -> Result<Self> {
        let machine = Machine::new(&config, boot);
        let backend = backend::open(config.backend, machine.clone())?;
        Ok(Self {
            config,
            backend,
            machine,
            guest_calls: Cell::new(0),
        })
    }

    /// Stops the egress proxy, the broker and the VM. The disk, the keys and the revocations stay.
    pub fn stop(&self, how: Halt) -> Result<()> {
        let _lock = self.lock_to_stop()?;
        let grace = match how {
            Halt::Shutdown => broker_process::GRACE,
            Halt::PowerCut => Duration::ZERO,
        };
        join_errors([
            self.egress_proxy().stop(),
            self.broker().stop(grace),
            self.backend.stop(how),
        ])
    }

    /// Removes the VM and the state directory. The tree and the config stay.
    pub fn destroy(&self) -> Result<()> {
        let _lock = self.lock_to_stop()?;
        join_errors([
            self.egress_proxy().stop(),
            self.broker().stop(broker_process::GRACE),
            self.backend.destroy(),
        ])?;
        files::remove_dir(&self.config.state_dir())
    }

    pub fn broker(&self) -> BrokerProcess<'_> {
        BrokerProcess::new(&self.config, self.machine.dies_with_lever())
    }

    pub fn egress_proxy(&self) -> ProxyProcess<'_> {
        ProxyProcess::new(&self.config, self.machine.dies_with_lever())
    }

    /// The number of commands that this value has run in the guest.
    pub fn guest_calls(&self) -> u64 {
        self.guest_calls.get()
    }

    pub(super) fn explain_full_disk(&self, error: anyhow::Error) -> anyhow::Error {
        files::explain_full_disk(&self.config.root, error)
    }

    pub(super) fn require_running(&self) -> Result<()> {
        let (name, state) = (&self.config.name, self.backend.state()?);
        ensure!(
            state == State::Running,
            "the jail {name} is {state}; run `lever apply`"
        );
        Ok(())
    }
}

/// Stopping goes on after one part fails, so there can be several errors to report.
fn join_errors<const N: usize>(results: [Result<()>; N]) -> Result<()> {
    let errors = results.into_iter().filter_map(Result::err);
    let messages = Vec::from_iter(errors.map(|error| format!("{error:#}")));
    ensure!(messages.is_empty(), "{}", messages.join("\n"));
    Ok(())
}
