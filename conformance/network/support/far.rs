//! The far side: one namespace that plays the host's LAN and the whole internet.
//!
//! It takes every address as its own, and has no other link. So whatever the host dials reaches a
//! listener of the test's, or nothing.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::time::Duration;

use super::namespace::{Namespace, ip, skip_duplicate_address_detection};

/// Documentation addresses that are in none of the host's networks, so an open jail may reach them.
pub const INTERNET: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(203, 0, 113, 7)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 5, 0, 0, 0, 0, 7)),
];
/// The host's neighbour, which is also its router.
pub const LAN: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(198, 51, 100, 2)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 2)),
];

/// Makes the far side, and routes everything from the calling thread's namespace to it.
pub fn connect() -> Namespace {
    let interfaces = if_addrs::get_if_addrs().unwrap();
    assert!(
        interfaces.iter().all(if_addrs::Interface::is_loopback),
        "the test is not sealed"
    );
    skip_duplicate_address_detection();
    let ([lan4, lan6], [internet4, internet6]) = (LAN, INTERNET);
    let host = nix::unistd::gettid();
    let far = Namespace::create();
    far.run(|| {
        ip(&format!(
            "link add far index 20 type veth peer name lan index 21 netns {host}
             address add {lan4}/24 dev far
             address add {lan6}/64 dev far nodad
             address add {internet4} dev lo
             address add {internet6} dev lo nodad
             link set far up
             route add local 0.0.0.0/0 dev lo table main
             route add local ::/0 dev lo table main"
        ));
    });
    ip(&format!(
        "address add 198.51.100.1/24 dev lan
         address add 2001:db8:1::1/64 dev lan nodad
         link set lan up
         route add default via {lan4}
         route add ::/0 via {lan6}"
    ));

    // A new link can lose its first packets, so wait until it carries both families.
    let listener = far.run(|| TcpListener::bind("[::]:0").unwrap());
    let port = listener.local_addr().unwrap().port();
    for address in INTERNET {
        TcpStream::connect_timeout(&(address, port).into(), Duration::from_secs(30)).unwrap();
    }
    far
}
