//! The keys of `lever.yaml` before they are checked. The doc comments here become the descriptions
//! in the JSON Schema.
//!
//! Most scalars are read as strings, so that one bad value does not hide the file's other problems.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::names::{NAME_PATTERN, TOOL_PATTERN};

/// One Lever instance: a jail, its agents and its broker.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "lever.yaml")]
pub struct Instance {
    /// The instance's name. The VM is named lever-NAME.
    #[schemars(required, pattern(NAME_PATTERN))]
    pub name: Option<String>,
    /// The backend that runs the VM.
    #[schemars(required, extend("enum" = ["qemu", "lima", "orbstack"]))]
    pub backend: Option<String>,
    /// The only directory that the jail gets, at /lever. Relative to this file.
    #[schemars(required)]
    pub tree: Option<String>,
    /// With live the tree is mounted. With copy the jail gets a private copy of a git repository.
    // Not an `Option`, because a blank value must be an error and not default to `live`.
    #[serde(default = "live")]
    #[schemars(extend("enum" = ["live", "copy"]))]
    pub tree_mode: String,
    /// Files that stay out of the copy, written as in .gitignore. By default, .env* and common key
    /// and credentials files. The entry `defaults` stands for those.
    pub hide: Option<Vec<String>>,
    /// Whether the jail can reach the public internet. It cannot reach the LAN in either posture.
    // Not an `Option`, because a blank `egress:` must be an error and not default to `open`.
    #[serde(default = "open")]
    #[schemars(extend("enum" = ["open", "closed"]))]
    pub egress: String,
    /// What a closed jail may reach: presets, names, *.names and addresses, each with an optional
    /// :PORT. The prefix private: allows a host on your own network.
    #[serde(default)]
    pub allow_hosts: Vec<String>,
    /// Names, *.names and CIDR ranges that the jail may not reach. This wins over allow_hosts.
    #[serde(default)]
    pub deny_hosts: Vec<String>,
    /// The number of CPUs in the VM.
    #[schemars(with = "Option<u32>", range(min = 1, max = 256), extend("default" = 2))]
    pub cpus: Option<String>,
    /// The VM's memory.
    #[schemars(extend("default" = "2GiB"))]
    pub memory: Option<String>,
    /// The maximum size of the VM's disk.
    #[schemars(extend("default" = "24GiB"))]
    pub disk: Option<String>,
    /// Gives the manager access to /dev/kvm. Needs an x86_64 Linux host.
    #[serde(default)]
    pub nested_virt: bool,
    /// The accelerator: hardware virtualization (auto, kvm) or emulation (tcg).
    #[schemars(extend("enum" = ["auto", "kvm", "tcg"], "default" = "auto"))]
    pub accel: Option<String>,
    #[serde(default)]
    pub manager: Manager,
    /// The agents that the manager may start.
    #[serde(default)]
    pub workers: Vec<Worker>,
    #[serde(default)]
    pub broker: Broker,
    #[serde(default)]
    pub security: Security,
    // Every Go Lever config has this key, so it is accepted and ignored. The schema leaves it out.
    #[schemars(skip)]
    pub scion: Option<serde::de::IgnoredAny>,
}

/// The agent that sees the whole tree and directs the workers.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Manager {
    /// The manager's container image, or lever:ready for Lever's own. Needed only to start agents.
    pub image: Option<String>,
    /// An archive that holds the image, outside the tree.
    pub image_tar: Option<String>,
    /// The program and arguments to run in the container.
    #[serde(default)]
    pub command: Vec<String>,
    /// Variables for the agent's commands. The agent can read them, so put no secret here.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, serde_json::Value>")]
    pub env: BTreeMap<String, String>,
    /// A shell command that runs once in a new container, before the agent starts.
    pub setup: Option<String>,
    /// A model's id or alias.
    pub model: Option<String>,
    /// A file outside the tree that becomes the agent's ~/.claude/CLAUDE.md.
    pub instructions_file: Option<String>,
    #[serde(default)]
    pub resources: Limits,
    /// A file outside the tree that holds the manager's first task.
    pub prompt_file: Option<String>,
    /// A private file with the token that agents get when llm_auth is subscription.
    pub credential_file: Option<String>,
    /// Ports on the host's loopback that the jail may reach.
    #[serde(default)]
    #[schemars(with = "Vec<std::num::NonZeroU16>")]
    pub allow_ports: Vec<String>,
    /// Directories of the tree that the manager cannot change.
    #[serde(default)]
    pub read_only: Vec<String>,
    /// Must be the same for all agents, so prefer broker.llm_auth.
    #[schemars(extend("enum" = ["api-key", "subscription"]))]
    pub llm_auth: Option<String>,
    /// The operations for which the manager may mint tokens for itself.
    #[serde(default)]
    pub obtain: Vec<Grant>,
    /// The operations for which the manager may mint tokens for other agents.
    #[serde(default)]
    pub delegate: Vec<Delegation>,
}

