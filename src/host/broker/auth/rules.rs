//! One version of the config, as the broker uses it. A reload swaps it whole.

use anyhow::{Context, Result};
use serde_json::json;

use crate::config::{Agent, Config, LlmAuth, Operation, Tool, ToolBackend};
use crate::host::broker::proxy::llm::ModelApi;
use crate::host::broker::proxy::upstream::Upstream;
use crate::protocol::{LLM_OP, LLM_TOOL, Reason, Refusal, quoted};
use crate::util::files;

pub struct AccessRules {
    pub config: Config,
    pub hash: String,
    /// Present in api-key mode, if there is a key.
    pub model_api: Option<ModelApi>,
    /// In the order of the config's tools.
    backends: Vec<Upstream>,
}

/// Changes whenever something that the broker acts on does. It does not cover the API key's content.
pub fn config_hash(config: &Config) -> String {
    let broker = &config.broker;
    let agents: Vec<_> = agents(config)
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
    files::digest(covered.to_string().as_bytes())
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
        agents(&self.config)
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

    /// Whether `minter` may have a token made for `holder`. Obtaining and delegating never imply each other.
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

/// The name of the argument that a constraint's key stands for.
pub fn argument_for<'a>(operation: Option<&'a Operation>, key: &'a str) -> &'a str {
    operation
        .and_then(|operation| operation.caveat_param.get(key))
        .map_or(key, String::as_str)
}

/// `HOST:PORT`, with brackets round an IPv6 address.
pub fn address(backend: &ToolBackend) -> String {
    let ToolBackend { host, port, .. } = backend;
    if host.contains(':') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

pub fn agents(config: &Config) -> impl Iterator<Item = &Agent> {
    std::iter::once(&config.manager.agent).chain(config.workers.iter().map(|worker| &worker.agent))
}
