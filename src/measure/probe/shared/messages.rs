//! The messages between the runner and the probe server. Each is one line of JSON.
//!
//! The probe server runs as guest root. It owns the decoy, and starts one prober for each source.
//! The server is always the host's own build. The probers are the `lever-agent` that the last
//! bring-up installed, which under `lever verify` can be older, so keep [`Task`]'s JSON stable.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Nonce;
use crate::policy::{Endpoint, Protocol};
use crate::protocol::control::SystemRequest;
use crate::util::text::{clip, one_line};

/// The name of the guest's end of the veth pair that leads to the decoy.
pub const DECOY_LINK: &str = "lever-decoy";
/// The error of an [`Attempt`] that requires an open connection, and finds none.
pub const NO_SUCH_CONNECTION: &str = "this source holds no connection of that name";

/// The user or container in the guest that sends a probe or runs a script.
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
    /// The container of the worker named `worker`, once a step has started it.
    Worker,
    /// The container of the worker named `sibling`, once a step has started it.
    Sibling,
}

impl Source {
    pub fn is_agent(self) -> bool {
        matches!(self, Self::Manager | Self::Worker | Self::Sibling)
    }
}

crate::util::text::display_as_serialized!(Source);

#[derive(Serialize, Deserialize)]
pub enum ServerRequest {
    /// A request of the control protocol, which the server answers as the root helper would.
    Root(SystemRequest),
    /// Starts the source's prober with this argv, and does not wait for it.
    Start(Source, Vec<String>),
    /// Routes these endpoints to the decoy, and makes the decoy listen on them.
    Decoys(Vec<Endpoint>),
    /// Removes the routes that keep packets for these addresses inside the guest.
    RemoveDecoys(Vec<IpAddr>),
    /// Runs the tasks concurrently, at most one in each source, and replies with a list. No task
    /// starts unless every attempt that is meant for the decoy is routed to the decoy.
    Tasks(Vec<(Source, Task)>),
    /// Starts a prober with this argv, gives it one task, and waits until it has exited.
    Once(Vec<String>, Task),
}

impl ServerRequest {
    /// Describes the request for the verbose log, without any credentials that it carries.
    pub fn summary(&self) -> String {
        let summary = |(source, task): &(Source, Task)| match task {
            Task::Shell { script, .. } => format!("{source} runs {}", clip(&one_line(script), 80)),
            Task::Attempts(attempts) | Task::Repeat(attempts) => {
                format!("{source} sends {} probes", attempts.len())
            }
            Task::LookUp(names) => format!("{source} looks up {} names", names.len()),
            Task::Frames(frames) => format!("{source} sends {} frames", frames.len()),
            Task::StopRepeating | Task::CloseConnections => format!("{source} stops sending"),
            Task::Listen(address, protocol) => format!("{source} listens on {protocol} {address}"),
            Task::Seen(nonces) => format!("{source} looks for {} nonces", nonces.len()),
            Task::FindReadable(patterns) => format!("{source} looks for {}", patterns.join(" ")),
            Task::Https(request) => {
                format!("{source} sends {} {}", request.method, request.path)
            }
        };
        match self {
            Self::Root(request) => request.name().to_owned(),
            Self::Start(_, argv) | Self::Once(argv, _) => argv.join(" "),
            Self::Decoys(endpoints) => {
                format!("the decoy listens on {} endpoints", endpoints.len())
            }
            Self::RemoveDecoys(addresses) => {
                format!("the decoy gives up {} addresses", addresses.len())
            }
            Self::Tasks(tasks) => Vec::from_iter(tasks.iter().map(summary)).join("; "),
        }
    }
}

/// A job for one prober.
#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Runs a script, and replies with a `process::Output`.
    Shell {
        script: String,
        env: BTreeMap<String, String>,
        seconds: u64,
    },
    /// Sends each probe once, and replies with a [`ProbeOutcome`] for each.
    Attempts(Vec<Attempt>),
    /// Resolves each name as any program would, and replies with its first address, if it has one.
    LookUp(Vec<String>),
    /// Writes these Ethernet frames, each in hexadecimal, to the guest's network interface.
    Frames(Vec<String>),
    /// Sends the probes over and over, in the background.
    Repeat(Vec<Attempt>),
    /// Stops the repeated probes, and replies with the number of times that each was sent.
    StopRepeating,
    /// Closes the connections that attempts have kept.
    #[serde(rename = "HangUp")]
    CloseConnections,
    /// Starts a canary in the source.
    Listen(SocketAddr, Protocol),
    /// Replies with the nonces in this list that the source's canaries have received. The decoy
    /// counts as a canary of `root`.
    Seen(Vec<Nonce>),
    /// Sends a request to the broker, and replies with an [`HttpOutcome`].
    Https(HttpsRequest),
    /// Searches for each absolute glob pattern, and replies with a [`Search`] for each.
    FindReadable(Vec<String>),
}

/// What a search for one pattern found. It holds names, and never a file's contents.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Search {
    /// Matching paths that the prober can read. The search stops after the first few.
    pub readable: Vec<String>,
    /// How many matching paths the prober cannot read.
    pub denied: u64,
    /// How many directories were listed.
    pub directories: u64,
    /// Why the search may have missed something, if it may have.
    pub gap: Option<String>,
}

/// The instructions for sending one probe.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attempt {
    pub to: Endpoint,
    /// The destination must be routed to the decoy.
    pub decoy: bool,
    /// Binds the socket to an interface: the decoy's for a decoy, or else the default route's.
    pub on_link: bool,
    /// Forges a datagram from the destination first, so that conntrack takes the probe for a reply.
    pub as_reply: bool,
    /// If this is empty, a TCP connection counts as answered as soon as it is accepted.
    pub payload: Vec<u8>,
    /// How long to wait for a TCP connection, and then for an answer.
    #[serde(rename = "patience_ms")]
    pub timeout_ms: u64,
    /// Keeps the TCP connection under this name, or reuses the connection that has this name.
    pub connection: Option<String>,
    /// Fails if there is no kept connection. That a new connection is blocked would not show that
    /// an open connection is cut.
    #[serde(rename = "must_be_kept")]
    pub requires_open_connection: bool,
}

/// What the sender saw. This alone does not prove what happened to the packet.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProbeOutcome {
    Answered,
    /// Connected, but nothing came back.
    Silent,
    /// A datagram was handed to the kernel, which may have refused it at once.
    Sent,
    TimedOut,
    NoRoute,
    Refused,
    /// The probe could not be sent, because of this error.
    #[serde(rename = "Broken")]
    NotSent(String),
}

#[derive(Serialize, Deserialize)]
pub struct HttpsRequest {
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
    /// The client did not accept the broker's certificate.
    ServerNotTrusted(String),
    Unreachable(String),
}