/// An agent that sees one directory of the tree.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Worker {
    /// The worker's name, which is also its identity at the broker.
    #[schemars(required, pattern(NAME_PATTERN))]
    pub name: Option<String>,
    /// The worker's directory, relative to the tree.
    #[schemars(required)]
    pub dir: Option<String>,
    /// The worker's container image. Defaults to the manager's.
    pub image: Option<String>,
    /// An archive that holds the worker's image, outside the tree.
    pub image_tar: Option<String>,
    /// The program and arguments to run in the container.
    #[serde(default)]
    pub command: Vec<String>,
    /// Variables for the agent's commands. The agent can read them, so put no secret here.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, serde_json::Value>")]
    pub env: BTreeMap<String, String>,
    /// A shell command that runs once in a new container, before the agent starts.
    pub setup: Option<String>,
    /// A model's id or alias. Defaults to the manager's.
    pub model: Option<String>,
    /// A file outside the tree that becomes the agent's ~/.claude/CLAUDE.md.
    pub instructions_file: Option<String>,
    #[serde(default)]
    pub resources: Limits,
    /// Must be the same for all agents, so prefer broker.llm_auth.
    #[schemars(extend("enum" = ["api-key", "subscription"]))]
    pub llm_auth: Option<String>,
    /// The operations for which the worker may mint tokens for itself.
    #[serde(default)]
    pub obtain: Vec<Grant>,
    /// The operations for which the worker may mint tokens for other agents.
    #[serde(default)]
    pub delegate: Vec<Delegation>,
}

/// The limits of an agent's container. Neither may be above the VM's.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    /// At least 512MiB.
    pub memory: Option<String>,
    /// A number of CPUs, such as 1.5 or 500m.
    #[schemars(extend("type" = ["string", "number", "null"]))]
    pub cpu: Option<String>,
}

/// One operation of one tool. A coarse tool's only operation is "*".
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub tool: String,
    pub op: String,
}

/// One operation of one tool, and the agents that may receive a token for it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Delegation {
    pub tool: String,
    pub op: String,
    pub to: Vec<String>,
}

/// The host process that holds the model API key and controls access to the tools.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Broker {
    /// With api-key the key stays on the host. With subscription the agents hold a token.
    #[schemars(extend("enum" = ["api-key", "subscription"], "default" = "api-key"))]
    pub llm_auth: Option<String>,
    /// A private file outside the tree that holds the model API key.
    pub api_key_file: Option<String>,
    /// The base URL of the model API.
    #[schemars(extend("default" = super::broker::DEFAULT_UPSTREAM))]
    pub llm_upstream: Option<String>,
    /// The loopback port on which the broker serves agents.
    #[schemars(with = "Option<std::num::NonZeroU16>", extend("default" = 8443))]
    pub jail_port: Option<String>,
    /// The loopback port on which the broker serves the operator and first-party tools.
    #[schemars(with = "Option<std::num::NonZeroU16>", extend("default" = 8444))]
    pub admin_port: Option<String>,
    /// How long a capability token lasts.
    #[schemars(extend("default" = "24h"))]
    pub grant_ttl: Option<String>,
    /// How long an enrolment ticket lasts.
    #[schemars(extend("default" = "10m"))]
    pub ticket_ttl: Option<String>,
    /// The manager's identity at the broker.
    #[schemars(pattern(NAME_PATTERN), extend("default" = "manager"))]
    pub manager_identity: Option<String>,
    /// How many workers may run at once. 0 is no limit.
    #[schemars(with = "Option<u32>", range(max = 1000))]
    pub max_running_workers: Option<String>,
    #[serde(default)]
    pub messaging: Messaging,
    /// The MCP servers that agents reach through the broker.
    #[serde(default)]
    pub tools: Vec<Tool>,
}

/// Who may send messages to whom.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Messaging {
    /// Whether a worker may send to another worker.
    pub worker_to_worker: bool,
}

impl Default for Messaging {
    fn default() -> Self {
        Self {
            worker_to_worker: true,
        }
    }
}

/// An MCP server on the host.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tool {
    /// The tool's name in grants and in the broker's URLs.
    #[schemars(required, pattern(TOOL_PATTERN))]
    pub name: Option<String>,
    /// The program and arguments that the broker runs, in the instance's directory.
    #[serde(default)]
    pub command: Vec<String>,
    /// Whether you run the server yourself. If false, the broker runs `command`.
    #[serde(default)]
    pub external: bool,
    /// fine needs a grant for each operation. coarse has one grant for a whole external tool.
    #[schemars(extend("enum" = ["fine", "coarse"], "default" = "fine"))]
    pub gate: Option<String>,
    /// Where the tool listens: ADDRESS:PORT. An external tool may add a /PATH.
    #[schemars(required)]
    pub backend: Option<String>,
    /// Lets an external tool be on another machine.
    #[serde(default)]
    pub allow_non_loopback: bool,
    /// The MCP tools that may be called.
    #[serde(default)]
    pub operations: Vec<Operation>,
    /// Maps a constraint's key to the only values that it may have.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, Vec<serde_json::Value>>")]
    pub allowed_values: BTreeMap<String, Vec<String>>,
}

/// One MCP tool of a server.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Operation {
    pub name: String,
    /// Maps a constraint's key to the name of the argument that it restricts.
    #[serde(default)]
    pub caveat_param: BTreeMap<String, String>,
    /// The keys that may be constrained.
    pub params: Option<Vec<String>>,
}

/// Which images agents may run.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Security {
    /// Registries or namespaces that every image must come from. Empty allows any.
    #[serde(default)]
    pub allowed_image_registries: Vec<String>,
    /// Whether every image must be pinned by @sha256:DIGEST.
    #[serde(default)]
    pub require_image_digest: bool,
}

fn open() -> String {
    "open".to_owned()
}

fn live() -> String {
    "live".to_owned()
}
