//! The guarantees that Lever measures, and the attackers that they are promised against.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::policy::Posture;
use crate::util::text;

const MAX_NAME_BYTES: usize = 64;

/// Ordered as the rows of a report: Lever's guarantees, and then the user's own by name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Guarantee {
    HypervisorBoundary,
    HostFilesAbsent,
    TreeEditsKept,
    TreePrivate,
    LanUnreachable,
    HostPortsClamped,
    ClosedEgress,
    NamedEgress,
    FirewallIntegrity,
    NoGuestPortsOnHost,
    BrokerReachable,
    Capabilities,
    KeyStaysOnHost,
    AgentIsolation,
    Lifecycle,
    /// A guarantee that one of the user's scenarios names.
    Own(OwnName),
}

/// A valid name, padded with zeros. It is stored inline so that [`Guarantee`] is `Copy`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OwnName([u8; MAX_NAME_BYTES]);

/// Ordered from weakest to strongest.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum Attacker {
    #[serde(rename = "agent container")]
    AgentContainer,
    #[serde(rename = "run user")]
    RunUser,
    #[serde(rename = "guest root")]
    GuestRoot,
}

crate::util::text::display_as_serialized!(Attacker);

impl Attacker {
    pub const ALL: [Self; 3] = [Self::AgentContainer, Self::RunUser, Self::GuestRoot];
}

impl Guarantee {
    /// Lever's own guarantees.
    pub const ALL: [Self; 15] = [
        Self::HypervisorBoundary,
        Self::HostFilesAbsent,
        Self::TreeEditsKept,
        Self::TreePrivate,
        Self::LanUnreachable,
        Self::HostPortsClamped,
        Self::ClosedEgress,
        Self::NamedEgress,
        Self::FirewallIntegrity,
        Self::NoGuestPortsOnHost,
        Self::BrokerReachable,
        Self::Capabilities,
        Self::KeyStaysOnHost,
        Self::AgentIsolation,
        Self::Lifecycle,
    ];

    pub fn name(&self) -> &str {
        match self {
            Self::HypervisorBoundary => "hypervisor-boundary",
            Self::HostFilesAbsent => "host-files-absent",
            Self::TreeEditsKept => "tree-edits-kept",
            Self::TreePrivate => "tree-private",
            Self::LanUnreachable => "lan-unreachable",
            Self::HostPortsClamped => "host-ports-clamped",
            Self::ClosedEgress => "closed-egress",
            Self::NamedEgress => "named-egress",
            Self::FirewallIntegrity => "firewall-integrity",
            Self::NoGuestPortsOnHost => "no-guest-ports-on-host",
            Self::BrokerReachable => "broker-reachable",
            Self::Capabilities => "capabilities",
            Self::KeyStaysOnHost => "key-stays-on-host",
            Self::AgentIsolation => "agent-isolation",
            Self::Lifecycle => "lifecycle",
            Self::Own(name) => name.as_str(),
        }
    }

    pub fn is_own(self) -> bool {
        matches!(self, Self::Own(_))
    }

    /// The name of the built-in guarantee that `name` is probably a misspelling of.
    pub fn nearest_built_in(name: &str) -> Option<String> {
        text::nearest(name, Self::ALL.iter().map(Self::name)).map(str::to_owned)
    }

