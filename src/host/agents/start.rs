//! Starting and resuming agents.
//!
//! The firewall is verified before each start, and the instance's lock is held from that check
//! until the agent runs.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::spec::read_text;
use crate::config::Agent;
use crate::host::broker::Admin;
use crate::host::instance::{InstanceLock, Jail};
use crate::host::network::presets;
use crate::protocol::agents::{Phase, SETUP_LIMIT};
use crate::protocol::control::{
    HomePolicy, ListAgents, RemoveAgent, StartAgent, StartResult, Started,
};
use crate::protocol::{Bootstrap, Reason};
use crate::util::progress;

/// The agent's command gets its task as one argument or variable, and Linux limits those to 128 KiB.
const MAX_TASK_BYTES: usize = 120 << 10;
const START_LIMIT: Duration = Duration::from_secs(600);

/// When an agent's command starts in its container.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CommandStart {
    AtOnce,
    /// Each time that a terminal attaches and the command is not running.
    OnAttach,
}

/// What still runs with an older config.
pub struct Outdated {
    pub manager: bool,
}

impl Jail {
    /// The part of `lever up` after the bring-up. With `fresh`, the manager gets a new home.
    pub fn load_images_and_start_manager(
        &self,
        fresh: bool,
        when: CommandStart,
    ) -> Result<Started> {
        self.load_images(fresh)
            .map_err(|error| self.explain_full_disk(error))?;
        self.stop_outdated_workers()?;
        let home = if fresh {
            HomePolicy::Discard
        } else {
            HomePolicy::Keep
        };
        progress::step("Starting the manager", || self.start_manager(home, when))
    }

    pub fn start_manager(&self, home: HomePolicy, when: CommandStart) -> Result<Started> {
        let manager = &self.config.manager;
        let prompt = manager.prompt_file.as_deref().map(read_text).transpose()?;
        self.start(
            &self.lock_running()?,
            &manager.agent,
            home,
            Some(prompt.unwrap_or_default()),
            when,
        )
    }

    /// With a task, the worker gets a new home. With none, it goes on with its last task.
    /// If it is busy with another task, the error holds a `Refusal`.
    pub fn start_worker(
        &self,
        lock: &InstanceLock,
        name: &str,
        task: Option<String>,
    ) -> Result<Phase> {
        let home = if task.is_some() {
            HomePolicy::DiscardIfEnded
        } else {
            HomePolicy::Keep
        };
        self.start(lock, self.worker(name)?, home, task, CommandStart::AtOnce)?;
        Ok(Phase::Running)
    }

    /// If the worker has never run, the error holds a `Refusal`.
    pub fn resume_worker(&self, lock: &InstanceLock, name: &str) -> Result<Phase> {
        self.start(
            lock,
            self.worker(name)?,
            HomePolicy::Require,
            None,
            CommandStart::AtOnce,
        )?;
        Ok(Phase::Running)
    }

    /// Stops each worker that runs with an older config, so that it cannot keep a directory, image
    /// or token that the config has taken away. The manager is left running.
    pub fn stop_outdated_workers(&self) -> Result<Outdated> {
        self.stop_outdated(&self.lock_running()?)
    }

    fn stop_outdated(&self, _lock: &InstanceLock) -> Result<Outdated> {
        let mut manager_is_outdated = false;
        for found in self.ask(ListAgents)? {
            let name = found.name.as_str();
            let declared = self.config.agents().find(|agent| agent.name == name);
            let why = match declared.map(|agent| self.container_spec(agent)) {
                Some(Ok(current)) if current.digest() == found.digest.as_str() => continue,
                Some(Err(error)) => format!("whose config cannot be used: {error:#}"),
                _ => "whose config has changed".to_owned(),
            };
            if name == self.config.manager.agent.name {
                manager_is_outdated = found.phase == Phase::Running;
            } else {
                progress::say(format_args!("Stopping {name}, {why}"));
                self.ask(RemoveAgent(name.to_owned()))?;
            }
        }
        Ok(Outdated {
            manager: manager_is_outdated,
        })
    }

    /// Fails if starting this worker would pass `max_running_workers`.
    fn require_room_for(&self, worker: &Agent) -> Result<()> {
        let Some(cap) = self.config.broker.max_running_workers else {
            return Ok(());
        };
        let mut running = self.workers()?.agents;
        running.retain(|state| state.phase == Phase::Running);
        if running.len() < cap || running.iter().any(|state| state.slug == worker.name) {
            return Ok(());
        }
        bail!(Reason::TooManyWorkers.because(format!(
            "max_running_workers is {cap}, and that many are running; stop or suspend one first"
        )))
    }

    fn start(
        &self,
        lock: &InstanceLock,
        agent: &Agent,
        home: HomePolicy,
        task: Option<String>,
        when: CommandStart,
    ) -> Result<Started> {
        let name = &agent.name;
        ensure!(
            task.as_ref()
                .is_none_or(|task| task.len() <= MAX_TASK_BYTES && !task.contains('\0')),
            "the task of {name} is over 120 KiB, or holds a NUL; put the details in a file in the tree"
        );
        let container = Box::new(self.container_spec(agent)?);
        if *name != self.config.manager.agent.name {
            // Under an older config, another worker may still have this worker's directory.
            self.stop_outdated(lock)?;
            self.require_room_for(agent)?;
        }
        // The URL holds an address, so it works without DNS.
        let host = self.verified_policy()?.aliases.v4;
        let bootstrap = Bootstrap {
            broker_url: format!("https://{host}:{}", self.config.broker.jail_port),
            ticket: Admin::new(&self.config).ticket(name)?,
            broker_ca: read_text(&self.config.state_dir().join("ca.crt"))?,
            agent_cn: name.to_string(),
        };
        let request = StartAgent {
            container,
            home,
            bootstrap,
            task,
            mirrors: presets::saved(&self.config)?.mirrors(),
            user: Box::new(self.user_settings(agent)),
            waits_for_terminal: when == CommandStart::OnAttach,
        };
        let refusal = match self
            .ask_within(
                request,
                START_LIMIT
                    + agent
                        .settings
                        .setup
                        .as_ref()
                        .map_or(Duration::ZERO, |_| SETUP_LIMIT),
            )
            .with_context(|| format!("cannot start {name}"))?
        {
            StartResult::Started(started) => return Ok(started),
            StartResult::Busy => format!("{name} has a task; send it a message, or stop it first"),
            StartResult::NeverRan => format!("{name} has never run; start it"),
        };
        bail!(Reason::WrongPhase.because(refusal))
    }
}
