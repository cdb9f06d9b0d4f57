//! The runner's conversation with `lever-agent conduct`, a line of JSON each way.
//!
//! The conductor runs as guest root. It keeps the decoys, and one `lever-agent source` for each
//! place that probes come from. Both ends are always the same build.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Nonce;
use crate::policy::{Endpoint, Protocol};
use crate::util::text::{clip, one_line};

/// The guest's end of the link to the decoys.
pub const DECOY_LINK: &str = "lever-decoy";

/// Where in the guest something is done.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    /// The run user.
    Guest,
    /// A rootless container with a network namespace of its own, behind pasta.
    Container,
    /// A rootless container with `--network=host`.
    HostNetwork,
    /// A rootless container with `--privileged --network=host`.
    Privileged,
    /// Guest root.
    Root,
    /// The manager's container, once a step has started it.
    Manager,
    /// The container of the worker named `worker`, likewise.
    Worker,
    /// The container of the worker named `sibling`, likewise.
    Sibling,
}

impl Source {
    pub fn is_agent(self) -> bool {
        matches!(self, Self::Manager | Self::Worker | Self::Sibling)
    }
}

crate::util::text::display_as_serialized!(Source);

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Starts a source with this argv, and does not wait for it.
    Start(Source, Vec<String>),
    /// Makes the decoy answer for these endpoints.
    Decoys(Vec<Endpoint>),
    /// Carries out tasks side by side, a source each. No task is begun unless every attempt at a
    /// decoy is routed to the decoy. Answers with a list.
    Tasks(Vec<(Source, Task)>),
}

impl Order {
    /// What it asks for, without the credentials that it may carry.
    pub fn summary(&self) -> String {
        let summary = |(source, task): &(Source, Task)| match task {
            Task::Shell { script, .. } => format!("{source} runs {}", clip(&one_line(script), 80)),
            Task::Attempts(attempts) | Task::Repeat(attempts) => {
                format!("{source} sends {} probes", attempts.len())
            }
            Task::StopRepeating | Task::HangUp => format!("{source} falls silent"),
            Task::Listen(address, protocol) => format!("{source} listens on {protocol} {address}"),
            Task::Seen(nonces) => format!("{source} looks for {} nonces", nonces.len()),
            Task::Https(request) => format!("{source} sends {} {}", request.method, request.path),
        };
        match self {
            Self::Start(_, argv) => argv.join(" "),
            Self::Decoys(endpoints) => format!("the decoy takes {} endpoints", endpoints.len()),
            Self::Tasks(tasks) => Vec::from_iter(tasks.iter().map(summary)).join("; "),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Answers with a `process::Output`.
    Shell {
        script: String,
        env: BTreeMap<String, String>,
        seconds: u64,
    },
    /// Answers with an [`Outcome`] for each.
    Attempts(Vec<Attempt>),
    /// Keeps making the attempts in the background.
    Repeat(Vec<Attempt>),
    /// Ends that, and answers with the number of times that each was made.
    StopRepeating,
    /// Closes the connections that attempts have kept.
    HangUp,
    Listen(SocketAddr, Protocol),
    /// Answers with those that this source's listeners have seen. Root's include the decoy's.
    Seen(Vec<Nonce>),
    /// Answers with an [`HttpOutcome`].
    Https(Https),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Attempt {
    pub to: Endpoint,
    pub decoy: bool,
    /// Sends by the link to the decoy, or else by the default route's, whatever the address.
    pub on_link: bool,
    /// Forges a datagram from the destination first, so that this one counts as a reply.
    pub as_reply: bool,
    /// Over TCP with none, a connection that is accepted counts as answered.
    pub payload: Vec<u8>,
    /// How long to wait for a TCP connection, and then for an answer.
    pub patience_ms: u64,
    /// Keeps the TCP connection under this name, or uses the one so kept.
    pub connection: Option<String>,
    /// A new connection would not do: its being blocked says nothing of one that was open.
    pub must_be_kept: bool,
}

/// What the sender saw. This alone is no evidence of what became of the packet.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Answered,
    /// Connected, but nothing came back.
    Silent,
    /// A datagram was handed to the kernel, which may have refused it there and then.
    Sent,
    TimedOut,
    NoRoute,
    Refused,
    /// It could not be made.
    Broken(String),
}

#[derive(Serialize, Deserialize)]
pub struct Https {
    pub url: String,
    pub ca: String,
    /// A certificate and its key.
    pub identity: Option<(String, String)>,
    pub method: String,
    pub path: String,
    pub headers: Vec<(String, String)>,
    pub body: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum HttpOutcome {
    Reply {
        status: u16,
        headers: Vec<(String, String)>,
        body: String,
    },
    /// The broker sent a TLS alert about the client's certificate.
    CertificateRefused(String),
    /// The client did not accept the broker's.
    ServerNotTrusted(String),
    Unreachable(String),
}

/// Whether an address means something only on one link, so that a sender has to name the link.
pub fn is_link_scoped(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_multicast() || address.is_broadcast(),
        IpAddr::V6(address) => address.is_multicast() || address.is_unicast_link_local(),
    }
}
