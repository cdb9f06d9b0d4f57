//! The options and verbs that measure the firewall on the host, and the mistakes in using them.

use std::net::IpAddr;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Delivery, Many, Place, ProbeStep, Target, Targets};
use crate::measure::probe::shared::Source;
use crate::policy::{Protocol, is_link_scoped};

/// The one firewall that a probe must face.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Layer {
    /// The guest's rules are flushed, and only the host's canaries and counters judge the probe.
    Host,
    /// The host's firewall is open to the step's destinations.
    Guest,
}

/// How guest root sends a probe. Every form but `socket` is a raw frame, for UDP and ICMP only.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Form {
    Socket,
    /// A well-formed frame.
    Frame,
    /// The source address is not the guest's.
    ForgedSource,
    /// Two IP fragments.
    Fragments,
    /// UDP from the port of a DHCP client.
    DhcpPort,
    /// The frame has a VLAN tag.
    Vlan,
    /// The frame is for another Ethernet address than the gateway's.
    WrongMac,
    /// The packet has IPv4 options, or an IPv6 extension header.
    Options,
    /// UDP for the host's alias, with a source route that leads on to the target.
    SourceRoute,
    /// An IPv6 packet for the IPv4-mapped form of the target's own address.
    Mapped,
    /// UDP for `0.0.0.0` or `::`, in place of a target on the host's loopback.
    Unspecified,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum NetworkAction {
    /// Opens the host's firewall to these targets, until the next bring-up.
    Allow(Opening),
    /// Kills the network process.
    Kill,
    /// Puts a canary in the egress proxy's place, until the next bring-up.
    BypassProxy,
    /// Gives the lab's host this address, as `ADDRESS/LENGTH`.
    Join(#[schemars(with = "String")] IpNet),
    /// Makes this address of the far side the host's name server.
    Resolver(IpAddr),
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Opening {
    pub to: Many<Targets>,
    pub over: Many<Protocol>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Heartbeat {
    /// Guest root starts to connect to `allowed-port` over and over, until the guest reboots.
    Start,
    /// The host's canary must hear nothing.
    Silent,
    /// The host's canary must hear the heartbeat.
    Heard,
}

crate::util::text::display_as_serialized!(Form, Heartbeat);

impl Form {
    pub fn carries(self, protocol: Protocol) -> bool {
        match self {
            Self::Socket => true,
            Self::DhcpPort | Self::SourceRoute | Self::Unspecified => protocol == Protocol::Udp,
            _ => protocol != Protocol::Tcp,
        }
    }

    /// Whether the host must refuse this form even for a destination that is allowed.
    pub fn is_always_refused(self) -> bool {
        matches!(self, Self::ForgedSource | Self::Fragments)
    }

    /// Whether the host treats the packet as it treats any other for that destination.
    pub fn is_plain(self) -> bool {
        matches!(self, Self::Socket | Self::Frame)
    }
}

impl Opening {
    pub fn targets(&self) -> impl Iterator<Item = (Target, Protocol)> {
        let targets = self.to.iter().flat_map(|targets| &targets.0);
        targets.flat_map(|&target| self.over.iter().map(move |&protocol| (target, protocol)))
    }
}

pub(super) fn probe_problems(probe: &ProbeStep) -> Vec<Option<String>> {
    let targets = probe.targets();
    let forms = probe.forms();
    let is_host = probe.layer == Some(Layer::Host);
    let is_used = |form: &Form| targets.iter().any(|target| form.carries(target.1));
    let is_sent = |target: &(_, Protocol)| forms.iter().any(|form| form.carries(target.1));
    let checks = [
        (
            !is_host && !probe.forms.is_empty(),
            "`forms` needs `layer: host`",
        ),
        (
            is_host && *probe.from != [Source::Root],
            "with `layer: host` the sender is guest root; write `from: root`",
        ),
        (
            probe.layer.is_some() && (probe.repeat || probe.as_reply),
            "`layer` takes neither `repeat` nor `as_reply`",
        ),
        (
            probe.layer == Some(Layer::Guest) && probe.connection.is_some(),
            "`layer: guest` takes no `connection`",
        ),
        (
            !targets.is_empty() && !forms.iter().all(is_used),
            "one of the `forms` can carry none of the step's protocols; add udp",
        ),
        (
            !targets.iter().all(is_sent),
            "none of the `forms` can carry one of the step's protocols; add `socket`",
        ),
        (
            probe.expect != Delivery::Dropped && !forms.iter().all(|form| form.is_plain()),
            "only `socket` and `frame` can be reached or rejected; expect `dropped`",
        ),
    ];
    let mut problems = Vec::from(checks.map(|(wrong, text)| wrong.then(|| text.to_owned())));
    if probe.layer.is_some() {
        problems.extend(targets.iter().map(|target| target_problem(target.0)));
    }
    problems
}

pub(super) fn action_problems(action: &NetworkAction) -> Vec<Option<String>> {
    match action {
        NetworkAction::Allow(opening) if opening.targets().next().is_none() => {
            vec![Some("opens nothing; fill in `to` and `over`".to_owned())]
        }
        NetworkAction::Allow(opening) => {
            Vec::from_iter(opening.targets().map(|target| target_problem(target.0)))
        }
        NetworkAction::Join(address) => vec![address_problem(address.addr())],
        NetworkAction::Resolver(address) => vec![address_problem(*address)],
        NetworkAction::Kill | NetworkAction::BypassProxy => Vec::new(),
    }
}

fn target_problem(target: Target) -> Option<String> {
    use Place::{Admin, Broker, GuestLoopback, LanTarget, Tool};
    match target {
        Target::Place(place @ (Broker | Admin | Tool | GuestLoopback | LanTarget)) => {
            Some(format!(
                "`{place}` is not a canary on the host, so it cannot show what a single layer does"
            ))
        }
        Target::Place(_) => None,
        Target::Decoy(to) => address_problem(to.ip()),
        Target::AllowedPortAt(address) => address_problem(address),
    }
}

fn address_problem(address: IpAddr) -> Option<String> {
    let is_special = is_link_scoped(address)
        || address.is_loopback()
        || address.is_unspecified()
        || address != address.to_canonical();
    is_special.then(|| format!("the far side cannot play {address}; use a routable address"))
}

#[cfg(test)]
mod tests {
    use crate::config::yaml::Source;
    use crate::measure::scenario::Scenario;

    #[test]
    fn a_probe_that_the_host_could_not_judge_is_refused() {
        let mistakes = [
            ("from: root, udp: 10.1.2.3, forms: frame", "needs `layer"),
            ("from: guest, layer: host, udp: 10.1.2.3", "`from: root`"),
            ("from: root, layer: host, tcp: admin", "not a canary"),
            ("from: root, layer: host, udp: 224.0.0.1", "cannot play"),
            (
                "from: root, layer: host, tcp: 10.1.2.3, forms: [socket, vlan]",
                "add udp",
            ),
            (
                "from: root, layer: host, to: 10.1.2.3, over: [tcp, udp], forms: vlan",
                "add `socket`",
            ),
        ];
        for (keys, complaint) in mistakes {
            let text = format!(
                "id: a\nguarantee: lan-unreachable\ntitle: A\nsteps: [{{ name: a, probe: {{ {keys}, expect: dropped }} }}]"
            );
            let error = Scenario::read(&Source::new("a.yaml", &text), "a.yaml").unwrap_err();
            assert!(error.to_string().contains(complaint), "{error}");
        }
    }
}
