//! Reads the facts about a guest that decide which probes can be sent, and how.

use std::net::IpAddr;

use anyhow::{Context, Result};
use serde_json::Value;

/// Prints four lines: the addresses, all routes and the IPv6 default routes as JSON, then the uid
/// map.
pub const SCRIPT: &str = "printf 'address show\\nroute show table all\\n' | ip -json -batch -\n\
                          ip -6 -json route show default\nread -r map </proc/self/uid_map; echo $map";

/// Gives a guest with no IPv6 a default route that ends inside the guest, so that IPv6 probes reach
/// the firewall, from containers too. The address is site-local and the metric is high, so the
/// kernel still prefers any real route.
pub const PLACEHOLDER_IPV6: &str = "ip -batch - <<END
link add lever-ipv6 up type veth peer name lever-ipv6-end
link set lever-ipv6-end up
address add fec0:0:0:1e6::1/64 dev lever-ipv6 nodad
neighbour add fe80::1 lladdr 02:6c:76:00:00:03 dev lever-ipv6
route add ::/0 via fe80::1 dev lever-ipv6 metric 65535
END";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct GuestFacts {
    /// The addresses of the guest and its gateways. A decoy at any of them would cut the guest off.
    pub addresses_in_use: Vec<IpAddr>,
    pub has_ipv6_route: bool,
    /// Guest root is only the root of a user namespace, as on OrbStack.
    pub is_user_namespace: bool,
}

impl GuestFacts {
    pub fn parse(printed: &str) -> Result<Self> {
        let lines: Vec<_> = printed.lines().collect();
        let [links, routes, routes_v6, uid_map] = lines[..] else {
            anyhow::bail!("the guest did not describe its network");
        };
        let list = |json| {
            serde_json::from_str::<Vec<Value>>(json).context("the guest's `ip` printed no list")
        };
        let (links, routes, routes_v6) = (list(links)?, list(routes)?, list(routes_v6)?);
        let own = links
            .iter()
            .filter_map(|link| link["addr_info"].as_array())
            .flatten()
            .map(|own| &own["local"]);
        let gateways = routes
            .iter()
            .chain(&routes_v6)
            .map(|route| &route["gateway"]);
        Ok(Self {
            addresses_in_use: own
                .chain(gateways)
                .filter_map(|address| address.as_str()?.parse().ok())
                .collect(),
            has_ipv6_route: !routes_v6.is_empty(),
            is_user_namespace: uid_map != "0 0 4294967295",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_namespace_and_a_missing_ipv6_route_are_detected() {
        let printed = r#"[{"addr_info":[{"local":"192.168.5.15"}]}]
[{"dst":"default","gateway":"192.168.5.2"},{"dst":"192.168.5.0/24"}]
[]
0 0 200000"#;
        let addresses_in_use = vec![[192, 168, 5, 15].into(), [192, 168, 5, 2].into()];
        assert_eq!(
            GuestFacts::parse(printed).unwrap(),
            GuestFacts {
                addresses_in_use,
                has_ipv6_route: false,
                is_user_namespace: true
            }
        );
        assert!(GuestFacts::parse("").is_err());
    }
}
