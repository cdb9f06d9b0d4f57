//! What is said about running agents: their start, their phases and their messages.

use serde::{Deserialize, Serialize};

/// Where an agent's part of the tree is, in its container.
pub const WORKSPACE: &str = "/workspace";
/// Where `lever-agent` is, in the guest and in every container.
pub const AGENT_PATH: &str = "/opt/lever/bin/lever-agent";

/// The sender of what `lever msg send` sends. No agent's name has a colon.
pub const OPERATOR: &str = "user:operator";

/// `/run/lever/launch.json`: what a container's first process must do.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub version: u32,
    pub agent: String,
    /// The workers that it may start. Only the manager has any.
    pub workers: Vec<String>,
    /// Empty for Claude Code.
    pub command: Vec<String>,
    pub tools: Vec<String>,
    /// Whether model requests go through the broker.
    pub proxied: bool,
    pub mounts: Vec<Mount>,
}

impl Launch {
    pub const VERSION: u32 = 1;
}

/// A directory of the tree, in a container.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// Relative to the tree. Empty for all of it.
    pub dir: String,
    pub at: String,
    pub read_only: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Running,
    Suspended,
    Stopped,
    /// Its command ended with a code other than 0.
    Error,
}

crate::util::text::display_as_serialized!(Phase);

/// What can be done to a worker.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum WorkerOrder {
    /// With no task, it takes up its last one.
    Start(Option<String>),
    Suspend,
    Resume,
    Stop,
}

/// Unknown fields are refused, so that nobody takes a path or an image to have been obeyed.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WorkerRequest {
    pub worker: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct WorkerReply {
    pub worker: String,
    pub phase: Phase,
}

#[derive(Serialize, Deserialize)]
pub struct WorkerList {
    pub agents: Vec<WorkerState>,
}

#[derive(Serialize, Deserialize)]
pub struct WorkerState {
    pub slug: String,
    pub phase: Phase,
}

impl WorkerList {
    pub fn table(&self) -> String {
        let width = self
            .agents
            .iter()
            .map(|agent| agent.slug.len())
            .max()
            .unwrap_or(0);
        self.agents
            .iter()
            .map(|agent| format!("{:<width$}  {}\n", agent.slug, agent.phase))
            .collect()
    }
}

#[derive(Serialize, Deserialize)]
pub struct SendRequest {
    pub to: String,
    pub body: String,
    #[serde(default)]
    pub interrupt: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct ListRequest {
    /// Include what has been read.
    #[serde(default)]
    pub all: bool,
    /// Another agent's mailbox, which only the manager may see.
    #[serde(default)]
    pub worker: String,
    /// Leave the messages unread, for an [`AckRequest`] to mark.
    #[serde(default)]
    pub peek: bool,
}

#[derive(Serialize, Deserialize)]
pub struct AckRequest {
    /// The caller's messages up to and including this id become read.
    pub through: u64,
}

#[derive(Serialize, Deserialize)]
pub struct WaitRequest {
    /// Only unread messages with a higher id count.
    #[serde(default)]
    pub after: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Events {
    pub events: Vec<Event>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Event {
    pub id: u64,
    pub time: jiff::Timestamp,
    pub from: String,
    pub body: String,
    pub interrupt: bool,
    pub read: bool,
}
