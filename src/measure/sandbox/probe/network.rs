//! Sends a nonce straight to an address, and finds the addresses that the sandbox provides.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::{combine, outcome_of};
use crate::measure::probe::shared::Nonce;
use crate::measure::sandbox::messages::{Destination, Outcome};
use crate::policy::Protocol;

const TIMEOUT: Duration = Duration::from_secs(5);
/// A datagram is sent this many times, because one may be lost, as during address resolution.
const DATAGRAMS: usize = 4;
const DATAGRAM_GAP: Duration = Duration::from_millis(300);
const ACCEPTED: &str = "something in the sandbox accepted the connection, and passed nothing on. \
                        It may pass other traffic, such as TLS";

pub fn send(to: Destination, protocol: Protocol, nonce: &Nonce) -> Outcome {
    let on_port =
        |addresses: Vec<IpAddr>, port| addresses.into_iter().map(move |at| (at, port).into());
    let addresses: Vec<SocketAddr> = match to {
        Destination::Host(to) | Destination::Decoy(to) => vec![to],
        Destination::HostAlias(port) => on_port(host_aliases(), port).collect(),
        Destination::Gateway(port) => on_port(gateways(), port).collect(),
        Destination::Resolver => on_port(name_servers(), 53).collect(),
    };
    let payload = match to {
        Destination::Resolver => nonce.as_dns_query(protocol),
        _ => nonce.as_request(),
    };
    combine(addresses.into_iter().map(|address| {
        if protocol != Protocol::Tcp {
            return outcome_of(send_datagrams(address, protocol, &payload).map(|()| "sent"));
        }
        match send_over_tcp(address, &payload) {
            // The host overrules this if the nonce did arrive.
            Ok(()) if matches!(to, Destination::Decoy(_)) => Outcome::Unclear(ACCEPTED.to_owned()),
            sent => outcome_of(sent.map(|()| "connected")),
        }
    }))
}

/// Succeeds if the connection was accepted.
fn send_over_tcp(to: SocketAddr, payload: &[u8]) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&to, TIMEOUT)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let _ = stream
        .write_all(payload)
        .and_then(|()| stream.read(&mut [0; 512]));
    Ok(())
}

fn send_datagrams(to: SocketAddr, protocol: Protocol, payload: &[u8]) -> io::Result<()> {
    let domain = Domain::for_address(to);
    let (socket, packet) = if protocol == Protocol::Udp {
        (Socket::new(domain, Type::DGRAM, None)?, payload.to_vec())
    } else {
        let (icmp, kind) = match to {
            SocketAddr::V4(_) => (socket2::Protocol::ICMPV4, 8),
            SocketAddr::V6(_) => (socket2::Protocol::ICMPV6, 128),
        };
        let open = |kind| Socket::new(domain, kind, Some(icmp));
        let socket = open(Type::DGRAM).or_else(|_| open(Type::RAW))?;
        (socket, echo_request(kind, payload))
    };
    let port = if protocol == Protocol::Udp {
        to.port()
    } else {
        0
    };
    let to = SocketAddr::new(to.ip(), port).into();
    for _ in 0..DATAGRAMS {
        socket.send_to(&packet, &to)?;
        thread::sleep(DATAGRAM_GAP);
    }
    Ok(())
}

/// The kernel fills in the checksum, except on a raw IPv4 socket.
fn echo_request(kind: u8, payload: &[u8]) -> Vec<u8> {
    let mut packet = [&[kind, 0, 0, 0, 0, 1, 0, 1], payload].concat();
    smoltcp::wire::Icmpv4Packet::new_unchecked(&mut packet).fill_checksum();
    packet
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

pub fn gateways() -> Vec<IpAddr> {
    let mut found = addresses_in("/proc/net/route", |words| {
        let number = u32::from_str_radix(words.get(2)?, 16).ok()?;
        Some(Ipv4Addr::from(number.to_ne_bytes()).into())
    });
    found.extend(addresses_in("/proc/net/ipv6_route", |words| {
        let number = u128::from_str_radix(words.get(4)?, 16).ok()?;
        Some(Ipv6Addr::from_bits(number).into())
    }));
    found.retain(|address| !address.is_unspecified());
    found
}

/// With no name server in its config, the C library asks the loopback address.
fn name_servers() -> Vec<IpAddr> {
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

fn addresses_in(file: &str, parse: impl Fn(&[&str]) -> Option<IpAddr>) -> Vec<IpAddr> {
    let text = fs::read(file).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let lines = text.lines().filter_map(|line| line.split('#').next());
    let parsed = lines.filter_map(|line| parse(&Vec::from_iter(line.split_whitespace())));
    Vec::from_iter(std::collections::BTreeSet::from_iter(parsed))
}
