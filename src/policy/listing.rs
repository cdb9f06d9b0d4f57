//! The live firewall, as read from a guest.

use std::net::IpAddr;

use super::egress::{Aliases, DROP_ALL, guard};
use super::nft::Ruleset;
use super::rule::{CHAIN, Family, Rule};
use crate::util::text::section;

/// Prints what [`Listing::parse`] reads. A chain that cannot be listed leaves its section empty.
/// Starting a program is slow under emulation, so `nft` runs beside the other two.
pub const LISTING_SCRIPT: &str = r#"
{
    echo @@ipv4; iptables -S LEVER_EGRESS 2>/dev/null || true
    echo @@ipv6; ip6tables -S LEVER_EGRESS 2>/dev/null || true
} &
ruleset=$(nft -j list ruleset)
wait $!
printf '@@nft\n%s\n@@end\n' "$ruleset"
"#;

#[derive(Debug, Clone)]
pub struct Listing {
    v4: Option<Vec<String>>,
    v6: Option<Vec<String>>,
    pub nft: Ruleset,
}

#[derive(Debug, thiserror::Error)]
pub enum ListingError {
    #[error("the guest's firewall listing has no `{0}` part")]
    Incomplete(&'static str),
    #[error("the guest's nftables listing cannot be read: {0}")]
    Nft(#[from] serde_json::Error),
}

impl Listing {
    pub fn parse(text: &str) -> Result<Self, ListingError> {
        let part = |name| section(text, name).ok_or(ListingError::Incomplete(name));
        part("end")?;
        Ok(Self {
            v4: chain(part("ipv4")?),
            v6: chain(part("ipv6")?),
            nft: Ruleset::parse(part("nft")?)?,
        })
    }

    /// The lines of Lever's chain, if iptables could list it.
    pub fn chain(&self, family: Family) -> Option<&[String]> {
        match family {
            Family::Ipv4 => self.v4.as_deref(),
            Family::Ipv6 => self.v6.as_deref(),
        }
    }

    /// Whether the chain ends by dropping everything, as the closed posture and the guard do.
    pub fn is_closed(&self, family: Family) -> bool {
        self.chain(family).and_then(<[String]>::last) == Some(&DROP_ALL.to_string())
    }

    pub fn is_guard(&self, family: Family) -> bool {
        self.chain(family).is_some_and(|lines| {
            lines
                .iter()
                .cloned()
                .eq(guard(family).iter().map(Rule::to_string))
        })
    }

    /// The aliases that the live chains name, each from its own family.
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

    /// An alias is an address with an accepted port, and a DROP for the rest of it.
    pub(super) fn alias(&self, family: Family) -> Option<IpAddr> {
        let lines = self.chain(family)?;
        let clamped = |host: &&str| lines.contains(&format!("-A {CHAIN} -d {host} -j DROP"));
        let range: ipnet::IpNet = lines
            .iter()
            .filter_map(|line| port_accept(line))
            .find(clamped)?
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
