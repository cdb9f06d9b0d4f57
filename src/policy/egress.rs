//! The egress policy: what a jail may reach, and the rules that enforce that.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

use super::rule::{Family, Match, Protocol, Rule, RuleAction};
use crate::policy::Posture;

const METADATA: Ipv4Net = v4([169, 254, 169, 254], 32);
const LOOPBACK_V4: Ipv4Net = v4([127, 0, 0, 0], 8);
pub(super) const LINK_LOCAL: Ipv4Net = v4([169, 254, 0, 0], 16);
pub(super) const PRIVATE_V4: [Ipv4Net; 10] = [
    v4([0, 0, 0, 0], 8),
    v4([10, 0, 0, 0], 8),
    v4([100, 64, 0, 0], 10),
    // Azure's endpoint on the host of a VM. It is a public address, and serves the VM's settings.
    v4([168, 63, 129, 16], 32),
    LINK_LOCAL,
    v4([172, 16, 0, 0], 12),
    // Reserved for protocols. A host that uses 464XLAT has an address here.
    v4([192, 0, 0, 0], 24),
    v4([192, 168, 0, 0], 16),
    v4([198, 18, 0, 0], 15),
    // Reserved, and used as private by some clouds. Its last address is broadcast.
    v4([240, 0, 0, 0], 4),
];
pub(super) const MULTICAST_V4: Ipv4Net = v4([224, 0, 0, 0], 4);
pub(super) const PRIVATE_V6: [Ipv6Net; 6] = [
    v6([0xfc00, 0, 0], 7),
    v6([0xfe80, 0, 0], 10),
    // QEMU's user network sends this range to the host's `::1`.
    v6([0xfec0, 0, 0], 10),
    v6([0xff00, 0, 0], 8),
    // NAT64 for local use, and IPv4-mapped addresses on the wire.
    v6([0x64, 0xff9b, 1], 48),
    Ipv6Net::new_assert(Ipv6Addr::new(0, 0, 0, 0, 0, 0xffff, 0, 0), 96),
];
pub(super) const NAT64: Ipv6Net = v6([0x64, 0xff9b, 0], 96);
/// Router and neighbour solicitations, neighbour advertisements and the multicast reports that
/// they need. Only a raw socket can send these, so an agent cannot.
const NEIGHBOUR_DISCOVERY: [u8; 4] = [133, 135, 136, 143];

/// Everything that the rules depend on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub posture: Posture,
    pub aliases: Aliases,
    /// TCP ports of the host's loopback.
    pub ports: Vec<u16>,
    /// Where the guest's DNS queries go. Used only in the open posture.
    pub resolvers: Vec<Endpoint>,
    /// The networks that the host is attached to.
    pub on_link: Vec<IpNet>,
    /// The ranges in `deny_hosts`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub denied: Vec<IpNet>,
}

/// The addresses at which the guest finds the host's loopback.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Aliases {
    pub v4: Ipv4Addr,
    pub v6: Option<Ipv6Addr>,
}

