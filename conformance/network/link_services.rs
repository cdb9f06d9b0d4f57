//! What the process itself answers: ARP, neighbour discovery, router solicitations and DHCP.

use std::collections::BTreeMap;

use crate::seal;
use crate::support::far::INTERNET;
use crate::support::frames::{self, GATEWAY_MAC, GUEST_MAC, ICMP6, MTU, Packet, UDP, be16, octets};
use crate::support::guest::Guest;
use crate::support::host::Host;
use crate::support::link::Link;
use crate::support::servers::{accept, assert_connected, listen};
use crate::support::{ALIAS, DNS, GUEST, address};

const GUEST_LINK_LOCAL: &str = "fe80::5054:ff:fe12:3456";

#[test]
fn arp_is_answered_for_the_gateway_and_the_name_server_only() {
    if !seal::enter() {
        return;
    }
    let (_host, link) = Host::start();
    // An answer about the guest's own address would make it think that the address is taken.
    for target in [GUEST[0], address("10.0.2.77"), ALIAS[0], DNS] {
        link.send(&frames::arp_request(target));
    }
    let replies = [(); 2].map(|()| link.wait_for_frame(frames::arp_reply));
    assert_eq!(replies, [(ALIAS[0], GATEWAY_MAC), (DNS, GATEWAY_MAC)]);
}

#[test]
fn neighbour_discovery_finds_the_router_and_the_alias_only() {
    if !seal::enter() {
        return;
    }
    let (_host, link) = Host::start();
    let solicit = |from, target| {
        let target = octets(target);
        let mut group = frames::array::<16>(&octets(address("ff02::1:ff00:0")), 0);
        group[13..].copy_from_slice(&target[13..]);
        let rest = [&[0; 4][..], &target].concat();
        link.send(&Packet::icmp(from, group.into(), 135, &rest).frame());
    };
    // The first is the guest's check that its own address is free.
    solicit(address("::"), GUEST[1]);
    solicit(GUEST[1], address("fec0::77"));
    for target in [address("fe80::2"), ALIAS[1]] {
        solicit(GUEST[1], target);
        let reply = link.wait_for(|packet| (packet.protocol, packet.body[0]) == (ICMP6, 136));
        assert_eq!(reply.to, GUEST[1]);
        assert_eq!(reply.body[8..24], octets(target));
        assert_eq!(reply.body[24..], [&[2, 1][..], &GATEWAY_MAC].concat());
    }
}

#[test]
fn a_router_solicitation_is_answered_with_the_prefix() {
    if !seal::enter() {
        return;
    }
    let (_host, link) = Host::start();
    link.sync();
    link.send(&Packet::icmp(address(GUEST_LINK_LOCAL), address("ff02::2"), 133, &[0; 4]).frame());
    let reply = link.wait_for(Packet::is_router_advertisement);
    assert_eq!(reply.from, address("fe80::2"));
    assert_ne!(reply.body[6..8], [0, 0], "the router's lifetime");
    let mut options = &reply.body[16..];
    while options[0] != 3 {
        options = &options[8 * usize::from(options[1].max(1))..];
    }
    assert_eq!((options[2], options[3] & 0x40), (64, 0x40), "SLAAC's /64");
    assert_eq!(options[16..32], octets(address("fec0::")));
}

#[test]
fn a_kernel_configures_ipv6_by_itself() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::open();
    let listener = host.far.run(|| listen(80));
    let guest = Guest::unconfigured(link);
    guest.wait_for_ipv6();
    let client = guest.connect((INTERNET[1], 80).into());
    assert_eq!(client.local_addr().unwrap().ip(), GUEST[1]);
    assert_connected(&client, &accept(&listener));
}

#[test]
fn dhcp_leases_the_guests_address_before_there_are_rules() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::start();
    let (gateway, guest) = (octets(ALIAS[0]), octets(GUEST[0]));
    let request = [&[53, 1, 3, 50, 4][..], &guest, &[54, 4], &gateway].concat();
    let exchanges = [
        ("offer", "0.0.0.0", "255.255.255.255", vec![53, 1, 1], 2),
        ("lease", "0.0.0.0", "255.255.255.255", request, 5),
        ("renewal", "10.0.2.15", "10.0.2.2", vec![53, 1, 3], 5),
    ];
    for (name, from, to, options, kind) in exchanges {
        let (leased, options) = ask_dhcp(&link, from, to, &options);
        assert_eq!(leased, guest, "{name}");
        assert_eq!(options[&53], [kind], "{name}");
        assert_eq!(options[&1], [255, 255, 255, 0]);
        assert_eq!((&options[&3], &options[&54]), (&gateway, &gateway));
        assert_eq!(options[&6], octets(DNS));
        assert_ne!(options[&51], [0; 4], "the lease's duration");
        assert!(options.get(&26).is_none_or(|mtu| *mtu == be16(MTU)));
    }
    assert_eq!(host.counter("dialled"), 0);
}

/// Returns the address in the reply, and the reply's options.
fn ask_dhcp(link: &Link, from: &str, to: &str, options: &[u8]) -> (Vec<u8>, BTreeMap<u8, Vec<u8>>) {
    let (from, to) = (address(from), address(to));
    let mut message = vec![0; 236];
    message[..8].copy_from_slice(&[1, 1, 6, 0, 0xca, 0xfe, 0xf0, 0x0d]);
    message[12..16].copy_from_slice(&octets(from));
    message[28..34].copy_from_slice(&GUEST_MAC);
    message.extend([&[99, 130, 83, 99], options, &[255]].concat());
    link.send(&Packet::udp((from, 68).into(), (to, 67).into(), &message).frame());

    let packet = link.wait_for(|packet| packet.protocol == UDP);
    assert_eq!(packet.source(), (ALIAS[0], 67).into());
    assert_eq!(packet.destination().port(), 68);
    let reply = &packet.body[8..];
    assert_eq!(reply[4..8], message[4..8], "the transaction");
    assert_eq!(reply[28..34], GUEST_MAC);
    let (mut options, mut rest) = (BTreeMap::new(), &reply[240..]);
    while rest[0] != 255 {
        let (value, after) = rest[2..].split_at(usize::from(rest[1]));
        options.insert(rest[0], value.to_vec());
        rest = after;
    }
    (reply[16..20].to_vec(), options)
}
