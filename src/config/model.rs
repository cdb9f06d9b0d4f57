//! The types of a checked config, with every default filled in and every host path absolute.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{AgentName, Port, TreePath};
use crate::policy::Posture;
use crate::policy::names::{AllowEntry, DenyEntry, NamePattern};
use crate::protocol::control::Limits;

/// The `image` that means Lever's own agent image.
pub const READY_IMAGE: &str = "lever:ready";

/// A config whose text and host files have all been checked. Starting a jail, an agent or a tool
/// needs this type.
#[derive(Debug, Clone)]
pub struct Config(pub(super) UncheckedConfig);

impl Deref for Config {
    type Target = UncheckedConfig;

    fn deref(&self) -> &UncheckedConfig {
        &self.0
    }
}

/// A config whose text is valid, but whose files may be missing or unsafe. That is enough to
/// inspect, restrict or stop an instance.
#[derive(Debug, Clone)]
pub struct UncheckedConfig {
    /// The file that this was read from.
    pub path: PathBuf,
    /// The text of that file.
    pub text: String,
    /// The directory of the config file. It is never mounted in the guest.
    pub root: PathBuf,
    pub name: String,
    pub backend: BackendKind,
    pub tree: PathBuf,
    pub tree_mode: TreeMode,
    /// Patterns, as in `.gitignore`. Empty for a live tree.
    pub hide: Vec<String>,
    pub egress: Posture,
    /// Empty if the jail is open.
    pub allow_hosts: Vec<AllowEntry>,
    pub deny_hosts: Vec<DenyEntry>,
    pub resources: Resources,
    pub manager: Manager,
    pub workers: Vec<Worker>,
    pub broker: Broker,
    pub security: Security,
    /// Warnings and notes about the file's text, ready to print.
    pub remarks: Vec<String>,
}

impl UncheckedConfig {
    pub fn state_dir(&self) -> PathBuf {
        self.root.join(super::paths::STATE_DIR)
    }

    pub fn machine_name(&self) -> String {
        format!("lever-{}", self.name)
    }

    /// The tree, if agents can write to it.
    pub fn live_tree(&self) -> Option<&Path> {
        (self.tree_mode == TreeMode::Live).then_some(&self.tree)
    }

    /// The manager, and then the workers.
    pub fn agents(&self) -> impl Iterator<Item = &Agent> + Clone {
        let workers = self.workers.iter().map(|worker| &worker.agent);
        std::iter::once(&self.manager.agent).chain(workers)
    }

    pub fn uses_ready_image(&self) -> bool {
        self.agents().any(Agent::uses_ready_image)
    }

    pub fn denied_ranges(&self) -> Vec<IpNet> {
        let range = |entry: &DenyEntry| match entry {
            DenyEntry::Range(range) => Some(*range),
            DenyEntry::Names(_) => None,
        };
        self.deny_hosts.iter().filter_map(range).collect()
    }

    pub fn denied_names(&self) -> Vec<NamePattern> {
        let pattern = |entry: &DenyEntry| match entry {
            DenyEntry::Names(pattern) => Some(pattern.clone()),
            DenyEntry::Range(_) => None,
        };
        self.deny_hosts.iter().filter_map(pattern).collect()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum BackendKind {
    Qemu,
    Lima,
    Orbstack,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum TreeMode {
    /// The tree is mounted in the guest.
    Live,
    /// The guest has a private copy on its own disk, and nothing is mounted.
    Copy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Accel {
    Auto,
    Kvm,
    Tcg,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    pub cpus: u32,
    pub memory_mib: u64,
    pub disk_mib: u64,
    pub nested_virt: bool,
    pub accel: Accel,
}

impl Default for Resources {
    fn default() -> Self {
        Self {
            cpus: 2,
            memory_mib: 2048,
            disk_mib: 24 * 1024,
            nested_virt: false,
            accel: Accel::Auto,
        }
    }
}

#[derive(Debug, Clone)]
pub struct Manager {
    pub agent: Agent,
    pub prompt_file: Option<PathBuf>,
    pub credential_file: Option<PathBuf>,
    /// Sorted, without duplicates.
    pub allow_ports: Vec<Port>,
    pub read_only: Vec<TreePath>,
}

#[derive(Debug, Clone)]
pub struct Worker {
    pub agent: Agent,
    pub dir: TreePath,
}

/// What the manager and the workers have in common.
#[derive(Debug, Clone)]
pub struct Agent {
    /// The common name in the agent's certificate. The manager's is `broker.manager_identity`.
    pub name: AgentName,
    pub image: Option<String>,
    pub image_tar: Option<PathBuf>,
    pub command: Vec<String>,
    pub obtain: Vec<Grant>,
    pub delegate: Vec<Delegation>,
    pub settings: AgentSettings,
}

impl Agent {
    pub fn uses_ready_image(&self) -> bool {
        self.image.as_deref() == Some(READY_IMAGE) && self.image_tar.is_none()
    }
}

/// How an agent's container is set up.
#[derive(Debug, Clone)]
pub struct AgentSettings {
    pub env: BTreeMap<String, String>,
    pub setup: Option<String>,
    pub model: Option<String>,
    pub instructions_file: Option<PathBuf>,
    pub limits: Limits,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Grant {
    pub tool: String,
    pub op: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Delegation {
    pub tool: String,
    pub op: String,
    pub to: Vec<AgentName>,
}

#[derive(Debug, Clone)]
pub struct Broker {
    pub llm_auth: LlmAuth,
    pub api_key_file: Option<PathBuf>,
    /// An `http` or `https` URL with no trailing slash.
    pub llm_upstream: String,
    pub jail_port: Port,
    pub admin_port: Port,
    pub grant_ttl: Duration,
    pub ticket_ttl: Duration,
    pub worker_to_worker: bool,
    pub max_running_workers: Option<usize>,
    pub tools: Vec<Tool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum LlmAuth {
    ApiKey,
    Subscription,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Tool {
    pub name: String,
    /// The program and its arguments, run in the instance's directory. Empty for an external tool.
    pub command: Vec<String>,
    pub external: bool,
    pub gate: ToolGate,
    pub backend: ToolBackend,
    pub operations: Vec<Operation>,
    pub allowed_values: BTreeMap<String, Vec<String>>,
}

/// A tool's `gate` setting: one grant for each operation, or one grant for the whole tool.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ToolGate {
    Fine,
    Coarse,
}

/// Where a tool listens, over plain HTTP.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct ToolBackend {
    /// A host name or an IP address, without brackets.
    pub host: String,
    pub port: Port,
    /// Starts with `/`.
    pub path: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Operation {
    pub name: String,
    /// Maps a constraint's key to the name of the argument that it restricts.
    pub caveat_param: BTreeMap<String, String>,
    /// The keys that may be constrained, if the config lists them.
    pub params: Option<Vec<String>>,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Security {
    pub allowed_image_registries: Vec<String>,
    pub require_image_digest: bool,
}

crate::util::text::display_as_serialized!(BackendKind, Accel, LlmAuth, ToolGate, TreeMode);
