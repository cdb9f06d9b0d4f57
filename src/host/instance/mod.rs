//! An instance's life: the machine, its provisioning, its firewall and its broker.

pub mod agent_build;
mod broker_process;
mod clock;
mod control;
mod exec;
mod guest_state;
pub mod janitor;
mod provision;
pub mod setup;
mod share;

use std::cell::Cell;
use std::fs::File;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::Serialize;

pub use self::broker_process::BrokerProcess;
pub use self::exec::Exec;
pub use self::guest_state::parse_resolvers;
use self::provision::Provisioning;
pub use self::provision::agent_installation;
use crate::config;
use crate::config::Config;
use crate::host::backend;
use crate::host::backend::{Backend, Halt, Machine, State, Throwaway, refuse_if_wider};
use crate::host::network::firewall::{self, Inspection};
use crate::policy::{Drift, Policy};
use crate::util::{files, progress};

pub const BOOTING: &str = "booting, or its last bring-up did not finish; run `lever apply`";
const LOCK: &str = "instance.lock";

pub struct Jail {
    pub config: Config,
    pub backend: Box<dyn Backend>,
    machine: Machine,
    guest_calls: Cell<u64>,
}

/// What a bring-up found and did.
#[derive(Debug, Serialize)]
pub struct Applied {
    pub started: bool,
    pub provisioned: bool,
    /// How the firewall differed from the policy. If it did, it was rebuilt.
    pub drift: Vec<Drift>,
    pub committed: bool,
    pub broker_started: bool,
    pub guest_calls: u64,
    pub policy: Policy,
    pub guest_kernel: String,
    #[serde(skip)]
    pub diff: String,
}

/// What a bring-up would do.
#[derive(Serialize)]
pub struct Plan {
    pub machine: State,
    pub provision: bool,
    /// Absent when the guest cannot be asked.
    pub drift: Option<Vec<Drift>>,
    pub diff: String,
    pub start_broker: bool,
}

impl Jail {
    pub fn open(config: Config, throwaway: Option<Throwaway>) -> Result<Self> {
        let machine = Machine::new(&config, throwaway);
        let backend = backend::open(config.backend, machine.clone())?;
        Ok(Self {
            config,
            backend,
            machine,
            guest_calls: Cell::new(0),
        })
    }

    /// Brings the jail and its broker to what the config says, and changes only what differs.
    pub fn apply(&self) -> Result<Applied> {
        self.bring_up().map_err(|error| self.blame_full_disk(error))
    }

    fn bring_up(&self) -> Result<Applied> {
        let calls_before = self.guest_calls();
        let provisioning = Provisioning::new(self)?;
        let _lock = self.lock_own_machine()?;
        let started = self.start_machine()?;

        // Provisioning starts the run user's services, so the mounts are checked before it as well.
        let mut guest = self.guest_state()?;
        self.stop_if_wider(guest.extra_mounts())?;
        let provisioned = !provisioning.is_done(&guest);
        if provisioned {
            guest = progress::step("Provisioning the guest", || provisioning.run(self, &guest))?;
        }
        self.stop_if_wider(guest.mount_faults())?;
        self.correct_clock(guest.clock_error_seconds());
        if self.share_name_servers(&guest)? {
            guest = self.guest_state()?;
        }

        let found = firewall::inspect(self, &guest)?;
        let committed = !found.drift.is_empty();
        if committed {
            firewall::commit(self, &found)?;
        }
        firewall::save(self, &found.policy)?;
        if committed || provisioned {
            firewall::pin_alias_if_closed(self, &found.policy)?;
        }
        self.machine.finish_booting()?;
        let broker_started = self.broker().ensure(&self.broker_names(&found.policy))?;
        config::record_applied(&self.config)?;
        Ok(Applied {
            started,
            provisioned,
            committed,
            broker_started,
            guest_calls: self.guest_calls() - calls_before,
            guest_kernel: guest.kernel.to_string(),
            diff: found.diff(),
            drift: found.drift,
            policy: found.policy,
        })
    }

