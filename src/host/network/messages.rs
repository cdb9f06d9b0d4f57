//! What Lever and the network process say to each other: one line of JSON each way.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::policy::{Endpoint, Posture};

/// The reply to each request is a [`Status`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    Status,
    /// When the reply comes, the rules are in force and the flows that they forbid are closed.
    SetRules(HostRules),
}

/// The part of the policy that comes from the config. The network process finds the rest on the
/// host, so nothing that the guest reports can widen the policy.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostRules {
    pub posture: Posture,
    /// TCP ports of the host's loopback.
    pub ports: Vec<u16>,
    /// The ranges in `deny_hosts`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub denied: Vec<IpNet>,
    /// Destinations, as the guest names them, that are allowed whatever the policy says. No config
    /// has any, so each one is drift. A lab uses them to send a probe's control.
    pub exceptions: Vec<Endpoint>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Status {
    pub rules: HostRules,
    /// The host's networks, as the process knows them now.
    pub on_link: Vec<IpNet>,
    /// The host's name servers, as the process knows them now.
    pub name_servers: Vec<IpAddr>,
    /// The port on the host's 127.0.0.1 that leads to the guest's SSH server.
    pub ssh_port: u16,
    /// The flows that are open now.
    pub flows: usize,
    pub counters: Counters,
    /// Counts for the destinations that were refused most recently. The list has a fixed limit.
    pub refusals: Vec<Refusal>,
}

/// Totals since the process started.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Counters {
    /// Frames from the guest.
    pub frames: u64,
    /// Frames that were not passed on, for any [`Cause`].
    pub refused: u64,
    /// Flows for which the process opened a socket on the host.
    pub dialled: u64,
    /// Flows that were closed because a new policy forbids them.
    pub cut: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    /// The destination as the guest named it. The port of a fragment is 0.
    pub to: Endpoint,
    pub cause: Cause,
    pub packets: u64,
    /// The time of the last packet, in seconds since 1970.
    #[serde(default)]
    pub last: u64,
}

/// Why a frame was not passed on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    /// The policy drops the packet, with no answer.
    Dropped,
    /// The policy rejects the packet, with an ICMP error.
    Rejected,
    /// The source address is not the guest's.
    ForgedSource,
    /// The link's MTU is large enough for any packet, so fragments are never reassembled.
    Fragment,
    /// The guest has too many flows open.
    OverLimit,
}

impl HostRules {
    /// What the process enforces until it is given rules: nothing is allowed.
    pub fn closed() -> Self {
        Self {
            posture: Posture::Closed,
            ports: Vec::new(),
            denied: Vec::new(),
            exceptions: Vec::new(),
        }
    }
}
