//! What the tests share.

pub mod far;
pub mod frames;
pub mod guest;
pub mod host;
pub mod link;
pub mod namespace;
pub mod servers;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

/// How long to wait for something that must happen.
pub const LIMIT: Duration = Duration::from_secs(30);
/// How long to watch for something that must not happen.
pub const QUIET: Duration = Duration::from_millis(300);

// Each pair has the IPv4 address first.
pub const GUEST: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(10, 0, 2, 15)),
    IpAddr::V6(Ipv6Addr::new(0xfec0, 0, 0, 0, 0x5054, 0xff, 0xfe12, 0x3456)),
];
pub const ALIAS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(10, 0, 2, 2)),
    IpAddr::V6(Ipv6Addr::new(0xfec0, 0, 0, 0, 0, 0, 0, 2)),
];
pub const DNS: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 2, 3));

pub fn address(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// The member of a pair that is in the same family as `other`.
pub fn same_family(pair: [IpAddr; 2], other: IpAddr) -> IpAddr {
    pair[usize::from(other.is_ipv6())]
}

pub fn random_bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < LIMIT, "never true: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
