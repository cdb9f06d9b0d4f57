//! An instance's life: the machine, its provisioning, its firewall and its broker.

pub mod agent_build;
mod agents;
mod broker_process;
mod firewall;
mod host_network;
pub mod janitor;
mod provision;
mod survey;

use std::cell::Cell;
use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

pub use self::agents::{Dispatcher, Past, Started, enter as enter_agent, git_warning};
pub use self::broker_process::BrokerProcess;
pub use self::firewall::Inspection;
pub use self::host_network::{HostAddress, host_addresses};
use self::provision::Provisioning;
pub use self::provision::agent_installation;
use self::survey::Survey;
pub use self::survey::parse_resolvers;
use crate::backend::{self, Backend, Halt, Machine, State, Throwaway, refuse_if_wider};
use crate::config::Config;
use crate::egress::{Drift, Policy};
use crate::process::{Cmd, Output};
use crate::{guest, progress, store};

const CALL_LIMIT: Duration = Duration::from_secs(600);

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
        Ok(Self { config, backend, machine, guest_calls: Cell::new(0) })
    }

    /// Brings the jail and its broker to what the config says, and changes only what differs.
    pub fn apply(&self) -> Result<Applied> {
        self.bring_up().map_err(|error| self.blame_full_disk(error))
    }

    fn bring_up(&self) -> Result<Applied> {
        let calls_before = self.guest_calls();
        let provisioning = Provisioning::new(self)?;
        let _lock = self.lock_own_machine()?;
        let started = self.backend.state()? != State::Running;
        refuse_if_wider(self.backend.widenings()?)?;
        self.backend.start()?;
        if started {
            refuse_if_wider(self.backend.widenings()?)?;
        }

        let mut survey = Survey::take(self)?;
        let provisioned = !provisioning.is_done(&survey);
        if provisioned {
            survey = progress::step("Provisioning the guest", || provisioning.run(self, &survey))?;
        }
        refuse_if_wider(survey.mount_faults())?;

        let found = firewall::inspect(self, &survey)?;
        let committed = !found.drift.is_empty();
        if committed {
            firewall::commit(self, &found)?;
        }
        firewall::save(self, &found.policy)?;
        if committed || provisioned {
            firewall::settle_alias(self, &found.policy)?;
        }
        let broker_started = self.broker().ensure(&self.broker_names(&found.policy))?;
        Ok(Applied {
            started,
            provisioned,
            committed,
            broker_started,
            guest_calls: self.guest_calls() - calls_before,
            guest_kernel: survey.kernel,
            diff: found.diff(),
            drift: found.drift,
            policy: found.policy,
        })
    }

    /// Changes nothing.
    pub fn plan(&self) -> Result<Plan> {
        self.machine.owner()?;
        let is_built = agent_build::find(self.config.backend)?.is_some();
        let provisioning = is_built.then(|| Provisioning::new(self)).transpose()?;
        let machine = self.backend.state()?;
        refuse_if_wider(self.backend.widenings()?)?;
        let mut plan =
            Plan { machine, provision: true, drift: None, diff: String::new(), start_broker: true };
        if machine == State::Running {
            let survey = Survey::take(self)?;
            plan.provision = !provisioning.is_some_and(|provisioning| provisioning.is_done(&survey));
            if let Some(found) = firewall::inspect(self, &survey)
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
        let survey = Survey::take(self).map_err(|error| self.blame_full_disk(error))?;
        let mut widenings = self.backend.widenings()?;
        widenings.extend(survey.mount_faults());
        let (firewall, stale_prefixes) = firewall::inspect_as_committed(self, &survey)?;
        Ok(Check { firewall, stale_prefixes, widenings, guest_kernel: survey.kernel })
    }

    /// A command that runs `argv` as the run user, in the tree, once the firewall has been verified.
    pub fn exec(&self, argv: &[String], terminal: Option<&str>) -> Result<Cmd> {
        let _lock = self.lock_running()?;
        self.verified_policy()?;
        let term = crate::text::shell_word(terminal.unwrap_or("dumb"));
        let script = format!(
            "cd /lever && exec {} TERM={term} sh -c 'exec \"$@\"' lever {}",
            guest::AS_USER,
            crate::text::shell_words(argv)
        );
        self.root_shell(&script, terminal.is_some())
    }

    /// Keeps the disk, the keys and the revocations.
    pub fn stop(&self, how: Halt) -> Result<()> {
        let _lock = self.lock_own_machine()?;
        let grace = if how == Halt::Shutdown { broker_process::GRACE } else { Duration::ZERO };
        all_of([self.broker().daemon.stop(grace), self.backend.stop(how)])
    }

    /// Leaves the tree and the config.
    pub fn destroy(&self) -> Result<()> {
        let _lock = self.lock_own_machine()?;
        all_of([self.broker().daemon.stop(broker_process::GRACE), self.backend.destroy()])?;
        store::remove_dir(&self.config.state_dir())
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
        std::iter::once(self.backend.profile().alias.to_owned()).chain(addresses).collect()
    }

    pub fn guest_calls(&self) -> u64 {
        self.guest_calls.get()
    }

    /// A guest call that the caller runs.
    pub fn root_shell(&self, script: &str, terminal: bool) -> Result<Cmd> {
        self.guest_calls.set(self.guest_calls.get() + 1);
        self.backend.root_shell(&format!("export PATH={} LC_ALL=C\n{script}", guest::PATH), terminal)
    }

    /// The policy in force. Fails unless the machine and its firewall are as the config says.
    fn verified_policy(&self) -> Result<Policy> {
        let Check { firewall, widenings, .. } = self.check()?;
        refuse_if_wider(widenings)?;
        if let Some(drift) = firewall.drift.first() {
            bail!("the firewall is not as the config says: {drift}; run `lever apply` first");
        }
        Ok(firewall.policy)
    }

    fn blame_full_disk(&self, error: anyhow::Error) -> anyhow::Error {
        store::blame_full_disk(&self.config.root, error)
    }

    fn call(&self, script: &str, input: Vec<u8>, limit: Duration) -> Result<Output> {
        self.root_shell(script, false)?.input(input).output(limit).context("the guest did not answer")
    }

    fn require_running(&self) -> Result<()> {
        let state = self.backend.state()?;
        ensure!(state == State::Running, "the jail {} is {state}; run `lever apply`", self.config.name);
        Ok(())
    }

    fn lock_running(&self) -> Result<File> {
        // Taking the lock would make a state directory for a jail that has none.
        self.require_running()?;
        let lock = self.lock()?;
        self.require_running().map(|()| lock)
    }

    fn lock_own_machine(&self) -> Result<File> {
        let lock = self.lock()?;
        backend::refuse_if_another_runs(self.config.backend, &self.machine).map(|()| lock)
    }

    /// A lock that was waited for may be on a file that `destroy` has since removed.
    fn lock(&self) -> Result<File> {
        use std::os::unix::fs::MetadataExt;
        let path = self.config.state_dir().join("instance.lock");
        loop {
            store::private_dir(&self.config.state_dir())?;
            let lock = store::lock(&path, "another command is working on this instance")?;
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
}

/// Clean-up goes on after an error, and reports every one.
fn all_of<const N: usize>(outcomes: [Result<()>; N]) -> Result<()> {
    let errors: Vec<_> =
        outcomes.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    ensure!(errors.is_empty(), "{}", errors.join("\n"));
    Ok(())
}
