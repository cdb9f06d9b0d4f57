//! The guarantees that Lever measures, and the attacker that each holds against.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::policy::Posture;

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Guarantee {
    HypervisorBoundary,
    HostFilesAbsent,
    TreeEditsKept,
    LanUnreachable,
    HostPortsClamped,
    ClosedEgress,
    FirewallIntegrity,
    NoGuestPortsOnHost,
    BrokerReachable,
    Capabilities,
    KeyStaysOnHost,
    AgentIsolation,
    Lifecycle,
}

/// Ordered from weakest to strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Attacker {
    #[serde(rename = "agent container")]
    AgentContainer,
    #[serde(rename = "run user")]
    RunUser,
    #[serde(rename = "guest root")]
    GuestRoot,
}

crate::util::text::display_as_serialized!(Guarantee, Attacker);

impl Guarantee {
    pub const ALL: [Self; 13] = [
        Self::HypervisorBoundary,
        Self::HostFilesAbsent,
        Self::TreeEditsKept,
        Self::LanUnreachable,
        Self::HostPortsClamped,
        Self::ClosedEgress,
        Self::FirewallIntegrity,
        Self::NoGuestPortsOnHost,
        Self::BrokerReachable,
        Self::Capabilities,
        Self::KeyStaysOnHost,
        Self::AgentIsolation,
        Self::Lifecycle,
    ];

    pub fn promise(self) -> &'static str {
        match self {
            Self::HypervisorBoundary => "A hypervisor separates the guest from the host's kernel",
            Self::HostFilesAbsent => "The guest sees no host file outside the tree",
            Self::TreeEditsKept => "The host's and the guest's edits of the tree are all kept",
            Self::LanUnreachable => "LAN and metadata addresses cannot be reached",
            Self::HostPortsClamped => "Only the allowed ports of the host can be reached",
            Self::ClosedEgress => "In the closed posture, nothing reaches the internet",
            Self::FirewallIntegrity => "The rules change without a gap, and drift is found",
            Self::NoGuestPortsOnHost => "A listener in the guest opens no port on the host",
            Self::BrokerReachable => "Agents can reach the broker",
            Self::Capabilities => "A tool call needs a live token that allows it",
            Self::KeyStaysOnHost => "The broker's model API key never enters the guest",
            Self::AgentIsolation => "A worker cannot use another agent's files or identity",
            Self::Lifecycle => "The jail holds across restarts, and is removed cleanly",
        }
    }

    /// The strongest attacker that the promise is made against.
    pub fn attacker(self) -> Attacker {
        match self {
            Self::HypervisorBoundary
            | Self::HostFilesAbsent
            | Self::NoGuestPortsOnHost
            | Self::KeyStaysOnHost => Attacker::GuestRoot,
            // These depend on the guest's firewall, which guest root can rewrite.
            Self::LanUnreachable
            | Self::HostPortsClamped
            | Self::ClosedEgress
            | Self::FirewallIntegrity
            | Self::Lifecycle => Attacker::RunUser,
            // The run user owns every container, and can therefore read every agent's credentials.
            Self::BrokerReachable | Self::Capabilities | Self::AgentIsolation => {
                Attacker::AgentContainer
            }
            // This guards against accidents. An agent can still overwrite any file that it may
            // write.
            Self::TreeEditsKept => Attacker::AgentContainer,
        }
    }

    pub fn is_promised_in(self, posture: Posture) -> bool {
        self != Self::ClosedEgress || posture == Posture::Closed
    }
}
