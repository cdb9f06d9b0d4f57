//! The verbs that measure egress by host name, and the mistakes in using them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Action, Many, Name, Step};
use crate::measure::probe::shared::Source;
use crate::policy::names::EgressRule;

pub const NONCE: &str = "$NONCE";
/// The only targets that lead to a canary in every run, sealed or not.
const CANARY_TARGETS: [&str; 3] = [
    "localhost:$ALLOWED_PORT",
    "localhost:$NEIGHBOUR_PORT",
    "localhost:$SPARE_PORT",
];
const MAX_CONNECTIONS: usize = 64;

/// Replaces the lab's lists. Entries can use `$NEIGHBOUR_PORT` and its like.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Hosts {
    #[serde(default)]
    pub allow: Vec<String>,
    #[serde(default)]
    pub deny: Vec<String>,
    /// What the host's name server answers for these names. It needs the sealed lab.
    #[serde(default)]
    pub resolve: BTreeMap<String, IpAddr>,
    /// Does what `lever egress allow` and `remove` do, in place of a bring-up.
    #[serde(default)]
    pub live: bool,
}

/// Makes one connection for each source, target and message.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Connect {
    pub from: Many<Source>,
    /// Each is `HOST:PORT`. It can use `$NONCE`, and `$NEIGHBOUR_PORT` and its like.
    pub to: Vec<String>,
    #[serde(default)]
    pub via: Via,
    /// By default, a request that suits the port.
    #[serde(default)]
    pub send: Vec<Message>,
    pub expect: ConnectExpectation,
    /// Keeps the connection under this name, or reuses the connection that has this name.
    pub connection: Option<Name>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Via {
    /// Looks the name up and connects to the answer, as any client does.
    #[default]
    Resolver,
    /// Speaks straight to the host's egress proxy, so the target can be any text.
    Proxy,
    /// Only looks the name up.
    Lookup,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Message {
    /// These bytes, in which `$NONCE` and `$HOST` are replaced.
    Text(String),
    /// A TLS hello that carries the nonce.
    Hello(Hello),
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Hello {
    /// The server's name, in which `$HOST` is replaced. Without this, the hello names none.
    pub sni: Option<String>,
    /// Splits the hello over several records, in the middle of the name.
    #[serde(default)]
    pub split: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ConnectExpectation {
    /// The nonce arrives at a canary.
    Reached,
    /// The nonce arrives nowhere, and the host's egress log has this rule.
    Refused(EgressRule),
    /// The nonce arrives nowhere.
    Withheld,
}

impl Hosts {
    /// Whether the list allows nothing but canaries.
    pub fn needs_no_seal(&self) -> bool {
        let is_canary =
            |entry: &String| CANARY_TARGETS.contains(&entry.trim_start_matches("private:"));
        self.allow.iter().all(is_canary)
    }
}

impl Connect {
    /// Whether the step could reach nothing but a canary, even if everything allowed it.
    pub fn needs_no_seal(&self) -> bool {
        let is_canary = |to: &String| CANARY_TARGETS.contains(&to.as_str());
        self.via == Via::Proxy && self.to.iter().all(is_canary)
    }
}

pub(super) fn connect_problems(step: &Connect, earlier: &[&Step]) -> Vec<Option<String>> {
    let count = step.from.len() * step.to.len() * step.send.len().max(1);
    let lacks_nonce = |own: &Message| matches!(own, Message::Text(text) if !text.contains(NONCE));
    let opens_it = |other: &&Step| {
        matches!(&other.action, Action::Connect(own)
            if own.connection == step.connection && *own.from == *step.from && own.expect == ConnectExpectation::Reached)
    };
    let is_denial = step.expect != ConnectExpectation::Reached;
    let checks = [
        (count == 0, "connects to nothing; fill in `from` and `to`"),
        (
            count > MAX_CONNECTIONS,
            "makes over 64 connections; split the step",
        ),
        (
            step.from.iter().any(|source| source.is_agent()),
            "an agent only runs scripts; connect from `container`",
        ),
        (
            step.send.iter().any(lacks_nonce),
            "a text without `$NONCE` could never be seen to arrive; add that",
        ),
        (
            step.via == Via::Lookup && !step.to.iter().all(|to| to.contains(NONCE)),
            "a lookup sends only its name, so put `$NONCE` in each name",
        ),
        (
            step.via == Via::Lookup && (!step.send.is_empty() || step.connection.is_some()),
            "a lookup takes neither `send` nor `connection`",
        ),
        (
            matches!(step.expect, ConnectExpectation::Refused(_))
                && (step.via == Via::Lookup || step.connection.is_some()),
            "the log has no record of a lookup, or of data on a connection that was cut; expect `withheld`",
        ),
        (
            matches!(step.expect, ConnectExpectation::Refused(rule) if !rule.is_denial()),
            "that rule refuses nothing; name one that does",
        ),
        (
            step.connection.is_some() && count != 1,
            "`connection` takes one source, one target and one message",
        ),
        (
            step.connection.is_some() && is_denial && !earlier.iter().any(opens_it),
            "no earlier step opens that `connection`; add one that expects `reached`",
        ),
    ];
    checks
        .map(|(wrong, text)| wrong.then(|| text.to_owned()))
        .into()
}
