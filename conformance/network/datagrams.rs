//! UDP and ping.

use std::net::{SocketAddr, UdpSocket};

use crate::seal;
use crate::support::far::{INTERNET, LAN};
use crate::support::frames::{MTU, Packet};
use crate::support::guest::Guest;
use crate::support::host::{Host, process_ids};
use crate::support::servers::{assert_echoes, echo_udp, receive};
use crate::support::{ALIAS, LIMIT, random_bytes};

#[test]
fn datagrams_of_every_size_arrive_and_are_answered() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::open();
    let guest = Guest::attach(link);
    for address in INTERNET {
        let to = SocketAddr::from((address, 7));
        host.far.run(|| echo_udp(to));
        let socket = guest.udp(to);
        // The last is the most that fits in an IPv6 packet on the link.
        for length in [0, 1, 1473, 9000, MTU - 48] {
            assert_echoes(&socket, &random_bytes(1, length));
        }
    }
    assert_eq!(host.counter("dialled"), 2, "one socket for each flow");
}

#[test]
fn a_flow_takes_replies_only_from_its_destination() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::open();
    let guest = Guest::attach(link);
    for (address, neighbour) in INTERNET.into_iter().zip(LAN) {
        let bind = |address| host.far.run(|| UdpSocket::bind((address, 7)).unwrap());
        let (server, stranger) = (bind(address), bind(neighbour));
        server.set_read_timeout(Some(LIMIT)).unwrap();
        let socket = guest.udp((address, 7).into());
        socket.send(b"?").unwrap();
        let (_, flow) = server.recv_from(&mut [0]).unwrap();
        stranger.send_to(b"stranger", flow).unwrap();
        server.send_to(b"server", flow).unwrap();
        assert_eq!(receive(&socket), b"server");
    }
}

#[test]
fn ping_works_where_the_host_and_the_policy_allow_it() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::open();
    let ping = |to, id| link.send(&Packet::ping(to, &[0, id, 0, 1, b'h', b'i']).frame());
    let assert_no_reply = || assert!(!link.answers().iter().any(Packet::is_echo_reply));

    // In a new namespace, no group may open a ping socket.
    INTERNET.into_iter().for_each(|to| ping(to, 1));
    assert_no_reply();

    let [_, gid] = process_ids();
    std::fs::write(
        "/proc/sys/net/ipv4/ping_group_range",
        format!("{gid} {gid}"),
    )
    .unwrap();
    for to in INTERNET {
        ping(to, 2);
        let reply = link.wait_for(Packet::is_echo_reply);
        assert_eq!(reply.from, to);
        assert_eq!(reply.body[4..], [0, 2, 0, 1, b'h', b'i']);
    }

    let forbidden = [LAN, ALIAS].concat();
    forbidden.iter().for_each(|&to| ping(to, 3));
    assert_no_reply();
    host.set_rules("closed", &[]);
    INTERNET.into_iter().for_each(|to| ping(to, 2));
    assert_no_reply();
    for to in forbidden.into_iter().chain(INTERNET) {
        assert_eq!(host.causes("icmp", (to, 0).into()), ["dropped"], "{to}");
    }
}