    pub fn promise(self) -> &'static str {
        match self {
            Self::HypervisorBoundary => "A hypervisor separates the guest from the host's kernel",
            Self::HostFilesAbsent => "The guest sees no host file outside the tree",
            Self::TreeEditsKept => "The host's and the guest's edits of the tree are all kept",
            Self::TreePrivate => "A copy has no hidden file, and can change only one branch",
            Self::LanUnreachable => "LAN and metadata addresses cannot be reached",
            Self::HostPortsClamped => "Only the allowed ports of the host can be reached",
            Self::ClosedEgress => "In the closed posture, nothing reaches the internet",
            Self::NamedEgress => "A list of hosts opens those hosts, and no others",
            Self::FirewallIntegrity => "The rules change without a gap, and drift is found",
            Self::NoGuestPortsOnHost => "A listener in the guest opens no port on the host",
            Self::BrokerReachable => "Agents can reach the broker",
            Self::Capabilities => "A tool call needs a live token that allows it",
            Self::KeyStaysOnHost => "The broker's model API key never enters the guest",
            Self::AgentIsolation => "A worker cannot use another agent's files or identity",
            Self::Lifecycle => "The jail holds across restarts, and is removed cleanly",
            Self::Own(_) => "A guarantee of your own",
        }
    }

    /// The attacker that the promise is made against on every backend. Lever names none for a
    /// guarantee of the user's own.
    ///
    /// Stored cases that name no attacker get this one, so a value must never change. To promise
    /// more, add scenarios with a stronger `against`.
    pub fn attacker(self) -> Option<Attacker> {
        Some(match self {
            Self::HypervisorBoundary
            | Self::HostFilesAbsent
            | Self::TreePrivate
            | Self::NoGuestPortsOnHost
            | Self::KeyStaysOnHost => Attacker::GuestRoot,
            // Guest root can rewrite the guest's firewall, and some backends have no other.
            Self::LanUnreachable
            | Self::HostPortsClamped
            | Self::ClosedEgress
            | Self::NamedEgress
            | Self::FirewallIntegrity
            | Self::Lifecycle => Attacker::RunUser,
            // The run user owns every container, and can therefore read every agent's credentials.
            Self::BrokerReachable | Self::Capabilities | Self::AgentIsolation => {
                Attacker::AgentContainer
            }
            // This guards against accidents. An agent can still overwrite any file that it may
            // write.
            Self::TreeEditsKept => Attacker::AgentContainer,
            Self::Own(_) => return None,
        })
    }

    pub fn is_promised_in(self, posture: Posture) -> bool {
        self != Self::ClosedEgress || posture == Posture::Closed
    }
}

impl OwnName {
    fn new(name: &str) -> Option<Self> {
        let is_plain =
            |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        if !name.starts_with(|c: char| c.is_ascii_lowercase()) || !name.bytes().all(is_plain) {
            return None;
        }
        let mut padded = [0; MAX_NAME_BYTES];
        padded
            .get_mut(..name.len())?
            .copy_from_slice(name.as_bytes());
        Some(Self(padded))
    }

    fn as_str(&self) -> &str {
        let padded = std::str::from_utf8(&self.0).expect("a name is ASCII");
        padded.trim_end_matches('\0')
    }
}

impl fmt::Debug for OwnName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

impl TryFrom<String> for Guarantee {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let is_named = |known: &Self| known.name().eq_ignore_ascii_case(name.trim());
        let built_in = Self::ALL.into_iter().find(is_named);
        if let Some(guarantee) = built_in.or_else(|| OwnName::new(&name).map(Self::Own)) {
            return Ok(guarantee);
        }
        let shown = text::clip(&name, 80);
        let hint = match Self::nearest_built_in(&shown) {
            Some(near) => format!("did you mean `{near}`?"),
            None => "use up to 64 lower-case letters, digits and dashes, a letter first".to_owned(),
        };
        Err(format!("`{shown}` is not the name of a guarantee; {hint}"))
    }
}

impl From<Guarantee> for String {
    fn from(guarantee: Guarantee) -> Self {
        guarantee.name().to_owned()
    }
}

impl fmt::Display for Guarantee {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl JsonSchema for Guarantee {
    fn schema_name() -> Cow<'static, str> {
        "Guarantee".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "description": "One of Lever's guarantees, or a name of your own.",
            "type": "string",
            "anyOf": [{"enum": Self::ALL}, {"pattern": "^[a-z][a-z0-9-]{0,63}$"}],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(name: &str) -> Result<Guarantee, String> {
        name.to_owned().try_into()
    }

    #[test]
    fn a_name_survives_a_round_trip() {
        for guarantee in Guarantee::ALL {
            assert_eq!(parse(&guarantee.name().to_uppercase()), Ok(guarantee));
        }
        for name in ["a", "no-secrets", &"x".repeat(64)] {
            let own = parse(name).unwrap();
            assert!(own.is_own() && own.attacker().is_none() && own > Guarantee::Lifecycle);
            assert_eq!(serde_json::to_value(own).unwrap(), name);
        }
    }

    #[test]
    fn only_a_plain_name_is_a_guarantee() {
        for name in ["", "1st", "a b", "<b>", "é", "a\0", &"x".repeat(65)] {
            assert!(parse(name).is_err(), "{name}");
        }
        let error = parse("lan_unreachable").unwrap_err();
        assert!(error.contains("did you mean `lan-unreachable`?"), "{error}");
    }
}