    /// Returns whether it had to be started.
    fn start_machine(&self) -> Result<bool> {
        let mut is_running = self.backend.state()? == State::Running;
        let widenings = self.backend.widenings()?;
        // A setting may have changed only for the next boot. The guest's mounts show whether it is in force.
        if is_running
            && !widenings.is_empty()
            && self
                .guest_state()
                .is_ok_and(|found| !found.extra_mounts().is_empty())
        {
            self.stop_if_wider(widenings.clone())?;
        }
        refuse_if_wider(widenings)?;
        if is_running && let Some(why) = self.lost_share()? {
            let label = format!("Restarting the machine, because {why}");
            progress::step(&label, || self.backend.stop(Halt::Shutdown))?;
            is_running = false;
        }
        if !is_running {
            self.broker().require_free_ports()?;
        }
        // A running broker keeps the record of its own config, which has the ports that it really uses.
        if !self.broker().daemon.is_running() {
            config::record_applied(&self.config)?;
        }
        self.record_share(!is_running)?;
        self.backend.start()?;
        if !is_running {
            self.stop_if_wider(self.backend.widenings()?)?;
        }
        Ok(!is_running)
    }

    /// Refuses a running machine that exposes more than the config says, and leaves no agent running in it.
    fn stop_if_wider(&self, widenings: Vec<String>) -> Result<()> {
        refuse_if_wider(widenings).map_err(|refusal| match self.backend.stop(Halt::Shutdown) {
            Ok(()) => anyhow::anyhow!("{refusal}\nThe machine has been stopped"),
            Err(error) => anyhow::anyhow!("{refusal}\nIt is still running: {error:#}"),
        })
    }

    /// Whether the running machine has yet to finish its first bring-up since it started.
    pub fn is_booting(&self) -> bool {
        self.machine.was_left_booting()
    }

    /// Changes nothing.
    pub fn plan(&self) -> Result<Plan> {
        self.machine.owner()?;
        config::require_own_state(&self.config)?;
        let is_built = agent_build::find(self.config.backend)?.is_some();
        let provisioning = is_built.then(|| Provisioning::new(self)).transpose()?;
        let machine = self.backend.state()?;
        refuse_if_wider(self.backend.widenings()?)?;
        let mut plan = Plan {
            machine,
            provision: true,
            drift: None,
            diff: String::new(),
            start_broker: true,
        };
        if machine == State::Running && !self.is_booting() && self.lost_share()?.is_none() {
            let guest = self.guest_state()?;
            plan.provision = !provisioning.is_some_and(|provisioning| provisioning.is_done(&guest));
            if let Some(found) = firewall::inspect(self, &guest)
                .map(Some)
                .or_else(|error| if plan.provision { Ok(None) } else { Err(error) })?
            {
                plan.start_broker = !self.broker().is_current(&self.broker_names(&found.policy));
                plan.diff = found.diff();
                plan.drift = Some(found.drift);
            }
        }
        Ok(plan)
    }

    /// Compares the running jail with its config, and changes nothing.
    pub fn check(&self) -> Result<Check> {
        self.require_running()?;
        ensure!(
            !self.is_booting(),
            "the jail {} is {BOOTING}",
            self.config.name
        );
        let mut widenings = self.backend.widenings()?;
        let guest = self
            .guest_state()
            .map_err(|error| self.blame_full_disk(error))?;
        let lost = self.lost_share()?;
        widenings.extend(
            lost.map(|why| {
                format!("tree: the machine has lost it, because {why}; run `lever apply`")
            }),
        );
        widenings.extend(guest.mount_faults());
        let (firewall, stale_prefixes) = firewall::inspect_as_committed(self, &guest)?;
        Ok(Check {
            firewall,
            stale_prefixes,
            widenings,
            guest_kernel: guest.kernel.to_string(),
            clock_error_seconds: guest.clock_error_seconds(),
        })
    }

    /// Keeps the disk, the keys and the revocations.
    pub fn stop(&self, how: Halt) -> Result<()> {
        let _lock = self.lock_to_end()?;
        let grace = if how == Halt::Shutdown {
            broker_process::GRACE
        } else {
            Duration::ZERO
        };
        all_of([self.broker().stop(grace), self.backend.stop(how)])
    }

    /// Leaves the tree and the config.
    pub fn destroy(&self) -> Result<()> {
        let _lock = self.lock_to_end()?;
        all_of([
            self.broker().stop(broker_process::GRACE),
            self.backend.destroy(),
        ])?;
        files::remove_dir(&self.config.state_dir())
    }

