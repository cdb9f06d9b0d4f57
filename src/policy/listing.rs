//! The live firewall, as read from a guest.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::egress::{Aliases, DROP_ALL, boot_guard};
use super::nft::Ruleset;
use super::rule::{CHAIN, Family, Rule};

/// What the guest's programs printed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RawListing {
    /// From `iptables -S LEVER_EGRESS`. Empty if the chain cannot be listed.
    pub ipv4: String,
    /// From `ip6tables`, likewise.
    pub ipv6: String,
    /// From `nft -j list ruleset`.
    pub nft: String,
}

impl RawListing {
    pub fn drops_all_ipv4(&self) -> bool {
        self.ipv4.lines().last() == Some(&DROP_ALL.to_string())
    }
}

#[derive(Debug, Clone)]
pub struct Listing {
    v4: Option<Vec<String>>,
    v6: Option<Vec<String>>,
    pub nft: Ruleset,
}

#[derive(Debug, thiserror::Error)]
#[error("the guest's nftables listing cannot be read: {0}")]
pub struct ListingError(#[from] serde_json::Error);

impl Listing {
    pub fn parse(raw: &RawListing) -> Result<Self, ListingError> {
        Ok(Self {
            v4: chain(&raw.ipv4),
            v6: chain(&raw.ipv6),
            nft: Ruleset::parse(&raw.nft)?,
        })
    }

    /// The lines of Lever's chain, if iptables could list it.
    pub fn chain(&self, family: Family) -> Option<&[String]> {
        match family {
            Family::Ipv4 => self.v4.as_deref(),
            Family::Ipv6 => self.v6.as_deref(),
        }
    }

    /// Whether the chain ends by dropping everything, as the closed posture and the boot guard do.
    pub fn is_closed(&self, family: Family) -> bool {
        self.chain(family).and_then(<[String]>::last) == Some(&DROP_ALL.to_string())
    }

    pub fn is_guard(&self, family: Family) -> bool {
        self.chain(family).is_some_and(|lines| {
            lines
                .iter()
                .cloned()
                .eq(boot_guard(family).iter().map(Rule::to_string))
        })
    }

    /// The addresses that the live chains treat as the host's alias.
    pub fn aliases(&self) -> Option<Aliases> {
        let IpAddr::V4(v4) = self.alias(Family::Ipv4)? else {
            return None;
        };
        let v6 = match self.alias(Family::Ipv6) {
            Some(IpAddr::V6(v6)) => Some(v6),
            _ => None,
        };
        Some(Aliases { v4, v6 })
    }

    /// Recognises the alias by its rules: one that accepts a port, and one that drops all the others.
    pub(super) fn alias(&self, family: Family) -> Option<IpAddr> {
        let lines = self.chain(family)?;
        let has_drop_rule = |host: &&str| lines.contains(&format!("-A {CHAIN} -d {host} -j DROP"));
        let range: ipnet::IpNet = lines
            .iter()
            .filter_map(|line| port_accept(line))
            .find(has_drop_rule)?
            .parse()
            .ok()?;
        (range.prefix_len() == range.max_prefix_len()).then(|| range.addr())
    }
}

/// The destination of a line that accepts one TCP port.
pub(super) fn port_accept(line: &str) -> Option<&str> {
    match line.split(' ').collect::<Vec<_>>()[..] {
        [
            "-A",
            CHAIN,
            "-d",
            host,
            "-p",
            "tcp",
            "-m",
            "tcp",
            "--dport",
            _,
            "-j",
            "ACCEPT",
        ] => Some(host),
        _ => None,
    }
}

fn chain(text: &str) -> Option<Vec<String>> {
    let mut lines = text.lines();
    (lines.next()? == format!("-N {CHAIN}")).then(|| lines.map(str::to_owned).collect())
}
