//! The agents, grants and upstreams of one version of the config.

use anyhow::{Context, Result};
use serde_json::json;

use crate::config::{Agent, Config, LlmAuth, Operation, Tool, ToolBackend, UncheckedConfig};
use crate::host::broker::proxy::llm::ModelApi;
use crate::host::broker::proxy::upstream::Upstream;
use crate::protocol::{LLM_OP, LLM_TOOL, Reason, Refusal, quoted};
use crate::util::crypto;

/// What the broker checks requests against. A reload replaces the whole value.
pub struct AccessRules {
    pub config: Config,
    pub hash: String,
    /// Present if `llm_auth` is `api-key` and a key file is configured.
    pub model_api: Option<ModelApi>,
    /// One upstream for each tool, in the order of the config's tools.
    backends: Vec<Upstream>,
}

/// A hash of the settings that the broker acts on. The hash covers the path of the API key's file,
/// but not the key.
pub fn config_hash(config: &UncheckedConfig) -> String {
    let broker = &config.broker;
    let agents: Vec<_> = config
        .agents()
        .map(|agent| json!([agent.name, agent.obtain, agent.delegate]))
        .collect();
    let key_file = broker
        .api_key_file
        .as_ref()
        .map(|path| path.to_string_lossy());
    let covered = json!({
        "name": config.name,
        "agents": agents,
        "tools": broker.tools,
        "llm": [broker.llm_auth, key_file, broker.llm_upstream],
        "ports": [broker.jail_port, broker.admin_port],
        "ttls": [broker.grant_ttl, broker.ticket_ttl],
        "worker_to_worker": broker.worker_to_worker,
    });
    crypto::digest(covered.to_string().as_bytes())
}

impl AccessRules {
    pub fn new(config: Config) -> Result<Self> {
        let key_file = config
            .broker
            .api_key_file
            .as_deref()
            .filter(|_| config.broker.llm_auth == LlmAuth::ApiKey);
        let model_api = key_file
            .map(|key_file| ModelApi::new(key_file, &config.broker))
            .transpose()?;
        let backends = config.broker.tools.iter().map(|tool| {
            Upstream::for_tool(&tool.backend)
                .with_context(|| format!("the tool {} has a bad backend", tool.name))
        });
        Ok(Self {
            hash: config_hash(&config),
            model_api,
            backends: backends.collect::<Result<_>>()?,
            config,
        })
    }

    pub fn agents(&self) -> impl Iterator<Item = &Agent> {
        self.config.agents()
    }

    pub fn agent(&self, name: &str) -> Result<&Agent, Refusal> {
        let found = self.agents().find(|agent| agent.name == name);
        found.ok_or_else(|| {
            Reason::UnknownAgent.because(format!("lever.yaml declares no agent {}", quoted(name)))
        })
    }

    pub fn worker(&self, name: &str) -> Result<&Agent, Refusal> {
        let found = self
            .config
            .workers
            .iter()
            .map(|worker| &worker.agent)
            .find(|agent| agent.name == name);
        found.ok_or_else(|| {
            Reason::UnknownAgent.because(format!("lever.yaml declares no worker {}", quoted(name)))
        })
    }

    pub fn tool(&self, name: &str) -> Result<(&Tool, &Upstream), Refusal> {
        let found = self
            .config
            .broker
            .tools
            .iter()
            .zip(&self.backends)
            .find(|(tool, _)| tool.name == name);
        found.ok_or_else(|| {
            Reason::UnknownTool.because(format!(
                "there is no tool {}; GET /tools lists them",
                quoted(name)
            ))
        })
    }

    pub fn model_api(&self) -> Result<&ModelApi, Refusal> {
        self.model_api.as_ref().ok_or_else(|| {
            Reason::LlmDisabled.because(match self.config.broker.llm_auth {
                LlmAuth::Subscription => {
                    "llm_auth is subscription, so the broker has no API key; use your own"
                }
                LlmAuth::ApiKey => {
                    "the broker has no API key; the operator must set broker.api_key_file"
                }
            })
        })
    }

    /// Whether `minter` may mint a token for `holder`. An `obtain` grant never allows delegating,
    /// and a `delegate` grant never allows obtaining.
    pub fn grants(&self, minter: &Agent, holder: &str, tool: &str, op: &str) -> bool {
        if minter.name == holder {
            (self.model_api.is_some() && (tool, op) == (LLM_TOOL, LLM_OP))
                || minter
                    .obtain
                    .iter()
                    .any(|grant| grant.tool == tool && grant.op == op)
        } else {
            let mut grants = minter
                .delegate
                .iter()
                .filter(|grant| grant.tool == tool && grant.op == op);
            grants.any(|grant| grant.to.iter().any(|to| to == holder))
        }
    }
}

/// Returns the argument name that a constraint's key maps to through `caveat_param`, or the key
/// itself.
pub fn argument_for<'a>(operation: Option<&'a Operation>, key: &'a str) -> &'a str {
    operation
        .and_then(|operation| operation.caveat_param.get(key))
        .map_or(key, String::as_str)
}

/// Formats a backend as `HOST:PORT`, with brackets around an IPv6 address.
pub fn address(backend: &ToolBackend) -> String {
    let ToolBackend { host, port, .. } = backend;
    if host.contains(':') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}
