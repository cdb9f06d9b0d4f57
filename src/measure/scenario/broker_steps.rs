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
    #[serde(rename = "as")]
    pub caller: Name,
    /// A method and a path, such as `GET /tools`.
    pub route: String,
    /// The name of a saved token, which replaces `$TOKEN` in the headers and the body.
    pub token: Option<Name>,
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    /// `$CSR` is replaced by a new certificate signing request, as a JSON string.
    #[serde(default)]
    pub body: String,
    #[serde(default)]
    pub expect: Answer,
    /// Text that the reply must contain. An allowed request needs it.
    pub contains: Option<String>,
    pub twin: Option<Name>,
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
}
