//! The options of the verbs that use the broker.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Name;
use crate::protocol::Reason;

/// What the broker should do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    #[default]
    Allowed,
    /// The broker refuses with this reason code, and passes nothing to the tool or the model API.
    Refused(Reason),
    /// The broker passes the request to the model API, and then answers `upstream-unavailable` in
    /// place of the reply that it got.
    Failed(Reason),
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Mint {
    /// The caller: `manager`, `worker`, `sibling`, `nobody` (no certificate) or `stranger` (a
    /// certificate from another CA).
    #[serde(rename = "as")]
    pub caller: Name,
    pub tool: String,
    pub op: String,
    /// The token's holder. By default, the caller.
    #[serde(rename = "for")]
    pub holder: Option<Name>,
    #[serde(default)]
    pub constraints: BTreeMap<String, String>,
    pub ttl_seconds: Option<u64>,
    /// The token must expire within this many seconds.
    pub expires_within: Option<u32>,
    /// What the broker must write to its audit log. `$TOKEN` is the new token.
    pub audit: Option<Recorded>,
    pub save: Option<Name>,
    #[serde(default)]
    pub expect: Answer,
    /// For a refusal, the name of a step of the same verb that the broker must allow.
    pub twin: Option<Name>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Call {
    #[serde(rename = "as")]
    pub caller: Name,
    pub token: Option<Name>,
    pub tool: String,
    pub op: String,
    #[serde(default)]
    pub args: Map<String, Value>,
    #[serde(default)]
    pub expect: Answer,
    /// The JSON that the tool must return. An allowed call needs it.
    pub returns: Option<Value>,
    pub twin: Option<Name>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Request {
    /// On the admin port, the caller is `operator` (the admin token), `nobody` (no token) or
    /// `stranger` (another instance's token).
    #[serde(rename = "as")]
    pub caller: Name,
    #[serde(default)]
    pub port: BrokerPort,
    /// A method and a path, such as `GET /tools`.
    pub route: String,
    /// The name of a saved token, which replaces `$TOKEN` in the headers and the body. On the admin
    /// port, `nobody` sends it in place of the admin token.
    pub token: Option<Name>,
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    /// `$CSR` is replaced by a new certificate signing request, as a JSON string, and `$TOOL_PORT`
    /// by the port of the tool `db`.
    #[serde(default)]
    pub body: String,
    /// The name in `$CSR`. By default, the caller's.
    pub csr_name: Option<Name>,
    /// `$PADDING` is replaced by this many spaces.
    #[serde(default)]
    pub padding: u16,
    #[serde(default)]
    pub expect: Answer,
    /// Text that the reply must contain.
    pub contains: Option<String>,
    /// Texts that the reply must not contain, in any letter case. This needs `contains`.
    #[serde(default)]
    pub lacks: Vec<String>,
    /// The reply must hold a certificate with this name.
    pub certifies: Option<Name>,
    /// What the external tool or the model API must receive: the path, the headers and the body.
    pub upstream: Option<Recorded>,
    /// What the broker must write to its audit log.
    pub audit: Option<Recorded>,
    pub twin: Option<Name>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum BrokerPort {
    /// The request goes from a container in the guest, over mTLS.
    #[default]
    Jail,
    /// The request goes from the host.
    Admin,
}

/// What must be recorded while a step runs. `$TOKEN` is replaced by the step's token, `$TOKEN_ID`
/// by that token's id, and `$API_KEY` by the fake API key.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Recorded {
    /// One record must contain all of these texts. This is the control for `lacks`.
    pub has: Vec<String>,
    /// No record may contain any of these texts, in any letter case.
    #[serde(default)]
    pub lacks: Vec<String>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Ticket {
    #[serde(rename = "for")]
    pub worker: Name,
    pub save: Name,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Enrol {
    /// The name in the certificate request.
    #[serde(rename = "as")]
    pub applicant: Name,
    pub ticket: Name,
    #[serde(default)]
    pub expect: Answer,
    pub twin: Option<Name>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Alter {
    pub token: Name,
    /// New values. `null` removes a claim.
    pub claims: Map<String, Value>,
    pub save: Name,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum BrokerAction {
    Revoke(Name),
    BumpEpoch,
    /// Kills the broker, and starts it again.
    Restart,
    /// Changes the config, and does what `lever reload` does.
    Reload(Reload),
}

/// Changes to the lab's config. They last until the next `apply` step, or the end of the scenario.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Reload {
    /// The agents that lose their `obtain` and `delegate` grants.
    #[serde(default)]
    pub withdraw: Vec<Name>,
    /// How long a new ticket lasts.
    pub ticket_seconds: Option<u32>,
    /// Whether workers may message each other.
    pub worker_to_worker: Option<bool>,
}
