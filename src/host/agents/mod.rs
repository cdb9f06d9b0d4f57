//! The manager and the workers, each in a container. None is started or woken unless the firewall has
//! been verified under the same hold of the instance's lock.

mod dispatch;
mod images;
mod mounts;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

pub use self::dispatch::Dispatcher;
pub use self::mounts::git_warning;
use super::instance::{Exec, Jail};
use crate::config::{Agent, LlmAuth};
use crate::host::backend::State;
use crate::host::broker::Admin;
use crate::protocol::agents::AGENT_PATH;
use crate::protocol::agents::{Launch, Phase, WorkerList, WorkerOrder, WorkerState};
use crate::protocol::control::{
    AS_USER, ContainerSpec, DiscardAgents, GuestText, HomePolicy, ListAgents, PauseAgent, ReadLog,
    RemoveAgent, StartAgent, StartResult, container_name,
};
pub use crate::protocol::control::{HomePolicy as Past, Started};
use crate::protocol::{Bootstrap, Reason};
use crate::util::exit::BadInput;
use crate::util::process::Cmd;
use crate::util::{progress, text};

/// A task reaches its command as one argument or variable, and Linux limits those to 128 KiB.
const TASK_BYTES: usize = 120 << 10;

impl Jail {
    /// The second half of `lever up`: the images, and then the manager.
    pub fn up(&self, fresh: bool) -> Result<Started> {
        self.load_images(fresh)
            .map_err(|error| self.blame_full_disk(error))?;
        self.review_agents()?;
        progress::step("Starting the manager", || {
            self.start_manager(if fresh {
                HomePolicy::Discard
            } else {
                HomePolicy::Keep
            })
        })
    }

    /// Stops each worker that runs with an older config, and says whether the manager does.
    pub fn review_agents(&self) -> Result<bool> {
        let _lock = self.lock_running()?;
        self.retire_outdated_workers()
    }

    pub fn start_manager(&self, home: HomePolicy) -> Result<Started> {
        let manager = &self.config.manager;
        let prompt = manager
            .prompt_file
            .as_deref()
            .map(read_text)
            .transpose()?
            .unwrap_or_default();
        self.start(&manager.agent, home, Some(prompt))
    }

    /// An error holds a `Refusal` if the order does not fit the worker's phase.
    pub fn order_worker(&self, name: &str, order: WorkerOrder) -> Result<Phase> {
        let workers = || self.config.workers.iter().map(|worker| &worker.agent);
        let worker = find(name, workers(), "worker")?;
        let (home, task) = match order {
            WorkerOrder::Start(None) => (HomePolicy::Keep, None),
            WorkerOrder::Start(task) => (HomePolicy::DiscardIfEnded, task),
            WorkerOrder::Resume => (HomePolicy::Require, None),
            WorkerOrder::Suspend => return self.suspend(name),
            WorkerOrder::Stop => {
                let _lock = self.lock_running()?;
                return self
                    .ask(RemoveAgent(name.to_owned()))
                    .map(|()| Phase::Stopped);
            }
        };
        self.start(worker, home, task).map(|_| Phase::Running)
    }

    /// Every declared agent, the manager first.
    pub fn phases(&self) -> Result<Vec<WorkerState>> {
        let live = if self.backend.state()? == State::Running {
            self.ask(ListAgents)?
        } else {
            Vec::new()
        };
        let state = |agent: &Agent| WorkerState {
            slug: agent.name.clone(),
            phase: live
                .iter()
                .find(|one| one.name.as_str() == agent.name)
                .map_or(Phase::Stopped, |one| one.phase),
        };
        Ok(self.agents().map(state).collect())
    }

    pub fn workers(&self) -> Result<WorkerList> {
        Ok(WorkerList {
            agents: self.phases()?.split_off(1),
        })
    }

    /// `manager` names the manager, whatever its identity is.
    pub fn agent(&self, name: &str) -> Result<&Agent> {
        match name {
            "manager" => Ok(&self.config.manager.agent),
            _ => find(name, self.agents(), "agent"),
        }
    }

    pub fn phase(&self, agent: &Agent) -> Result<Phase> {
        self.require_running()?;
        let found = self
            .phases()?
            .into_iter()
            .find(|state| state.slug == agent.name);
        Ok(found.map_or(Phase::Stopped, |state| state.phase))
    }

    /// The end of what an agent printed, once it has ended. It is the agent's own text.
    pub fn last_words(&self, agent: &Agent) -> Result<String> {
        let lines = self.ask(ReadLog(agent.name.clone()))?;
        Ok(Vec::from_iter(lines.iter().map(GuestText::as_str)).join("\n"))
    }

    /// A command that joins a running agent's terminal.
    pub fn attach(&self, agent: &Agent) -> Result<Cmd> {
        self.in_container(&agent.name, &["attach"], Some("xterm"), None)
    }

