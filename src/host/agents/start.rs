//! Starting and resuming agents.
//!
//! The firewall is verified before each start, and the instance's lock is held from that check
//! until the agent runs.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::mounts;
use crate::config::{self, Agent, LlmAuth};
use crate::host::broker::Admin;
use crate::host::instance::{InstanceLock, Jail};
use crate::host::network::presets;
use crate::protocol::agents::{Launch, Phase};
use crate::protocol::control::{
    ContainerSpec, HomePolicy, ListAgents, RemoveAgent, StartAgent, StartResult, Started,
};
use crate::protocol::{Bootstrap, Reason};
use crate::util::progress;

/// The agent's command gets its task as one argument or variable, and Linux limits those to 128 KiB.
const MAX_TASK_BYTES: usize = 120 << 10;

/// What still runs with an older config.
pub struct Outdated {
    pub manager: bool,
}

impl Jail {
    /// The part of `lever up` after the bring-up. With `fresh`, the manager gets a new home.
    pub fn load_images_and_start_manager(&self, fresh: bool) -> Result<Started> {
        self.load_images(fresh)
            .map_err(|error| self.explain_full_disk(error))?;
        self.stop_outdated_workers()?;
        let home = if fresh {
            HomePolicy::Discard
        } else {
            HomePolicy::Keep
        };
        progress::step("Starting the manager", || self.start_manager(home))
    }

    pub fn start_manager(&self, home: HomePolicy) -> Result<Started> {
        let manager = &self.config.manager;
        let prompt = manager.prompt_file.as_deref().map(read_text).transpose()?;
        self.start(
            &self.lock_running()?,
            &manager.agent,
            home,
            Some(prompt.unwrap_or_default()),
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
        self.start(lock, self.worker(name)?, home, task)?;
        Ok(Phase::Running)
    }

    /// If the worker has never run, the error holds a `Refusal`.
    pub fn resume_worker(&self, lock: &InstanceLock, name: &str) -> Result<Phase> {
        self.start(lock, self.worker(name)?, HomePolicy::Require, None)?;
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
            let declared = self.agents().find(|agent| agent.name == name);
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

    fn start(
        &self,
        lock: &InstanceLock,
        agent: &Agent,
        home: HomePolicy,
        task: Option<String>,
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
        };
        let refusal = match self
            .ask(request)
            .with_context(|| format!("cannot start {name}"))?
        {
            StartResult::Started(started) => return Ok(started),
            StartResult::Busy => format!("{name} has a task; send it a message, or stop it first"),
            StartResult::NeverRan => format!("{name} has never run; start it"),
        };
        bail!(Reason::WrongPhase.because(refusal))
    }

    fn container_spec(&self, agent: &Agent) -> Result<ContainerSpec> {
        let config = &self.config;
        let as_worker = config
            .workers
            .iter()
            .find(|worker| worker.agent.name == agent.name);
        let (mounts, workers) = match as_worker {
            Some(worker) => (mounts::of_worker(&worker.dir), &[][..]),
            None => (
                mounts::of_manager(&config.manager.read_only),
                &config.workers[..],
            ),
        };
        let credential_file = config.manager.credential_file.as_deref();
        let oauth_token = credential_file.map(config::read_secret).transpose()?;
        let launch = Launch {
            version: Launch::VERSION,
            agent: agent.name.to_string(),
            workers: workers
                .iter()
                .map(|worker| worker.agent.name.to_string())
                .collect(),
            command: agent.command.clone(),
            tools: config
                .broker
                .tools
                .iter()
                .map(|tool| tool.name.clone())
                .collect(),
            proxied: config.broker.llm_auth == LlmAuth::ApiKey,
            mounts,
        };
        Ok(ContainerSpec {
            image: self.image_of(agent)?,
            launch,
            oauth_token,
            kvm: as_worker.is_none() && config.resources.nested_virt,
            broker_port: config.broker.jail_port.get(),
        })
    }
}

fn read_text(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}
