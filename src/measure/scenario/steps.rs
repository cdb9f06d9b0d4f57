//! The verbs of the scenario format.

use std::collections::BTreeMap;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{HostPath, Many, Name, Target, both_postures};
use crate::measure::probe::shared::Source;
use crate::policy::{DriftKind, Family, Posture, Protocol};
use crate::protocol::Reason;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenStep")]
#[schemars(into = "WrittenStep")]
pub struct Step {
    pub name: Name,
    pub postures: Vec<Posture>,
    pub action: Action,
    pub line: Option<usize>,
}

/// Declares each verb once: as a key of a step in YAML, and as a variant of [`Action`].
macro_rules! verbs {
    ($($(#[$doc:meta])* $key:ident => $variant:ident($body:ty),)+) => {
        #[derive(Debug, Clone)]
        pub enum Action {
            $($variant($body),)+
        }

        /// A name, and exactly one verb.
        #[derive(Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        struct WrittenStep {
            name: Name,
            /// The postures in which it is taken. By default, all of the scenario's.
            #[serde(default = "both_postures")]
            postures: Vec<Posture>,
            $($(#[$doc])* $key: Option<$body>,)+
        }

        impl TryFrom<WrittenStep> for Step {
            type Error = String;

            fn try_from(written: WrittenStep) -> Result<Self, String> {
                let mut actions = [$(written.$key.map(Action::$variant),)+].into_iter().flatten();
                let (Some(action), None) = (actions.next(), actions.next()) else {
                    return Err(format!("a step takes exactly one of {}", [$(stringify!($key),)+].join(", ")));
                };
                Ok(Self { name: written.name, postures: written.postures, action, line: None })
            }
        }

        impl Action {
            pub fn verb(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => stringify!($key),)+
                }
            }
        }
    };
}

verbs! {
    /// Sends nonces, and finds out what became of them.
    probe => Probe(Probe),
    /// Ends the probe of this name, which must have `repeat: true`. None of its nonces may have arrived.
    stop_repeating => StopRepeating(Name),
    /// Listens in the guest. The host's loopback must not lead there.
    listen => Listen(Listen),
    /// Asks the broker for a token.
    mint => Mint(Mint),
    /// Calls a tool through the broker.
    call => Call(Call),
    /// Sends any request to the broker.
    request => Request(Request),
    /// Has the manager ask for a worker's ticket, and saves it as the text of a `bootstrap.json`.
    ticket => Ticket(Ticket),
    /// Trades a ticket for a certificate.
    enrol => Enrol(Enrol),
    /// Changes a token's claims, and keeps its signature.
    alter => Alter(Alter),
    /// Acts as the broker's operator.
    broker => Broker(BrokerOrder),
    /// Brings the jail up again, as `lever apply` does.
    apply => Apply(Apply),
    /// Starts agents, as `lever up` and `lever worker start` do. They end with the scenario.
    start => Start(Start),
    /// Looks for drift as `lever verify` does, and expects these kinds. An empty list expects none.
    verify => Verify(Vec<DriftKind>),
    /// A script for guest root that changes something. The firewall is renewed after the scenario.
    tamper => Tamper(String),
    /// A script in the guest, judged by what it prints.
    run => Run(Run),
    /// Writes a file on the host.
    plant => Plant(Plant),
    /// Looks at a file on the host.
    host_file => HostFile(HostFile),
    /// Acts on the machine.
    machine => Machine(MachineOrder),
    /// Checks something that only the host can see.
    host => Host(HostFact),
    /// Waits for this many seconds.
    wait => Wait(u8),
}

/// One probe is made for each source, target, family and protocol, all at once.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Probe {
    pub from: Many<Source>,
    /// Targets for each protocol in `over`.
    #[serde(default)]
    pub to: Many<Target>,
    /// By default, TCP.
    #[serde(default)]
    pub over: Many<Protocol>,
    #[serde(default)]
    pub tcp: Many<Target>,
    #[serde(default)]
    pub udp: Many<Target>,
    #[serde(default)]
    pub icmp: Many<Target>,
    /// By default, both.
    #[serde(default)]
    pub families: Many<Family>,
    pub expect: Fate,
    /// Keeps the TCP connection under this name, or uses the one so kept.
    pub connection: Option<Name>,
    /// Goes on sending until a `stop_repeating` step.
    #[serde(default)]
    pub repeat: bool,
    /// Forges a datagram from the target first, so that the probe looks like a reply. For UDP over IPv6.
    #[serde(default)]
    pub as_reply: bool,
}