impl Aliases {
    pub fn get(&self, family: Family) -> Option<IpAddr> {
        match family {
            Family::Ipv4 => Some(self.v4.into()),
            Family::Ipv6 => self.v6.map(IpAddr::from),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = IpAddr> {
        [Family::Ipv4, Family::Ipv6]
            .into_iter()
            .filter_map(|family| self.get(family))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: IpAddr,
    pub protocol: Protocol,
    /// Zero for ICMP.
    pub port: u16,
}

impl Policy {
    /// The chain of one family, in order.
    pub fn rules(&self, family: Family) -> Vec<Rule> {
        let closed = self.posture == Posture::Closed;
        let mut rules = base_rules(family, closed);
        let alias = self.aliases.get(family);
        if let Some(alias) = alias {
            rules.extend(
                self.ports
                    .iter()
                    .map(|&port| accept_port(alias, Protocol::Tcp, port)),
            );
        }
        if !closed {
            let resolvers = self
                .resolvers
                .iter()
                .filter(|resolver| Family::of(resolver.address) == family);
            rules.extend(resolvers.map(|to| accept_port(to.address, to.protocol, to.port)));
        }
        rules.extend(alias.map(|alias| refuse(alias.into(), RuleAction::Drop)));
        if family == Family::Ipv4 {
            rules.push(accept(Match::RejectNotice));
        }
        for range in self.dropped(family).into_iter().chain([loopback(family)]) {
            if range == LINK_LOCAL.into() {
                rules.push(refuse(METADATA.into(), RuleAction::Reject));
            }
            rules.push(refuse(range, RuleAction::Drop));
        }
        rules.extend(closed.then_some(DROP_ALL));
        rules
    }

    /// The rule that decides a new flow from an unprivileged process to another machine.
    /// If no rule matches, the packet is allowed out.
    pub fn decide(&self, to: Endpoint) -> Option<Rule> {
        let rules = self.rules(Family::of(to.address));
        rules.into_iter().find(|rule| rule.decides(to))
    }

    fn dropped(&self, family: Family) -> Vec<IpNet> {
        let mut lans: Vec<IpNet> = PRIVATE_V4.into_iter().map(IpNet::from).collect();
        lans.extend(PRIVATE_V6.map(IpNet::from));
        for prefix in self.on_link.iter().chain(&self.denied) {
            if !lans.iter().any(|range| range.contains(prefix)) {
                lans.push(prefix.trunc());
            }
        }
        let lans_v4 = lans.iter().filter_map(|range| match range {
            IpNet::V4(range) => Some(*range),
            IpNet::V6(_) => None,
        });
        match family {
            Family::Ipv4 => lans_v4.chain([MULTICAST_V4]).map(IpNet::from).collect(),
            Family::Ipv6 => {
                let translated = lans_v4.chain([LOOPBACK_V4, MULTICAST_V4]).map(behind_nat64);
                lans.iter()
                    .copied()
                    .filter(|range| range.addr().is_ipv6())
                    .chain(translated)
                    .collect()
            }
        }
    }
}

/// Whether an address means something on one link only, so that a sender has to name the link.
pub fn is_link_scoped(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_multicast() || address.is_broadcast(),
        IpAddr::V6(address) => address.is_multicast() || address.is_unicast_link_local(),
    }
}

/// The boot guard: the chain that a guest boots with. It blocks all egress until a bring-up
/// commits a policy.
pub fn boot_guard(family: Family) -> Vec<Rule> {
    let mut rules = base_rules(family, true);
    rules.push(DROP_ALL);
    rules
}

pub(super) const DROP_ALL: Rule = Rule {
    to: None,
    when: Match::Any,
    target: RuleAction::Drop,
};

/// What the guest needs in order to work at all: loopback, SSH replies, DHCP and neighbour discovery.
fn base_rules(family: Family, closed: bool) -> Vec<Rule> {
    let mut rules = vec![Rule {
        to: (!closed).then_some(loopback(family)),
        ..accept(Match::Loopback)
    }];
    rules.extend((family == Family::Ipv4).then_some(accept(Match::SshReplies)));
    rules.push(accept(Match::Dhcp(family)));
    if family == Family::Ipv6 {
        rules.extend(NEIGHBOUR_DISCOVERY.map(|kind| accept(Match::Icmp6(kind))));
    }
    rules
}

/// The rules must cover loopback addresses too. A socket that is bound to the guest's network link
/// sends packets for them out of the guest, and they then reach the host's loopback.
fn loopback(family: Family) -> IpNet {
    match family {
        Family::Ipv4 => LOOPBACK_V4.into(),
        Family::Ipv6 => IpAddr::from(Ipv6Addr::LOCALHOST).into(),
    }
}

fn accept(when: Match) -> Rule {
    Rule {
        to: None,
        when,
        target: RuleAction::Accept,
    }
}

fn accept_port(address: IpAddr, protocol: Protocol, port: u16) -> Rule {
    Rule {
        to: Some(address.into()),
        when: Match::Port(protocol, port),
        target: RuleAction::Accept,
    }
}

fn refuse(range: IpNet, target: RuleAction) -> Rule {
    Rule {
        to: Some(range),
        when: Match::Any,
        target,
    }
}

fn behind_nat64(range: Ipv4Net) -> IpNet {
    let address = Ipv6Addr::from_bits(NAT64.addr().to_bits() | u128::from(range.addr().to_bits()));
    Ipv6Net::new_assert(address, NAT64.prefix_len() + range.prefix_len()).into()
}

pub(super) const fn v4([a, b, c, d]: [u8; 4], length: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), length)
}

pub(super) const fn v6([a, b, c]: [u16; 3], length: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, c, 0, 0, 0, 0, 0), length)
}
