//! The networks that the host is attached to.

use std::net::IpAddr;

use anyhow::{Context, Result};
use if_addrs::IfAddr;
use ipnet::IpNet;

/// An address of the host's, with the length of its network's prefix.
pub type HostAddress = IpNet;

/// The host's addresses, except loopback and IPv6 link-local ones.
pub fn host_addresses() -> Result<Vec<HostAddress>> {
    let interfaces =
        if_addrs::get_if_addrs().context("cannot list the host's network interfaces")?;
    let addresses = interfaces
        .iter()
        .filter_map(|interface| match &interface.addr {
            IfAddr::V4(own) => IpNet::new(own.ip.into(), own.prefixlen).ok(),
            IfAddr::V6(own) => IpNet::new(own.ip.into(), own.prefixlen).ok(),
        });
    let link_local =
        |address| matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
    let mut addresses: Vec<_> = addresses
        .filter(|own| !own.addr().is_loopback() && !link_local(own.addr()))
        .collect();
    addresses.sort();
    Ok(addresses)
}

pub fn on_link() -> Result<Vec<IpNet>> {
    let mut prefixes: Vec<_> = host_addresses()?.into_iter().map(network).collect();
    prefixes.sort();
    prefixes.dedup();
    Ok(prefixes)
}

/// The LAN that an address is on. DHCPv6 gives a host a /128 although its neighbours share a /64, so
/// an IPv6 prefix is widened to that. A prefix of length 0 belongs to a tunnel, and is not a LAN.
fn network(address: HostAddress) -> IpNet {
    let length = match (address, address.prefix_len()) {
        (_, 0) => address.max_prefix_len(),
        (IpNet::V6(_), length) => length.min(64),
        (IpNet::V4(_), length) => length,
    };
    IpNet::new_assert(address.addr(), length).trunc()
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_address_stands_for_its_lan() {
        let network = |address: &str| super::network(address.parse().unwrap()).to_string();
        assert_eq!(network("203.0.113.7/24"), "203.0.113.0/24");
        assert_eq!(network("2001:db8::7/128"), "2001:db8::/64");
        assert_eq!(network("203.0.113.7/0"), "203.0.113.7/32");
    }
}
