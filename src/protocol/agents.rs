//! The messages about running agents: how a container starts, worker orders, and mail.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Where an agent's part of the tree is mounted in its container.
pub const WORKSPACE: &str = "/workspace";
/// The path of `lever-agent`, in the guest and in every container.
pub const AGENT_PATH: &str = "/opt/lever/bin/lever-agent";
/// The file in a container's `/run/lever` that holds the guest's `mountinfo` lines for the tree.
pub const TREE_MOUNTINFO_FILE: &str = "tree";

/// The file in a container's `/run/lever` that holds the [`UserSettings`].
pub const USER_SETTINGS_FILE: &str = "user.json";
/// While this file is in a container's `/run/lever`, the agent's command waits for a terminal.
pub const ON_ATTACH_FILE: &str = "on-attach";
/// The files in an agent's home that hold its latest output, oldest first.
pub const OUTPUT_FILES: [&str; 2] = [".lever-output.old", ".lever-output"];
/// The longest that an agent's `setup` may run.
pub const SETUP_LIMIT: std::time::Duration = std::time::Duration::from_secs(3600);

/// The sender of messages from `lever msg send`. No agent can have this name, because agent names
/// cannot contain a colon.
pub const OPERATOR: &str = "user:operator";

/// `/run/lever/launch.json`: what a container's first process must do.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub version: u32,
    pub agent: String,
    /// The workers that this agent may start. Empty except for the manager.
    pub workers: Vec<String>,
    /// The agent's command. An empty list means Claude Code.
    pub command: Vec<String>,
    pub tools: Vec<String>,
    /// Whether model requests go through the broker.
    pub proxied: bool,
    pub mounts: Vec<Mount>,
    // These are left out when empty, so that they do not change the digest of an older container.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// A shell command that runs once in each new root filesystem.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub setup: Option<String>,
    /// The text of `~/.claude/CLAUDE.md`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instructions: Option<String>,
}

/// What an agent takes over from the user.
#[derive(Default, Serialize, Deserialize)]
pub struct UserSettings {
    /// The name and email address for commits.
    pub git_identity: Option<(String, String)>,
    pub time_zone: Option<String>,
}

impl Launch {
    pub const VERSION: u32 = 1;
}

/// A directory of the tree that is mounted in a container.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// The directory, relative to the tree. An empty string means the whole tree.
    pub dir: String,
    /// The mount point in the container.
    pub at: String,
    pub read_only: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Running,
    Suspended,
    Stopped,
    /// The agent's command exited with a code other than 0.
    Error,
}

crate::util::text::display_as_serialized!(Phase);

/// An order that changes a worker's phase.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum WorkerOrder {
    /// Starts the worker with a task. Without a task, the worker continues its last task.
    Start(Option<String>),
    Suspend,
    Resume,
    Stop,
}

/// The body of a worker order. Unknown fields are refused, so that a caller cannot think that a
/// path or an image in the request was used.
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
    /// Also list messages that were already read.
    #[serde(default)]
    pub all: bool,
    /// Another agent's mailbox, which only the manager may see.
    #[serde(default)]
    pub worker: String,
    /// Leave the messages unread. The caller marks them later with an [`AckRequest`].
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
    /// Wait for an unread message whose id is higher than this.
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
