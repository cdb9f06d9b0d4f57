//! Sorts the addresses that a name can resolve to.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use super::egress::{LINK_LOCAL, MULTICAST_V4, NAT64, PRIVATE_V4, PRIVATE_V6, v4, v6};

/// Clouds' metadata services, and addresses that are no single server.
const FORBIDDEN: [IpNet; 12] = [
    IpNet::V4(LINK_LOCAL),
    IpNet::V4(MULTICAST_V4),
    IpNet::V4(v4([0, 0, 0, 0], 8)),
    IpNet::V4(v4([255, 255, 255, 255], 32)),
    // The metadata services of Azure, Alibaba and Oracle.
    IpNet::V4(v4([168, 63, 129, 16], 32)),
    IpNet::V4(v4([100, 100, 100, 200], 32)),
    IpNet::V4(v4([192, 0, 0, 192], 32)),
    // Those of AWS and Google, over IPv6.
    IpNet::V6(v6([0xfd00, 0xec2, 0], 32)),
    IpNet::V6(v6([0xfd20, 0xce, 0], 64)),
    IpNet::V6(v6([0xfe80, 0, 0], 10)),
    IpNet::V6(v6([0xff00, 0, 0], 8)),
    // A local NAT64 prefix may put the IPv4 address at any of several offsets.
    IpNet::V6(v6([0x64, 0xff9b, 1], 48)),
];
const SIX_TO_FOUR: u16 = 0x2002;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AddressClass {
    Public,
    /// The host itself, or a network of the user's.
    Private,
    /// No entry can allow this.
    Forbidden,
}

impl AddressClass {
    /// `on_link` are the networks that the host is attached to.
    pub fn of(address: IpAddr, on_link: &[IpNet]) -> Self {
        let inner = embedded_ipv4(address).map_or(address, IpAddr::V4);
        let holds = |range: &IpNet| range.contains(&address) || range.contains(&inner);
        let mut private = PRIVATE_V4
            .map(IpNet::V4)
            .into_iter()
            .chain(PRIVATE_V6.map(IpNet::V6));
        if FORBIDDEN.iter().any(holds) {
            Self::Forbidden
        } else if inner.is_loopback() || private.any(|own| holds(&own)) || on_link.iter().any(holds)
        {
            Self::Private
        } else {
            Self::Public
        }
    }
}

/// The IPv4 address that an IPv6 one stands for: mapped, compatible, behind NAT64 or by 6to4.
pub(super) fn embedded_ipv4(address: IpAddr) -> Option<Ipv4Addr> {
    match address {
        IpAddr::V4(_) => None,
        IpAddr::V6(address) if address.is_loopback() => None,
        IpAddr::V6(address) if NAT64.contains(&address) => Some((address.to_bits() as u32).into()),
        IpAddr::V6(address) if address.segments()[0] == SIX_TO_FOUR => {
            Some(((address.to_bits() >> 80) as u32).into())
        }
        IpAddr::V6(address) => address.to_ipv4(),
    }
}
