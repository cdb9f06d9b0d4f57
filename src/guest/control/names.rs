//! Name resolution in the guest: the host's alias, and the name servers.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Result;

use super::{COMMAND_LIMIT, command, read_or_empty};
use crate::policy::{Aliases, Endpoint, Protocol};
use crate::protocol::control::{PinAlias, ResolverSource};

const HOSTS: &str = "/etc/hosts";
/// Ends each line that Lever adds to `/etc/hosts`.
const PINNED: &str = "# while the jail is closed";
const LOOKUP_LIMIT: Duration = Duration::from_secs(120);
const DNS_PORT: u16 = 53;

/// Looks in `/etc/hosts`, and then in DNS if `has_dns`.
pub fn resolve_alias(name: &str, has_dns: bool) -> Option<Aliases> {
    let hosts = read_or_empty(HOSTS);
    let names_it = |line: &&str| line.split_whitespace().skip(1).any(|word| word == name);
    let mut found = Vec::from_iter(hosts.lines().filter(names_it).map(str::to_owned));
    if found.is_empty() && has_dns {
        let look_up = |database| {
            command("getent")
                .args([database, name])
                .run(LOOKUP_LIMIT)
                .ok()
        };
        found.extend(["ahostsv4", "ahostsv6"].into_iter().map_while(look_up));
    }
    first_addresses(&found.join("\n"))
}

/// The first address of each family, from lines that start with an address.
fn first_addresses(text: &str) -> Option<Aliases> {
    let address = |line: &str| line.split_whitespace().next()?.parse::<IpAddr>().ok();
    let (mut v4, mut v6) = (None, None);
    for address in text.lines().filter_map(address) {
        match address.to_canonical() {
            IpAddr::V4(address) => v4 = v4.or(Some(address)),
            IpAddr::V6(address) => v6 = v6.or(Some(address)),
        }
    }
    Some(Aliases { v4: v4?, v6 })
}

/// Writes in place, because a backend may have mounted `/etc/hosts` from elsewhere.
pub fn pin_alias(PinAlias { name, addresses }: PinAlias) -> Result<()> {
    let hosts = fs::read_to_string(HOSTS)?;
    let others = hosts.lines().filter(|line| !line.ends_with(PINNED));
    let mut text = String::from_iter(others.map(|line| format!("{line}\n")));
    text.extend(
        addresses
            .iter()
            .map(|address| format!("{address} {name} {PINNED}\n")),
    );
    Ok(fs::write(HOSTS, text)?)
}

pub fn resolvers(source: ResolverSource) -> Result<Vec<Endpoint>> {
    let address = match source {
        ResolverSource::Fixed(address) => address,
        ResolverSource::LimaRedirects(host) => {
            // A guest that is not yet provisioned may have neither the chain nor iptables.
            let rules = command("iptables")
                .args(["-t", "nat", "-S", "LIMADNS"])
                .run(COMMAND_LIMIT);
            return Ok(redirects_to(host, &rules.unwrap_or_default()));
        }
    };
    let over = |protocol| Endpoint {
        address,
        protocol,
        port: DNS_PORT,
    };
    Ok([Protocol::Udp, Protocol::Tcp].map(over).into())
}

/// The destinations on `host` of the DNAT rules in an `iptables -S` listing.
fn redirects_to(host: IpAddr, rules: &str) -> Vec<Endpoint> {
    let destination = |rule: &str| {
        let (matches, to) = rule.split_once(" -j DNAT --to-destination ")?;
        let to = to.parse::<SocketAddr>().ok().filter(|to| to.ip() == host)?;
        let protocol = match matches.split_once(" -p ")?.1.split(' ').next()? {
            "udp" => Protocol::Udp,
            "tcp" => Protocol::Tcp,
            _ => return None,
        };
        Some(Endpoint {
            address: host,
            protocol,
            port: to.port(),
        })
    };
    rules.lines().filter_map(destination).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapped_address_is_not_an_ipv6_alias() {
        let found = first_addresses("192.168.5.2 STREAM host\n::ffff:192.168.5.2 STREAM host");
        assert_eq!(
            found,
            Some(Aliases {
                v4: [192, 168, 5, 2].into(),
                v6: None
            })
        );
    }

    #[test]
    fn only_redirects_to_the_host_count_as_resolvers() {
        let rules = "-N LIMADNS
-A LIMADNS -d 192.168.5.3/32 -p udp -m udp --dport 53 -j DNAT --to-destination 192.168.5.2:40001
-A LIMADNS -d 192.168.5.3/32 -p tcp -m tcp --dport 53 -j DNAT --to-destination 192.168.5.20:22";
        let address = [192, 168, 5, 2].into();
        let expected = Endpoint {
            address,
            protocol: Protocol::Udp,
            port: 40001,
        };
        assert_eq!(redirects_to(address, rules), [expected]);
    }
}
