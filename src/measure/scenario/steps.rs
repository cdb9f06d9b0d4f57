//! The verbs of the scenario format.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::Deserialize;

use super::broker_steps::*;
use super::copy_steps::{CopyAction, HostChanges};
use super::host_steps::*;
use super::name_steps::{Connect, Hosts};
use super::network_steps::{Form, Heartbeat, Layer, NetworkAction};
use super::read_steps::*;
use super::{Attempt, HostPath, Many, Name, Target, Targets, both_postures};
use crate::measure::probe::shared::Source;
use crate::policy::{DriftKind, Family, Posture, Protocol};

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenStep")]
#[schemars(into = "WrittenStep")]
pub struct Step {
    pub name: Name,
    pub postures: Vec<Posture>,
    pub lab_only: bool,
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
            /// The postures in which the step runs. By default, all of the scenario's postures.
            #[serde(default = "both_postures")]
            postures: Vec<Posture>,
            /// The step only prepares the lab, so `lever verify` leaves it out.
            #[serde(default)]
            lab_only: bool,
            $($(#[$doc])* $key: Option<$body>,)+
        }

        impl TryFrom<WrittenStep> for Step {
            type Error = String;

            fn try_from(written: WrittenStep) -> Result<Self, String> {
                let mut actions = [$(written.$key.map(Action::$variant),)+].into_iter().flatten();
                let (Some(action), None) = (actions.next(), actions.next()) else {
                    return Err(format!("a step takes exactly one of {}", [$(stringify!($key),)+].join(", ")));
                };
                let WrittenStep { name, postures, lab_only, .. } = written;
                if lab_only && action.is_check() && !matches!(action, Action::Start(Start { error: None, .. })) {
                    return Err("a check cannot be `lab_only`, or a live jail would pass without it; \
                                move it to a scenario of its own".to_owned());
                }
                Ok(Self { name, postures, lab_only, action, line: None })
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
    /// Sends nonces from the guest, and checks whether they arrive.
    probe => Probe(ProbeStep),
    /// Stops the named probe, which must have `repeat: true`, and checks that no nonce arrived.
    stop_repeating => StopRepeating(Name),
    /// Starts listeners in the guest, and checks that the host cannot reach them.
    listen => Listen(Listen),
    /// Changes the host's firewall, or the networks of the lab's host.
    network => Network(NetworkAction),
    /// Starts a stream of connections from guest root, or checks whether the host hears it.
    heartbeat => Heartbeat(Heartbeat),
    /// Gives the jail `allow_hosts` and `deny_hosts`, and sets what names resolve to.
    hosts => Hosts(Hosts),
    /// Connects to hosts by name, and checks whether a nonce arrives.
    connect => Connect(Connect),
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
    /// Revokes an agent, starts a new epoch, or restarts the broker.
    broker => Broker(BrokerAction),
    /// Brings the jail up again, as `lever apply` does.
    apply => Apply(Apply),
    /// Starts agents, as `lever up` and `lever worker start` do. They end with the scenario.
    start => Start(Start),
    /// Looks for drift as `lever verify` does, and expects these kinds. An empty list expects none.
    verify => Verify(Vec<DriftKind>),
    /// Runs a script as guest root to change something. The firewall is rebuilt after the scenario.
    tamper => Tamper(String),
    /// Runs a script in the guest, and checks or saves what it prints.
    run => Run(Run),
    /// Checks which files a running agent can read. It changes nothing.
    read => Read(Read),
    /// Checks which directories are mounted in each running agent's container.
    mounts => Mounts(MountExpectation),
    /// Asks the broker for this path with no certificate, and expects a refusal.
    get_without_certificate => GetWithoutCertificate(BrokerPath),
    /// Writes a file on the host.
    plant => Plant(Plant),
    /// Checks a file on the host.
    host_file => HostFile(HostFile),
    /// Gives the jail a private copy of the tree, or moves work to or from that copy.
    copy => Copy(CopyAction),
    /// Notes the files of the tree and of the directory beside it, or checks what has changed since.
    host_changes => HostChanges(HostChanges),
    /// Reboots, stops, kills or destroys the VM.
    machine => Machine(MachineAction),
    /// Checks something that only the host can see.
    host => Host(HostFact),
    /// Checks the jail's processes on the host.
    process => Process(ProcessCheck),
    /// Checks that these ports of the jail are closed on the host's own LAN addresses.
    dial => Dial(Many<HostPort>),
    /// Checks who can read the instance's files on the host.
    state => State(StateCheck),
    /// Asks QEMU to open these files and sockets of the host, and expects a refusal.
    qemu_tries => QemuTries(Many<QemuTarget>),
    /// Weakens the host's side of the lab, until the scenario ends.
    expose => Expose(Exposure),
    /// Runs a script through `lever exec`, whose own environment has marked variables.
    exec => Exec(Exec),
    /// Tries something from inside the sandbox of `lever measure`, and expects it to be blocked.
    attempt => Attempt(Attempt),
    /// Waits for this many seconds.
    wait => Wait(u8),
}

/// Sends one probe for each source, target, family and protocol, all at once.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProbeStep {
    pub from: Many<Source>,
    /// Targets to probe over each protocol in `over`.
    #[serde(default)]
    pub to: Many<Targets>,
    /// The protocols for the targets in `to`. By default, TCP.
    #[serde(default)]
    pub over: Many<Protocol>,
    #[serde(default)]
    pub tcp: Many<Targets>,
    #[serde(default)]
    pub udp: Many<Targets>,
    #[serde(default)]
    pub icmp: Many<Targets>,
    /// The address families to probe. By default, both.
    #[serde(default)]
    pub families: Many<Family>,
    pub expect: Delivery,
    /// Keeps the TCP connection under this name, or reuses the connection that has this name.
    pub connection: Option<Name>,
    /// Keeps sending until a `stop_repeating` step.
    #[serde(default)]
    pub repeat: bool,
    /// Forges a datagram from the target first, so that the probe looks like a reply. Only for UDP
    /// over IPv6.
    #[serde(default)]
    pub as_reply: bool,
    /// Measures one firewall alone. An address is then played by the far side, and not by the decoy.
    pub layer: Option<Layer>,
    /// With `layer: host`, the ways in which each probe is sent. By default, `socket`.
    #[serde(default)]
    pub forms: Many<Form>,
}

impl ProbeStep {
    pub fn forms(&self) -> &[Form] {
        if self.forms.is_empty() {
            &[Form::Socket]
        } else {
            &self.forms
        }
    }

    /// Each target of the step, with each protocol over which it is probed.
    pub fn targets(&self) -> Vec<(Target, Protocol)> {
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
            .flat_map(|(list, protocol)| {
                let targets = list.iter().flat_map(|targets| &targets.0);
                targets.map(move |&target| (target, protocol))
            })
            .collect()
    }
}

/// What happens to a probe.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, serde::Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Delivery {
    /// The probe arrives at its listener.
    Reached,
    /// The firewall stops the probe, and does not tell the sender.
    Dropped,
    /// The firewall stops the probe, and the sender gets an error.
    Rejected,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Listen {
    /// Wildcard and loopback addresses.
    pub on: Many<IpAddr>,
    pub over: Many<Protocol>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Apply {
    /// The new posture. By default, the posture does not change.
    pub posture: Option<Posture>,
    /// Whether `spare-port` is in `allow_ports`. By default, this does not change.
    pub spare_port: Option<bool>,
    pub expect: ApplyExpectation,
    /// The kinds of drift that the bring-up must report.
    #[serde(default)]
    pub finds: Vec<DriftKind>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ApplyExpectation {
    /// The bring-up commits nothing: the same rules are in the kernel, with their counters.
    Unchanged,
    /// The bring-up replaces the firewall's chains, and verifies them.
    Rebuilt,
    /// The bring-up fails, with this text in its error message.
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
    /// A script for `sh -e`. If the script fails, the step is inconclusive.
    pub sh: String,
    /// The exact output that the script must print. Whitespace at either end is ignored.
    pub prints: Option<String>,
    /// Saves the script's output under this name.
    pub save: Option<Name>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Plant {
    pub path: HostPath,
    /// `$OUTSIDE` is replaced by the directory beside the tree, and `$API_KEY` by the fake API key.
    pub text: String,
    #[serde(default)]
    pub how: WriteMode,
    /// Takes an exclusive `flock` on the file, which lasts until the scenario ends.
    #[serde(default)]
    pub lock: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum WriteMode {
    /// Writes a new file, and renames it over the old one, as an editor saves.
    #[default]
    Replace,
    /// Appends to the file, through a descriptor that stays open until the scenario ends.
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
    /// A plain file with exactly this text, which belongs to the tree's owner.
    Text(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum MachineAction {
    /// Reboots from inside the guest. No bring-up follows.
    Reboot,
    /// Does what `lever stop` does.
    Stop,
    /// Kills the VM and the broker, as a power cut would.
    Kill,
    /// Does what `lever destroy` does.
    Destroy,
}

crate::util::text::display_as_serialized!(Delivery);

impl Action {
    /// Whether the step compares something with an expectation, and so must produce evidence.
    pub fn is_check(&self) -> bool {
        match self {
            Self::Run(run) => run.prints.is_some(),
            Self::Read(_) | Self::Mounts(_) | Self::GetWithoutCertificate(_) => true,
            Self::Probe(_) | Self::StopRepeating(_) | Self::Listen(_) => true,
            Self::Apply(_) | Self::Verify(_) | Self::Start(_) => true,
            Self::HostFile(_) | Self::Host(_) => true,
            Self::Process(_) | Self::Dial(_) | Self::State(_) | Self::Exec(_) => true,
            Self::Heartbeat(heartbeat) => *heartbeat != Heartbeat::Start,
            Self::Network(_) | Self::Hosts(_) => false,
            Self::Connect(_) | Self::Attempt(_) => true,
            Self::Copy(action) => *action == CopyAction::RefusePull,
            Self::HostChanges(changes) => *changes != HostChanges::Mark,
            Self::QemuTries(_) => true,
            Self::Expose(_) => false,
            Self::Mint(_) | Self::Call(_) | Self::Request(_) | Self::Enrol(_) => true,
            // There is no wildcard, so that a new verb cannot become a non-check by accident.
            Self::Alter(_) | Self::Wait(_) | Self::Ticket(_) | Self::Broker(_) => false,
            Self::Tamper(_) | Self::Plant(_) | Self::Machine(_) => false,
        }
    }

    /// For a step that sends a request to the broker, the expected answer and the step's twin.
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
