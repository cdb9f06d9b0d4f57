//! The bytes on the guest's link. Nothing here does I/O, so all of it can be fuzzed.
//!
//! The addresses are those of QEMU's user network, which older disks and users' scripts expect.

pub mod build;
pub mod parse;
pub mod queue;
pub mod services;
pub mod tcp;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smoltcp::wire::EthernetAddress;

/// Large, so that a guest handles few packets, and has no need to fragment any.
pub const MTU: usize = 65_520;
pub const GUEST_MAC: EthernetAddress = EthernetAddress([0x52, 0x54, 0, 0x12, 0x34, 0x56]);
pub const GATEWAY_MAC: EthernetAddress = EthernetAddress([0x52, 0x55, 10, 0, 2, 2]);
pub const GUEST_V4: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
pub const GATEWAY_V4: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);
/// The guest makes its own IPv6 address in this /64.
pub const PREFIX_V6: Ipv6Addr = Ipv6Addr::new(0xfec0, 0, 0, 0, 0, 0, 0, 0);
pub const GATEWAY_V6: Ipv6Addr = Ipv6Addr::new(0xfec0, 0, 0, 0, 0, 0, 0, 2);
pub const ROUTER_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 2);

pub fn is_guest_address(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address == GUEST_V4,
        IpAddr::V6(address) => {
            address.segments()[..4] == PREFIX_V6.segments()[..4] && address != GATEWAY_V6
        }
    }
}
