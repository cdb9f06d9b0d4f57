//! Finds the addresses that a sandbox provides: its names for the host, its gateways and its name
//! servers.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};

use nix::net::if_::if_nametoindex;

/// Where Lima, slirp, pasta and Docker Desktop put the host.
const USER_MODE_HOSTS: [[u8; 4]; 4] = [
    [192, 168, 5, 2],
    [10, 0, 2, 2],
    [169, 254, 1, 2],
    [192, 168, 65, 254],
];

/// If this host is itself in such a network, a sandbox may inherit the name for the machine outside.
pub fn user_mode_hosts() -> Vec<IpAddr> {
    let (outer, all) = (host_aliases(), USER_MODE_HOSTS.map(IpAddr::from));
    Vec::from_iter(all.into_iter().filter(|address| !outer.contains(address)))
}

/// The addresses of names such as `host.docker.internal`. Only `/etc/hosts` is read, because a DNS
/// query could leave the lab.
pub fn host_aliases() -> Vec<IpAddr> {
    let is_alias = |name: &&str| name.starts_with("host.") && name.ends_with(".internal");
    addresses_in("/etc/hosts", |words| {
        let (address, names) = words.split_first()?;
        address.parse().ok().filter(|_| names.iter().any(is_alias))
    })
}

/// An IPv6 gateway is usually link-local, so its address names the interface.
pub fn gateways(port: u16) -> Vec<SocketAddr> {
    let mut found = addresses_in("/proc/net/route", |words| {
        let number = u32::from_str_radix(words.get(2)?, 16).ok()?;
        Some(SocketAddr::from((number.to_ne_bytes(), port)))
    });
    found.extend(addresses_in("/proc/net/ipv6_route", |words| {
        let number = u128::from_str_radix(words.get(4)?, 16).ok()?;
        let interface = if_nametoindex(*words.get(9)?).unwrap_or(0);
        Some(SocketAddr::V6(SocketAddrV6::new(
            number.into(),
            port,
            0,
            interface,
        )))
    }));
    found.retain(|address| !address.ip().is_unspecified());
    found
}

/// With no name server in its config, the C library asks the loopback address.
pub fn name_servers() -> Vec<IpAddr> {
    let mut found = addresses_in("/etc/resolv.conf", |words| match words {
        ["nameserver", address, ..] => address.parse().ok(),
        _ => None,
    });
    found.extend(
        found
            .is_empty()
            .then_some(IpAddr::from(Ipv4Addr::LOCALHOST)),
    );
    found
}

fn addresses_in<T: Ord>(file: &str, parse: impl Fn(&[&str]) -> Option<T>) -> Vec<T> {
    let text = fs::read(file).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let lines = text.lines().filter_map(|line| line.split('#').next());
    let parsed = lines.filter_map(|line| parse(&Vec::from_iter(line.split_whitespace())));
    Vec::from_iter(BTreeSet::from_iter(parsed))
}
