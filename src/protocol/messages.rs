//! The JSON bodies of the broker's routes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// `bootstrap.json`: everything that an agent needs to enrol.
#[derive(Clone, Serialize, Deserialize)]
pub struct Bootstrap {
    pub ticket: String,
    /// The certificate of the instance's CA, as PEM.
    pub broker_ca: String,
    pub broker_url: String,
    pub agent_cn: String,
}

#[derive(Serialize, Deserialize)]
pub struct EnrolRequest {
    pub ticket: String,
    pub csr: String,
}

#[derive(Serialize, Deserialize)]
pub struct RenewRequest {
    pub csr: String,
}

#[derive(Serialize, Deserialize)]
pub struct CertReply {
    pub cert: String,
}

#[derive(Serialize, Deserialize)]
pub struct ProvisionRequest {
    pub worker: String,
}

#[derive(Serialize, Deserialize)]
pub struct TicketReply {
    pub ticket: String,
}

/// The body of `/request`. Unknown fields are refused, because ignoring a misspelt `constraints`
/// would mint a wider token.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MintRequest {
    pub tool: String,
    pub op: String,
    /// The agent that will hold the token. An empty string means the caller.
    #[serde(default)]
    pub bound_to: String,
    #[serde(default)]
    pub constraints: Option<BTreeMap<String, String>>,
    /// The token's lifetime. A value above `broker.grant_ttl` is reduced to that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct TokenReply {
    pub token: String,
}

#[derive(Serialize, Deserialize)]
pub struct ToolsReply {
    pub tools: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct AgentRequest {
    pub agent: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EpochReply {
    pub epoch: u64,
    pub version: String,
    pub config_hash: String,
}

/// The body of `/register`. Go clients send `null` for an empty list or map.
#[derive(Serialize, Deserialize)]
pub struct Registration {
    pub name: String,
    pub backend: String,
    pub operations: Option<Vec<RegisteredOperation>>,
    pub first_party: Option<bool>,
    pub allowed_values: Option<BTreeMap<String, Vec<String>>>,
}

#[derive(Serialize, Deserialize)]
pub struct RegisteredOperation {
    pub name: String,
    pub caveat_param: Option<BTreeMap<String, String>>,
}

#[derive(Serialize, Deserialize)]
pub struct RegisterReply {
    /// The Ed25519 key that verifies tokens, in hex.
    pub public_key: String,
    pub epoch: u64,
}
