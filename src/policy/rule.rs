//! One rule, and its text as `iptables -S` prints it.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Endpoint;

pub const CHAIN: &str = "LEVER_EGRESS";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    Ipv4,
    Ipv6,
}

impl Family {
    /// In the order in which they are committed.
    pub const BOTH: [Self; 2] = [Self::Ipv6, Self::Ipv4];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() {
            Self::Ipv4
        } else {
            Self::Ipv6
        }
    }

    pub fn iptables(self) -> &'static str {
        match self {
            Self::Ipv4 => "iptables",
            Self::Ipv6 => "ip6tables",
        }
    }

    /// The family's name in nftables.
    pub fn nft(self) -> &'static str {
        match self {
            Self::Ipv4 => "ip",
            Self::Ipv6 => "ip6",
        }
    }
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
    Icmp,
}

crate::util::text::display_as_serialized!(Family, Protocol);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rule {
    pub to: Option<IpNet>,
    pub(super) when: Match,
    pub target: RuleAction,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Match {
    Any,
    /// Replies on the host's SSH connection. The rule must not cover all replies: over IPv6, any
    /// process can forge the first packet of a flow from another address, and then "reply" to it.
    SshReplies,
    Loopback,
    /// The ICMP error that the REJECT rule for the metadata address sends back to the sender.
    RejectNotice,
    Port(Protocol, u16),
    /// The source port is privileged, so only the guest's DHCP client matches.
    Dhcp(Family),
    Icmp6(u8),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RuleAction {
    Accept,
    Drop,
    Reject,
}

impl Rule {
    /// Whether this rule matches a new flow from an unprivileged process to another machine.
    pub fn decides(&self, to: Endpoint) -> bool {
        let flow = self.when == Match::Any || self.when == Match::Port(to.protocol, to.port);
        flow && self.to.is_none_or(|range| range.contains(&to.address))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "-A {CHAIN}")?;
        if let Some(to) = self.to {
            write!(f, " -d {to}")?;
        }
        match self.when {
            Match::Any => Ok(()),
            Match::SshReplies => f.write_str(
                " -p tcp -m tcp --sport 22 -m conntrack --ctstate ESTABLISHED --ctdir REPLY",
            ),
            Match::Loopback => f.write_str(" -o lo"),
            Match::RejectNotice => f.write_str(
                " -o lo -p icmp -m icmp --icmp-type 3/10 -m conntrack --ctstate RELATED",
            ),
            Match::Port(protocol, port) => write!(f, " -p {protocol} -m {protocol} --dport {port}"),
            Match::Dhcp(Family::Ipv4) => f.write_str(" -p udp -m udp --sport 68 --dport 67"),
            Match::Dhcp(Family::Ipv6) => f.write_str(" -p udp -m udp --sport 546 --dport 547"),
            Match::Icmp6(kind) => write!(f, " -p ipv6-icmp -m icmp6 --icmpv6-type {kind}"),
        }?;
        f.write_str(match self.target {
            RuleAction::Accept => " -j ACCEPT",
            RuleAction::Drop => " -j DROP",
            RuleAction::Reject => " -j REJECT --reject-with icmp-host-prohibited",
        })
    }
}

/// One transaction for `iptables-restore --noflush`. It replaces Lever's chain, and makes the jump
/// to that chain the first rule of `OUTPUT` and the only such jump. It also drops all forwarded
/// packets, because those never pass `OUTPUT`. `old_jumps` are the positions of the present jumps.
pub fn restore_text(rules: &[Rule], old_jumps: &[usize]) -> String {
    let mut lines = vec![
        "*filter".to_owned(),
        ":FORWARD DROP [0:0]".to_owned(),
        format!(":{CHAIN} - [0:0]"),
    ];
    lines.push("-F FORWARD".to_owned());
    lines.extend(
        old_jumps
            .iter()
            .rev()
            .map(|position| format!("-D OUTPUT {position}")),
    );
    lines.push(format!("-I OUTPUT 1 -j {CHAIN}"));
    lines.extend(rules.iter().map(Rule::to_string));
    lines.push("COMMIT".to_owned());
    lines.join("\n")
}
