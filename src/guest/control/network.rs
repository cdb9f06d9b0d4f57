//! Describing the guest's network to the runner.

use std::net::IpAddr;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{COMMAND_LIMIT, command, read_or_empty};
use crate::protocol::control::{DescribeNetwork, NetworkFacts};

/// The uid map of a process that is in no user namespace.
const IDENTITY_MAP: [&str; 3] = ["0", "0", "4294967295"];

pub fn describe(_: DescribeNetwork) -> Result<NetworkFacts> {
    let batch = command("ip").args(["-json", "-batch", "-"]);
    let mut listings = batch
        .input("address show\nroute show table all\n")
        .run(COMMAND_LIMIT)?;
    listings += &command("ip")
        .args(["-6", "-json", "route", "show", "default"])
        .run(COMMAND_LIMIT)?;
    let resolv_confs = [
        "/run/systemd/resolve/resolv.conf",
        super::resolver::REPLACED_RESOLV_CONF,
        "/etc/resolv.conf",
    ]
    .map(read_or_empty);
    parse(
        &listings,
        &read_or_empty("/proc/self/uid_map"),
        &resolv_confs.join("\n"),
    )
}

/// `listings` holds three JSON lists: the links, all routes, and the IPv6 default routes.
fn parse(listings: &str, uid_map: &str, resolv_conf: &str) -> Result<NetworkFacts> {
    let mut lists = serde_json::Deserializer::from_str(listings).into_iter::<Vec<Value>>();
    let mut next_list = || {
        lists
            .next()
            .and_then(Result::ok)
            .context("the guest's `ip` printed no list")
    };
    let (links, routes, routes_v6) = (next_list()?, next_list()?, next_list()?);
    let own = links
        .iter()
        .filter_map(|link| link["addr_info"].as_array())
        .flatten();
    let gateways = routes
        .iter()
        .chain(&routes_v6)
        .map(|route| &route["gateway"]);
    let addresses = own.map(|address| &address["local"]).chain(gateways);
    let name_server = |line: &str| {
        line.strip_prefix("nameserver ")?
            .trim()
            .parse::<IpAddr>()
            .ok()
    };
    Ok(NetworkFacts {
        addresses_in_use: addresses
            .filter_map(|address| address.as_str()?.parse().ok())
            .collect(),
        has_ipv6_route: !routes_v6.is_empty(),
        is_user_namespace: !uid_map.split_whitespace().eq(IDENTITY_MAP),
        name_servers: resolv_conf.lines().filter_map(name_server).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_namespace_and_a_missing_ipv6_route_are_detected() {
        let listings = r#"[{"addr_info":[{"local":"192.168.5.15"}]}]
[{"dst":"default","gateway":"192.168.5.2"},{"dst":"192.168.5.0/24"}]
[]"#;
        let facts = parse(listings, "0 0 200000\n", "# note\nnameserver 192.168.5.3\n").unwrap();
        let address = |last| IpAddr::from([192, 168, 5, last]);
        assert_eq!(facts.addresses_in_use, [address(15), address(2)]);
        assert_eq!(facts.name_servers, [address(3)]);
        assert!(facts.is_user_namespace && !facts.has_ipv6_route);
        assert!(
            !parse(listings, "   0    0 4294967295\n", "")
                .unwrap()
                .is_user_namespace
        );
        assert!(parse("[]\n[]", "", "").is_err());
    }
}
