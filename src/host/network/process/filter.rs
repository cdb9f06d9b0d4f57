//! Decides what the host dials for each destination that the guest names. This does no I/O.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use super::wire::{GATEWAY_V4, GATEWAY_V6, NAME_SERVER};
use crate::host::network::messages::HostRules;
use crate::policy::{Aliases, Endpoint, Family, Policy, Protocol, Rule, RuleAction};

pub const DNS_PORT: u16 = 53;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decision {
    Dial(Route),
    Drop,
    Reject,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Direct(SocketAddr),
    /// The host's own name servers, whichever they are at the time.
    NameServers,
}

pub struct Filter {
    pub rules: HostRules,
    pub on_link: Vec<IpNet>,
    chain_v4: Vec<Rule>,
    chain_v6: Vec<Rule>,
}

impl Filter {
    pub fn new(rules: HostRules, on_link: Vec<IpNet>) -> Self {
        let resolver = |protocol| Endpoint {
            address: NAME_SERVER.into(),
            protocol,
            port: DNS_PORT,
        };
        let policy = Policy {
            posture: rules.posture,
            aliases: Aliases {
                v4: GATEWAY_V4,
                v6: Some(GATEWAY_V6),
            },
            ports: rules.ports.clone(),
            resolvers: [Protocol::Udp, Protocol::Tcp].map(resolver).into(),
            on_link,
            denied: rules.denied.clone(),
        };
        Self {
            rules,
            chain_v4: policy.rules(Family::Ipv4),
            chain_v6: policy.rules(Family::Ipv6),
            on_link: policy.on_link,
        }
    }

    pub fn decide(&self, to: Endpoint) -> Decision {
        let chain = match to.address {
            IpAddr::V4(_) => &self.chain_v4,
            IpAddr::V6(_) => &self.chain_v6,
        };
        let deciding = chain.iter().find(|rule| rule.decides(to));
        let action = match deciding {
            Some(rule) if !self.rules.exceptions.contains(&to) => rule.target,
            _ => RuleAction::Accept,
        };
        match action {
            RuleAction::Accept => route(to).map_or(Decision::Drop, Decision::Dial),
            RuleAction::Drop => Decision::Drop,
            RuleAction::Reject => Decision::Reject,
        }
    }
}

/// Only the gateway's addresses and the name server are translated. Returns `None` for an address
/// that the host's kernel would deliver to some other place than the one that the policy judged:
/// it takes `::` for its own loopback, and a mapped address for an IPv4 one.
fn route(to: Endpoint) -> Option<Route> {
    let address = match to.address {
        IpAddr::V4(NAME_SERVER) if to.port == DNS_PORT => return Some(Route::NameServers),
        IpAddr::V4(GATEWAY_V4) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(GATEWAY_V6) => Ipv6Addr::LOCALHOST.into(),
        IpAddr::V4(Ipv4Addr::BROADCAST) => return None,
        address if address.is_unspecified() || address.is_multicast() => return None,
        address if address != address.to_canonical() => return None,
        address => address,
    };
    Some(Route::Direct((address, to.port).into()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Posture;

    fn filter(posture: Posture) -> Filter {
        let rules = HostRules {
            posture,
            ports: vec![8443],
            denied: Vec::new(),
            exceptions: Vec::new(),
        };
        Filter::new(rules, vec!["203.0.113.0/25".parse().unwrap()])
    }

    fn decide(filter: &Filter, protocol: Protocol, to: &str) -> Decision {
        let to: SocketAddr = to.parse().unwrap();
        filter.decide(Endpoint {
            address: to.ip(),
            protocol,
            port: to.port(),
        })
    }

    fn direct(to: &str) -> Decision {
        Decision::Dial(Route::Direct(to.parse().unwrap()))
    }

    #[test]
    fn only_an_allowed_tcp_port_of_the_gateway_leads_to_the_hosts_loopback() {
        for filter in [Posture::Open, Posture::Closed].map(filter) {
            let tcp = |to| decide(&filter, Protocol::Tcp, to);
            assert_eq!(tcp("10.0.2.2:8443"), direct("127.0.0.1:8443"));
            assert_eq!(tcp("[fec0::2]:8443"), direct("[::1]:8443"));
            assert_eq!(
                decide(&filter, Protocol::Udp, "10.0.2.2:8443"),
                Decision::Drop
            );
            for to in [
                "10.0.2.2:8444",
                "10.0.2.3:8443",
                "127.0.0.1:8443",
                "0.0.0.0:8443",
                "255.255.255.255:8443",
                "203.0.113.9:8443",
                "[::]:8443",
                "[::1]:8443",
                "[::ffff:127.0.0.1]:8443",
                "[::ffff:198.51.100.7]:8443",
            ] {
                assert_eq!(tcp(to), Decision::Drop, "{to}");
            }
            assert_eq!(tcp("169.254.169.254:80"), Decision::Reject);
            assert_eq!(tcp("169.254.169.253:80"), Decision::Drop);
        }
    }

    #[test]
    fn only_an_open_jail_has_the_internet_and_dns() {
        let [open, closed] = [Posture::Open, Posture::Closed].map(filter);
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            for (to, allowed) in [
                ("203.0.113.200:443", direct("203.0.113.200:443")),
                ("10.0.2.3:53", Decision::Dial(Route::NameServers)),
            ] {
                assert_eq!(decide(&open, protocol, to), allowed);
                assert_eq!(decide(&closed, protocol, to), Decision::Drop);
            }
        }
    }
}