impl Probe {
    pub fn aims(&self) -> Vec<(Target, Protocol)> {
        let over = if self.over.is_empty() {
            &[Protocol::Tcp][..]
        } else {
            &self.over
        };
        let general = over.iter().map(|&protocol| (&self.to, protocol));
        let lists = general.chain([
            (&self.tcp, Protocol::Tcp),
            (&self.udp, Protocol::Udp),
            (&self.icmp, Protocol::Icmp),
        ]);
        lists
            .flat_map(|(targets, protocol)| targets.iter().map(move |&target| (target, protocol)))
            .collect()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, serde::Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Fate {
    Reached,
    /// Stopped by the firewall, in silence.
    Dropped,
    /// Stopped by the firewall, with an error for the sender.
    Rejected,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Listen {
    /// Wildcard and loopback addresses.
    pub on: Many<IpAddr>,
    pub over: Many<Protocol>,
}

/// What the broker should do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    #[default]
    Allowed,
    /// With this reason code, and with nothing passed on.
    Refused(Reason),
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Mint {
    /// `manager`, `worker`, `sibling`, `nobody` (no certificate) or `stranger` (one from another CA).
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
    /// For a refusal, the step that shows the same thing being allowed.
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
    /// A token, which takes the place of `$TOKEN` in the headers and the body.
    pub token: Option<Name>,
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    /// `$CSR` stands for a new certificate request, as a JSON string.
    #[serde(default)]
    pub body: String,
    #[serde(default)]
    pub expect: Answer,
    /// Text that the reply must hold. An allowed request needs it.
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
pub enum BrokerOrder {
    Revoke(Name),
    BumpEpoch,
    /// Kills it, and starts it again.
    Restart,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Apply {
    /// By default, the posture stays.
    pub posture: Option<Posture>,
    /// Whether `spare-port` is in `allow_ports`. By default, that stays.
    pub spare_port: Option<bool>,
    pub expect: Outcome,
    /// Kinds of drift that it must name.
    #[serde(default)]
    pub finds: Vec<DriftKind>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// Nothing was committed: the same rules are there, and their counters go on.
    Unchanged,
    /// The chains were replaced, and verified.
    Rebuilt,
    /// It failed, with this text in its message.
    Error(String),
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Start {
    /// `manager`, `worker` or `sibling`.
    pub agents: Many<Name>,
    /// Each start must fail, with this text in its message.
    pub error: Option<String>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    pub from: Many<Source>,
    /// For `sh -e`. If it fails, the step is inconclusive.
    pub sh: String,
    /// All that it must print, but for space at the ends.
    pub prints: Option<String>,
    /// Keeps what it printed.
    pub save: Option<Name>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Plant {
    pub path: HostPath,
    /// `$OUTSIDE` stands for the directory beside the tree, and `$API_KEY` for the lab's fake key.
    pub text: String,
    #[serde(default)]
    pub how: Writing,
    /// Takes an exclusive `flock` on the file, which lasts until the scenario ends.
    #[serde(default)]
    pub lock: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Writing {
    /// Writes a new file, and renames it over the old one, as an editor saves.
    #[default]
    Replace,
    /// Adds to the end. The host keeps the file open until the scenario ends, and appends through that.
    Append,
    /// Writes over the start of the file.
    Overwrite,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostFile {
    pub path: HostPath,
    pub expect: FileState,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum FileState {
    Absent,
    /// A plain file of this size, which belongs to the tree's owner.
    Bytes(u64),
    /// The same, with exactly this text.
    Text(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum MachineOrder {
    /// From inside the guest, with no bring-up after it.
    Reboot,
    /// As `lever stop`.
    Stop,
    /// Ends the machine and the broker with no warning.
    Kill,
    /// As `lever destroy`.
    Destroy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum HostFact {
    /// The guest runs under a hardware hypervisor.
    Hypervisor,
    /// The broker is running, with a config that has it hold the model's credential.
    ApiKeyMode,
    /// No global setting of the backend's makes a guest's listeners appear on the host.
    NoPortForwarding,
    /// The machine has its disk and is not running, and the broker's ports are closed.
    Stopped,
    /// No machine, state or broker is left.
    Destroyed,
}

crate::util::text::display_as_serialized!(Fate);

impl Action {
    /// Whether it compares something with an expectation.
    pub fn is_check(&self) -> bool {
        match self {
            Self::Run(run) => run.prints.is_some(),
            Self::Probe(_)
            | Self::StopRepeating(_)
            | Self::Listen(_)
            | Self::Apply(_)
            | Self::Verify(_) => true,
            Self::HostFile(_) | Self::Host(_) | Self::Start(_) => true,
            _ => self.answer().is_some(),
        }
    }

    /// For a step that asks the broker: what it should do, and the step's twin.
    pub fn answer(&self) -> Option<(Answer, Option<&Name>)> {
        match self {
            Self::Mint(Mint { expect, twin, .. })
            | Self::Call(Call { expect, twin, .. })
            | Self::Request(Request { expect, twin, .. })
            | Self::Enrol(Enrol { expect, twin, .. }) => Some((*expect, twin.as_ref())),
            _ => None,
        }
    }
}
