//! Who can do what, as `lever acceptance --policy` observed it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Who can do what under one config, as observed in a lab.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Access {
    /// The path of the config.
    pub config: String,
    /// The manager, and then the workers.
    pub agents: Vec<AgentAccess>,
    /// The host's ports that a container reached, such as `allowed-5432`. Null if not measured.
    pub host_ports: Option<Vec<String>>,
    /// What the lab replaced, sampled or left out.
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AgentAccess {
    pub name: String,
    /// Each token that the agent could mint, or that the config says it can.
    pub grants: Vec<ObservedGrant>,
    /// How many other tokens the agent was refused. Null if its grants were not measured.
    pub refused: Option<u64>,
    /// The agent may get a worker's ticket, and so has every worker's grants too. The lab's workers
    /// are enrolled with such tickets.
    pub can_act_as_workers: bool,
    /// What the agent could see of the tree. Null if not measured.
    pub files: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ObservedGrant {
    pub tool: String,
    pub op: String,
    /// The agent that the token is for: the minter itself, or the agent that it delegates to.
    pub holder: String,
    pub state: GrantState,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum GrantState {
    /// The broker gave a token for which the config has no grant.
    NotInConfig,
    /// The config has the grant, but the token was refused or its call did not arrive.
    Broken,
    /// The config has the grant, and a call with the token arrived.
    Works,
}

impl Access {
    pub fn new(config: String) -> Self {
        Self {
            config,
            ..Self::default()
        }
    }

    /// The agent's row, which is added if it is missing.
    pub fn agent(&mut self, name: &str) -> &mut AgentAccess {
        let known = self.agents.iter().position(|agent| agent.name == name);
        let index = known.unwrap_or_else(|| {
            self.agents.push(AgentAccess {
                name: name.to_owned(),
                ..AgentAccess::default()
            });
            self.agents.len() - 1
        });
        &mut self.agents[index]
    }

    /// Gives each of these agents a row whose grants are not measured yet.
    pub fn reset_grants(&mut self, agents: &[String]) {
        for name in agents {
            let row = self.agent(name);
            (row.grants, row.refused) = (Vec::new(), None);
        }
    }
}
