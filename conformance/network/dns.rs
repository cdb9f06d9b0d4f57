//! Queries to the guest's name server, 10.0.2.3, which the process forwards to the host's.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::time::Duration;

use crate::seal;
use crate::support::far::LAN;
use crate::support::frames::{Packet, be16, guest_end};
use crate::support::guest::Guest;
use crate::support::host::Host;
use crate::support::servers::{Canary, receive};
use crate::support::{DNS, address, eventually};

const SERVER: SocketAddr = SocketAddr::new(DNS, 53);
/// Asks for the IPv4 address of shop.example.
const QUERY: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x04shop\x07example\0\0\x01\0\x01";

/// The answer 192.0.2.`mark`, which tells the test which server was asked.
fn answer(query: &[u8], mark: u8) -> Vec<u8> {
    let header = [query[0], query[1], 0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
    let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 192, 0, 2, mark];
    [&header, &query[12..], &record].concat()
}

fn serve(address: IpAddr, mark: u8) {
    let udp = UdpSocket::bind((address, 53)).unwrap();
    let tcp = TcpListener::bind((address, 53)).unwrap();
    std::thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((length, client)) = udp.recv_from(&mut query) {
            udp.send_to(&answer(&query[..length], mark), client)
                .unwrap();
        }
    });
    std::thread::spawn(move || {
        for mut client in tcp.incoming().flatten() {
            let query = read_message(&mut client);
            write_message(&mut client, &answer(&query, mark));
        }
    });
}

fn read_message(stream: &mut impl Read) -> Vec<u8> {
    let mut length = [0; 2];
    stream.read_exact(&mut length).unwrap();
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut message).unwrap();
    message
}

fn write_message(stream: &mut impl Write, message: &[u8]) {
    let framed = [&be16(message.len()), message].concat();
    stream.write_all(&framed).unwrap();
}

/// Repeats the query each second, as a resolver does.
#[track_caller]
fn assert_udp_answer(guest: &Guest, mark: u8) {
    let socket = guest.udp(SERVER);
    let patience = Some(Duration::from_secs(1));
    socket.set_read_timeout(patience).unwrap();
    let (mut reply, mut length) = ([0; 512], 0);
    eventually("the query is answered", || {
        socket.send(QUERY).unwrap();
        length = socket.recv(&mut reply).unwrap_or(0);
        length > 0
    });
    assert_eq!(reply[..length], answer(QUERY, mark));
}

#[track_caller]
fn assert_tcp_answer(guest: &Guest, mark: u8) {
    let mut stream = guest.connect(SERVER);
    write_message(&mut stream, QUERY);
    assert_eq!(read_message(&mut stream), answer(QUERY, mark));
}

#[test]
fn queries_follow_the_hosts_first_name_server() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::open();
    let guest = Guest::attach(link);
    serve(address("127.0.0.1"), 1);
    serve(address("127.0.0.53"), 2);
    host.far.run(|| serve(LAN[0], 3));
    host.far.run(|| serve(LAN[1], 4));
    let servers = ["127.0.0.1", "127.0.0.53", "198.51.100.2", "2001:db8:1::2"];
    for (server, mark) in servers.into_iter().zip(1..) {
        host.set_name_servers(&[server, servers[usize::from(mark) % 4]]);
        assert_udp_answer(&guest, mark);
        assert_tcp_answer(&guest, mark);
    }
}

#[test]
fn a_name_server_that_refuses_is_skipped() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::open();
    let guest = Guest::attach(link);
    serve(address("127.0.0.3"), 3);
    host.set_name_servers(&["127.0.0.2", "127.0.0.3"]);
    assert_tcp_answer(&guest, 3);
    assert_udp_answer(&guest, 3);
}

#[test]
fn a_name_server_that_is_silent_is_skipped() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::open();
    let guest = Guest::attach(link);
    let _silent = UdpSocket::bind("127.0.0.2:53").unwrap();
    serve(address("127.0.0.3"), 3);
    host.set_name_servers(&["127.0.0.2", "127.0.0.3"]);
    assert_udp_answer(&guest, 3);
}

#[test]
fn a_closed_jail_reaches_no_name_server() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::start();
    let canary = Canary::bind(53);
    host.set_rules("closed", &[]);
    let from = guest_end(SERVER, 40000);
    let query = Packet::udp(from, SERVER, QUERY).frame();
    link.send(&query);
    link.send(&Packet::syn(from, SERVER).frame());
    assert_eq!(link.answers().len(), 0);
    canary.assert_untouched();
    for protocol in ["tcp", "udp"] {
        assert_eq!(host.causes(protocol, SERVER), ["dropped"]);
    }

    host.set_rules("open", &[]);
    link.send(&query);
    assert_eq!(receive(&canary.udp)[2..], QUERY[2..]);
}