    pub fn broker(&self) -> BrokerProcess<'_> {
        BrokerProcess::new(&self.config, self.machine.dies_with_lever())
    }

    /// The policy of the last bring-up.
    pub fn committed_policy(&self) -> Result<Option<Policy>> {
        firewall::load(&self.config)
    }

    /// The policy that a bring-up would commit, as far as that is known without asking the guest.
    pub fn intended_policy(&self) -> Result<Policy> {
        let (aliases, resolvers) = match self.committed_policy()? {
            Some(saved) => (saved.aliases, saved.resolvers),
            None => (self.backend.profile().usual_aliases, Vec::new()),
        };
        firewall::policy_for(&self.config, aliases, resolvers)
    }

    /// The names and addresses by which the guest calls the broker.
    pub fn broker_names(&self, policy: &Policy) -> Vec<String> {
        let addresses = policy.aliases.all().map(|address| address.to_string());
        std::iter::once(self.backend.profile().alias.to_owned())
            .chain(addresses)
            .collect()
    }

    pub fn guest_calls(&self) -> u64 {
        self.guest_calls.get()
    }

    /// The policy in force. Fails unless the machine and its firewall are as the config says.
    pub(super) fn verified_policy(&self) -> Result<Policy> {
        let Check {
            firewall,
            widenings,
            clock_error_seconds,
            ..
        } = self.check()?;
        refuse_if_wider(widenings)?;
        if let Some(drift) = firewall.drift.first() {
            bail!("the firewall is not as the config says: {drift}; run `lever apply` first");
        }
        self.correct_clock(clock_error_seconds);
        Ok(firewall.policy)
    }

    pub(super) fn blame_full_disk(&self, error: anyhow::Error) -> anyhow::Error {
        files::blame_full_disk(&self.config.root, error)
    }

    pub(super) fn require_running(&self) -> Result<()> {
        let state = self.backend.state()?;
        ensure!(
            state == State::Running,
            "the jail {} is {state}; run `lever apply`",
            self.config.name
        );
        Ok(())
    }

    pub(super) fn lock_running(&self) -> Result<File> {
        // Taking the lock would make a state directory for a jail that has none.
        self.require_running()?;
        let lock = self.lock()?;
        self.require_running().map(|()| lock)
    }

    /// The broker takes the lock for a worker's order, and a guest can make that last. So the broker is ended first.
    fn lock_to_end(&self) -> Result<File> {
        config::require_own_state(&self.config)?;
        backend::refuse_if_another_runs(self.config.backend, &self.machine)?;
        if files::is_locked(&self.config.state_dir().join(LOCK)) {
            self.broker().daemon.stop(broker_process::GRACE)?;
        }
        self.lock()
    }

    fn lock_own_machine(&self) -> Result<File> {
        let lock = self.lock()?;
        config::require_own_state(&self.config)?;
        backend::refuse_if_another_runs(self.config.backend, &self.machine).map(|()| lock)
    }

    /// A lock that was waited for may be on a file that `destroy` has since removed.
    fn lock(&self) -> Result<File> {
        use std::os::unix::fs::MetadataExt;
        let path = self.config.state_dir().join(LOCK);
        loop {
            files::private_dir(&self.config.state_dir())?;
            let lock = files::lock(&path, "another command is working on this instance")?;
            if lock.metadata()?.nlink() > 0 {
                return Ok(lock);
            }
        }
    }
}

/// A running jail against its config.
pub struct Check {
    pub firewall: Inspection,
    /// The host has changed networks since the rules were committed.
    pub stale_prefixes: bool,
    pub widenings: Vec<String>,
    pub guest_kernel: String,
    clock_error_seconds: u64,
}

/// Clean-up goes on after an error, and reports every one.
fn all_of<const N: usize>(outcomes: [Result<()>; N]) -> Result<()> {
    let errors: Vec<_> = outcomes
        .into_iter()
        .filter_map(Result::err)
        .map(|error| format!("{error:#}"))
        .collect();
    ensure!(errors.is_empty(), "{}", errors.join("\n"));
    Ok(())
}