    /// A command that runs `argv` in a running agent's container, with that agent's environment.
    pub fn exec_in(
        &self,
        agent: &Agent,
        argv: &[String],
        terminal: Option<&str>,
    ) -> Result<Exec<'_>> {
        let _lock = self.lock_running()?;
        self.verified_policy()?;
        let phase = self.phase(agent)?;
        ensure!(
            phase == Phase::Running,
            "{}",
            self.not_running(agent, phase)
        );
        let words: Vec<_> = ["run", "--"]
            .into_iter()
            .chain(argv.iter().map(String::as_str))
            .collect();
        Exec::new(self, terminal, |mark| {
            self.in_container(&agent.name, &words, terminal, Some(mark))
        })
    }

    pub fn not_running(&self, agent: &Agent, phase: Phase) -> String {
        let name = &agent.name;
        let fix = match phase {
            _ if *name == self.config.manager.agent.name => "lever up".to_owned(),
            Phase::Suspended => format!("lever worker resume {name}"),
            _ => format!("lever worker start {name}"),
        };
        let phase = if phase == Phase::Error {
            "stopped, after an error".to_owned()
        } else {
            phase.to_string()
        };
        format!("{name} is {phase}; run `{fix}`")
    }

    /// Ends every agent, and removes every home.
    pub fn discard_agents(&self) -> Result<()> {
        let _lock = self.lock_running()?;
        self.ask(DiscardAgents)
    }

    fn start(&self, agent: &Agent, home: HomePolicy, task: Option<String>) -> Result<Started> {
        ensure!(
            task.as_ref()
                .is_none_or(|task| task.len() <= TASK_BYTES && !task.contains('\0')),
            "the task of {} is over 120 KiB, or holds a NUL; put the details in a file in the tree",
            agent.name
        );
        let _lock = self.lock_running()?;
        let container = self.container(agent)?;
        if agent.name != self.config.manager.agent.name {
            // Another worker may still hold this one's directory, under an older config.
            self.retire_outdated_workers()?;
        }
        let bootstrap = Bootstrap {
            // By address, since the closed posture has no DNS.
            broker_url: format!(
                "https://{}:{}",
                self.verified_policy()?.aliases.v4,
                self.config.broker.jail_port
            ),
            ticket: Admin::new(&self.config).ticket(&agent.name)?,
            broker_ca: read_text(&self.config.state_dir().join("ca.crt"))?,
            agent_cn: agent.name.clone(),
        };
        let name = &agent.name;
        let request = StartAgent {
            container: Box::new(container),
            home,
            bootstrap,
            task,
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

    /// A command that runs `lever-agent` in an agent's container. `variable` is added to its environment.
    fn in_container(
        &self,
        agent: &str,
        arguments: &[&str],
        terminal: Option<&str>,
        variable: Option<&str>,
    ) -> Result<Cmd> {
        let exec = [AS_USER, "podman", "exec", "--interactive", "--detach-keys="];
        let mut argv = Vec::from(exec.map(str::to_owned));
        if let Some(term) = terminal {
            argv.extend(["--tty".to_owned(), format!("--env=TERM={term}")]);
        }
        argv.extend(variable.map(|variable| format!("--env={variable}")));
        argv.extend([container_name(agent), AGENT_PATH.to_owned()]);
        argv.extend(arguments.iter().map(|&argument| argument.to_owned()));
        self.root_command("/", &argv, terminal.is_some())
    }

    fn suspend(&self, name: &str) -> Result<Phase> {
        let _lock = self.lock_running()?;
        match self.phase(self.agent(name)?)? {
            Phase::Running => self.ask(PauseAgent(name.to_owned()))?,
            Phase::Suspended => {}
            _ => {
                bail!(Reason::WrongPhase.because(format!("{name} is not running; start it first")))
            }
        }
        Ok(Phase::Suspended)
    }

    /// A worker must not keep a directory, an image or a token that the config has taken away.
    /// Returns whether the manager, which is left alone, runs with such a config.
    fn retire_outdated_workers(&self) -> Result<bool> {
        let mut manager_is_outdated = false;
        for found in self.ask(ListAgents)? {
            let name = found.name.as_str();
            let declared = self.agents().find(|agent| agent.name == name);
            let why = match declared.map(|agent| self.container(agent)) {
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
        Ok(manager_is_outdated)
    }

    fn container(&self, agent: &Agent) -> Result<ContainerSpec> {
        let config = &self.config;
        let worker = config
            .workers
            .iter()
            .find(|worker| worker.agent.name == agent.name);
        let workers = config.workers.iter().filter(|_| worker.is_none());
        let token = config
            .manager
            .credential_file
            .as_deref()
            .map(crate::config::read_secret)
            .transpose()?;
        let launch = Launch {
            version: Launch::VERSION,
            agent: agent.name.clone(),
            workers: workers.map(|worker| worker.agent.name.clone()).collect(),
            command: agent.command.clone(),
            tools: config
                .broker
                .tools
                .iter()
                .map(|tool| tool.name.clone())
                .collect(),
            proxied: config.broker.llm_auth == LlmAuth::ApiKey,
            mounts: match worker {
                Some(worker) => mounts::of_worker(&worker.dir),
                None => mounts::of_manager(&config.manager.read_only),
            },
        };
        let kvm = worker.is_none() && config.resources.nested_virt;
        Ok(ContainerSpec {
            image: self.image_of(agent)?,
            launch,
            oauth_token: token,
            kvm,
            broker_port: config.broker.jail_port,
        })
    }

    fn agents(&self) -> impl Iterator<Item = &Agent> + Clone {
        let workers = self.config.workers.iter().map(|worker| &worker.agent);
        std::iter::once(&self.config.manager.agent).chain(workers)
    }
}

fn find<'a>(
    name: &str,
    agents: impl Iterator<Item = &'a Agent> + Clone,
    kind: &str,
) -> Result<&'a Agent> {
    agents
        .clone()
        .find(|agent| agent.name == name)
        .ok_or_else(|| {
            let hint = text::nearest(name, agents.map(|agent| agent.name.as_str()))
                .map_or("add it under `workers`".to_owned(), |near| {
                    format!("did you mean `{near}`?")
                });
            BadInput::new(format!("the config declares no {kind} `{name}`; {hint}")).into()
        })
}

fn read_text(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn enter(agent: &str) -> String {
    format!("podman exec --interactive {}", container_name(agent))
}
