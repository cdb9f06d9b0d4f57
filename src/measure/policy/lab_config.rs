//! Derives the lab's config from the user's.
//!
//! Each key is copied by name, so no host path, command, image or address of the user's can get in.

use serde_json::{Map, Value, json};

use super::ports::LabPorts;
use crate::config::{Agent, Tool, ToolGate, UncheckedConfig};
use crate::measure::lab::Project;
use crate::measure::lab::recording_server::RecordingServer;
use crate::measure::probe::image;
use crate::protocol::{ANY_OP, LLM_OP, LLM_TOOL};
use crate::util::crypto;

/// What the lab has in place of the real instance's tools, model and ports.
pub struct StandIns {
    /// Plays every tool, each under the path from [`tool_path`].
    pub tool: RecordingServer,
    pub ports: LabPorts,
    /// The name and directory of a worker that only the lab has. It has a grant for every
    /// operation, so it provides the control for each refusal.
    pub control: String,
    model_url: String,
}

impl StandIns {
    pub fn new(tool: RecordingServer, project: &Project, ports: LabPorts) -> Self {
        Self {
            tool,
            ports,
            control: format!("control-{}", crypto::random_hex::<4>()),
            model_url: project.model_url(),
        }
    }
}

pub fn tool_path(tool: &str) -> String {
    format!("/tools/{tool}")
}

/// Returns the top-level keys that replace those of the usual lab.
pub fn derive(config: &UncheckedConfig, stand_ins: &StandIns) -> Map<String, Value> {
    let (manager, broker, ports) = (&config.manager, &config.broker, &stand_ins.ports);
    let worker = |agent: &Agent, dir| json!({"name": agent.name, "dir": dir, "obtain": agent.obtain, "delegate": agent.delegate});
    let workers = config.workers.iter();
    let mut workers = Vec::from_iter(workers.map(|found| worker(&found.agent, &found.dir)));
    workers.push(control_worker(config, &stand_ins.control));
    let tools = broker.tools.iter();
    let tools = Vec::from_iter(tools.map(|tool| stand_in(tool, stand_ins.tool.port)));
    // The lab connects to no name. It gets this list only because its config would be refused.
    let needs_model_hosts =
        !config.allow_hosts.is_empty() && broker.llm_auth == crate::config::LlmAuth::Subscription;
    let sections = [
        (
            "manager",
            json!({
                "image": image::NAME,
                "command": ["sleep", "86400"],
                "obtain": manager.agent.obtain,
                "delegate": manager.agent.delegate,
                "read_only": manager.read_only,
                "allow_ports": Vec::from_iter(ports.allowed.iter().map(|port| port.number)),
                "credential_file": manager.credential_file.as_ref().map(|_| "oauth.token"),
            }),
        ),
        ("workers", workers.into()),
        (
            "broker",
            json!({
                "manager_identity": manager.agent.name,
                "llm_auth": broker.llm_auth,
                "api_key_file": broker.api_key_file.as_ref().map(|_| "api.key"),
                "llm_upstream": stand_ins.model_url,
                "jail_port": ports.jail.number,
                "admin_port": ports.admin.number,
                "tools": tools,
            }),
        ),
        ("egress", json!(config.egress)),
        (
            "allow_hosts",
            json!(Vec::from_iter(needs_model_hosts.then_some("claude"))),
        ),
    ];
    Map::from_iter(sections.map(|(key, value)| (key.to_owned(), value)))
}

/// Every tool becomes an external tool, so the broker has no command to run.
fn stand_in(tool: &Tool, port: u16) -> Value {
    json!({
        "name": tool.name,
        "external": true,
        "backend": format!("127.0.0.1:{port}{}", tool_path(&tool.name)),
        "gate": tool.gate,
        "operations": tool.operations,
        "allowed_values": tool.allowed_values,
    })
}

/// A worker that may obtain everything, and delegate it to the manager.
fn control_worker(config: &UncheckedConfig, name: &str) -> Value {
    let mut pairs = Vec::new();
    for tool in &config.broker.tools {
        let declared = tool.operations.iter().map(|op| op.name.as_str());
        let whole = (tool.gate == ToolGate::Coarse).then_some(ANY_OP);
        pairs.extend(declared.chain(whole).map(|op| (tool.name.as_str(), op)));
    }
    if config.broker.llm_auth == crate::config::LlmAuth::ApiKey {
        pairs.push((LLM_TOOL, LLM_OP));
    }
    let to = [&config.manager.agent.name];
    let obtain = pairs
        .iter()
        .map(|(tool, op)| json!({"tool": tool, "op": op}));
    let delegate = pairs
        .iter()
        .map(|(tool, op)| json!({"tool": tool, "op": op, "to": to}));
    json!({"name": name, "dir": name, "obtain": Vec::from_iter(obtain), "delegate": Vec::from_iter(delegate)})
}
