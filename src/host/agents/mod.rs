//! The manager and the workers, each in a container of its own.
//!
//! This file finds, lists and stops agents, which must work even with a broken config. `start`
//! starts them. The helper in `guest::control` does the work with podman.

mod dispatch;
mod enter;
mod forward;
mod images;
pub mod mounts;
mod spec;
mod start;

use anyhow::{Result, bail};

pub use self::dispatch::Dispatcher;
pub use self::forward::Forward;
pub use self::mounts::git_warning;
pub use self::start::CommandStart;
use super::instance::Instance;
use crate::config::Agent;
use crate::host::backend::State;
use crate::protocol::Reason;
use crate::protocol::agents::{Phase, WorkerList, WorkerState};
use crate::protocol::control::{
    DiscardAgents, GuestText, ListAgents, PauseAgent, ReadLog, ReadOutput, RemoveAgent,
};
use crate::util::exit::BadInput;
use crate::util::text;

impl Instance {
    /// Finds an agent by name. `manager` always means the manager, even if it has another identity.
    pub fn agent(&self, name: &str) -> Result<&Agent> {
        match name {
            "manager" => Ok(&self.config.manager.agent),
            _ => find(name, self.config.agents(), "agent"),
        }
    }

    /// The phase of every agent in the config, with the manager first.
    pub fn phases(&self) -> Result<Vec<WorkerState>> {
        let is_running = self.backend.state()? == State::Running;
        let containers = if is_running {
            self.ask(ListAgents)?
        } else {
            Vec::new()
        };
        let state = |agent: &Agent| {
            let container = containers
                .iter()
                .find(|found| agent.name == found.name.as_str());
            WorkerState {
                slug: agent.name.to_string(),
                phase: container.map_or(Phase::Stopped, |found| found.phase),
            }
        };
        Ok(self.config.agents().map(state).collect())
    }

    pub fn workers(&self) -> Result<WorkerList> {
        Ok(WorkerList {
            agents: self.phases()?.split_off(1),
        })
    }

    pub fn phase(&self, agent: &Agent) -> Result<Phase> {
        self.require_running()?;
        let found = self
            .phases()?
            .into_iter()
            .find(|state| state.slug == agent.name);
        Ok(found.map_or(Phase::Stopped, |state| state.phase))
    }

    /// The last lines that an agent's command printed. The agent chose this text.
    pub fn log_tail(&self, agent: &Agent) -> Result<String> {
        let lines = self.ask(ReadLog(agent.name.to_string()))?;
        Ok(Vec::from_iter(lines.iter().map(GuestText::as_str)).join("\n"))
    }

    /// The last `lines` that the agent printed, whether or not it still runs.
    pub fn output_of(&self, agent: &Agent, lines: usize) -> Result<Vec<GuestText>> {
        self.require_running()?;
        let agent = agent.name.to_string();
        self.ask(ReadOutput { agent, lines })
    }

    /// The message for an agent that is not running, with the command that starts it.
    pub fn not_running(&self, agent: &Agent, phase: Phase) -> String {
        let name = &agent.name;
        let fix = match phase {
            _ if *name == self.config.manager.agent.name => "lever up".to_owned(),
            Phase::Suspended => format!("lever worker resume {name}"),
            _ => format!("lever worker start {name}"),
        };
        match phase {
            Phase::Error => format!("{name} is stopped, after an error; run `{fix}`"),
            _ => format!("{name} is {phase}; run `{fix}`"),
        }
    }

    /// If the worker is not running, the error holds a `Refusal`.
    pub fn suspend_worker(&self, name: &str) -> Result<Phase> {
        let worker = self.worker(name)?;
        let _lock = self.lock_running()?;
        match self.phase(worker)? {
            Phase::Running => self.ask(PauseAgent(name.to_owned()))?,
            Phase::Suspended => {}
            _ => {
                bail!(Reason::WrongPhase.because(format!("{name} is not running; start it first")))
            }
        }
        Ok(Phase::Suspended)
    }

    /// Removes the worker's container, and keeps its home.
    pub fn stop_worker(&self, name: &str) -> Result<Phase> {
        let worker = self.worker(name)?;
        let _lock = self.lock_running()?;
        self.ask(RemoveAgent(worker.name.to_string()))?;
        Ok(Phase::Stopped)
    }

    /// Removes every agent's container and home.
    pub fn discard_agents(&self) -> Result<()> {
        let _lock = self.lock_running()?;
        self.ask(DiscardAgents)
    }

    fn worker(&self, name: &str) -> Result<&Agent> {
        find(name, self.config.agents().skip(1), "worker")
    }
}

fn find<'a>(
    name: &str,
    agents: impl Iterator<Item = &'a Agent> + Clone,
    kind: &str,
) -> Result<&'a Agent> {
    if let Some(agent) = agents.clone().find(|agent| agent.name == name) {
        return Ok(agent);
    }
    let hint = match text::nearest(name, agents.map(|agent| agent.name.as_str())) {
        Some(near) => format!("did you mean `{near}`?"),
        None => "add it under `workers`".to_owned(),
    };
    bail!(BadInput::new(format!(
        "the config declares no {kind} `{name}`; {hint}"
    )))
}
