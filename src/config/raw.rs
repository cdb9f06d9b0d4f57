//! `lever.yaml` as it is written. The comments here become the JSON Schema's descriptions.
//!
//! Scalars stay text, so that one bad value does not hide the other faults of a file.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::names::{NAME_PATTERN, TOOL_PATTERN};

/// One Lever instance: a jail, its agents and its broker.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "lever.yaml")]
pub struct Instance {
    /// The instance's name. Its machine is lever-NAME.
    #[schemars(required, pattern(NAME_PATTERN))]
    pub name: Option<String>,
    /// What makes the VM.
    #[schemars(required, extend("enum" = ["qemu", "lima", "orbstack"]))]
    pub backend: Option<String>,
    /// The one subdirectory that is mounted in the jail, at /lever.
    #[schemars(required)]
    pub tree: Option<String>,
    /// Whether the jail reaches the public internet. It never reaches the LAN.
    // Not an `Option`: a blank must not pass for `open`.
    #[serde(default = "open")]
    #[schemars(extend("enum" = ["open", "closed"]))]
    pub egress: String,
    /// The VM's processors.
    #[schemars(with = "Option<u32>", range(min = 1, max = 256), extend("default" = 2))]
    pub cpus: Option<String>,
    /// The VM's memory.
    #[schemars(extend("default" = "2GiB"))]
    pub memory: Option<String>,
    /// The size that the VM's disk may grow to.
    #[schemars(extend("default" = "24GiB"))]
    pub disk: Option<String>,
    /// Gives the manager /dev/kvm. Only on an x86_64 Linux host.
    #[serde(default)]
    pub nested_virt: bool,
    /// Hardware virtualization (kvm) or emulation (tcg).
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
    // Every config of the Go Lever has this key. It is accepted, and the schema does not offer it.
    #[schemars(skip)]
    pub scion: Option<serde::de::IgnoredAny>,
}

/// The agent that sees the whole tree and directs the workers.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Manager {
    /// Its container image. Needed only to start agents.
    pub image: Option<String>,
    /// An archive that holds the image, outside the tree.
    pub image_tar: Option<String>,
    /// The program and arguments to run in the container.
    #[serde(default)]
    pub command: Vec<String>,
    /// A file outside the tree that holds its first task.
    pub prompt_file: Option<String>,
    /// With llm_auth: subscription, the private file whose token the agents get.
    pub credential_file: Option<String>,
    /// Ports on the host's loopback that the jail may reach.
    #[serde(default)]
    #[schemars(with = "Vec<std::num::NonZeroU16>")]
    pub allow_ports: Vec<String>,
    /// Directories of the tree that the manager cannot change.
    #[serde(default)]
    pub read_only: Vec<String>,
    /// The same for every agent, so better set as broker.llm_auth.
    #[schemars(extend("enum" = ["api-key", "subscription"]))]
    pub llm_auth: Option<String>,
    /// The capabilities that it may mint for itself.
    #[serde(default)]
    pub obtain: Vec<Grant>,
    /// The capabilities that it may mint for other agents.
    #[serde(default)]
    pub delegate: Vec<Delegation>,
}

/// An agent that sees one directory of the tree.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Worker {
    /// Its identity at the broker.
    #[schemars(required, pattern(NAME_PATTERN))]
    pub name: Option<String>,
    /// Its directory, relative to the tree.
    #[schemars(required)]
    pub dir: Option<String>,
    /// Its container image, if not the manager's.
    pub image: Option<String>,
    /// An archive that holds its own image, outside the tree.
    pub image_tar: Option<String>,
    /// The program and arguments to run in the container.
    #[serde(default)]
    pub command: Vec<String>,
    /// The same for every agent, so better set as broker.llm_auth.
    #[schemars(extend("enum" = ["api-key", "subscription"]))]
    pub llm_auth: Option<String>,
    /// The capabilities that it may mint for itself.
    #[serde(default)]
    pub obtain: Vec<Grant>,
    /// The capabilities that it may mint for other agents.
    #[serde(default)]
    pub delegate: Vec<Delegation>,
}

/// One operation of one tool. A coarse tool's only operation is "*".
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub tool: String,
    pub op: String,
}

/// One operation of one tool, and the agents that may be given it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Delegation {
    pub tool: String,
    pub op: String,
    pub to: Vec<String>,
}

/// The host process that holds the model's key and gates the tools.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Broker {
    /// With api-key the key stays on the host. With subscription the agents hold a token.
    #[schemars(extend("enum" = ["api-key", "subscription"], "default" = "api-key"))]
    pub llm_auth: Option<String>,
    /// A private file outside the tree that holds the model's key.
    pub api_key_file: Option<String>,
    /// Where model requests go.
    #[schemars(extend("default" = super::broker::DEFAULT_UPSTREAM))]
    pub llm_upstream: Option<String>,
    /// The loopback port that agents call.
    #[schemars(with = "Option<std::num::NonZeroU16>", extend("default" = 8443))]
    pub jail_port: Option<String>,
    /// The loopback port that host processes call.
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
    /// Its name in grants and in the broker's URLs.
    #[schemars(required, pattern(TOOL_PATTERN))]
    pub name: Option<String>,
    /// The program and arguments that the broker runs, in the instance's directory.
    #[serde(default)]
    pub command: Vec<String>,
    /// Whether you run the server yourself.
    #[serde(default)]
    pub external: bool,
    /// A grant for each operation (fine), or one for the whole of an external tool (coarse).
    #[schemars(extend("enum" = ["fine", "coarse"], "default" = "fine"))]
    pub gate: Option<String>,
    /// Where it listens: ADDRESS:PORT, and for an external tool an optional /PATH.
    #[schemars(required)]
    pub backend: Option<String>,
    /// Lets an external tool be on another machine.
    #[serde(default)]
    pub allow_non_loopback: bool,
    /// The MCP tools that may be called.
    #[serde(default)]
    pub operations: Vec<Operation>,
    /// For a constraint's key, the only values that it may take.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, Vec<serde_json::Value>>")]
    pub allowed_values: BTreeMap<String, Vec<String>>,
}

/// One MCP tool of a server.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Operation {
    pub name: String,
    /// From a constraint's key to the name of the argument that it pins.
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
