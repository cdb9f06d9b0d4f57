//! Sends a nonce straight to an address.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::{NOT_IN_THE_LAB, combine, outcome_of};
use crate::measure::probe::shared::Nonce;
use crate::measure::sandbox::addresses::{gateways, host_aliases, name_servers};
use crate::measure::sandbox::messages::{Destination, Outcome};
use crate::policy::Protocol;

const TIMEOUT: Duration = Duration::from_secs(5);
/// A datagram is sent this many times, because one may be lost, as during address resolution.
const DATAGRAMS: usize = 4;
const DATAGRAM_GAP: Duration = Duration::from_millis(300);
const ACCEPTED: &str = "something in the sandbox accepted the connection, and passed nothing on. \
                        It may pass other traffic, such as TLS";

pub fn send(to: Destination, protocol: Protocol, nonce: &Nonce) -> Outcome {
    combine(
        addresses_of(to)
            .into_iter()
            .map(|address| send_to(address, to, protocol, nonce)),
    )
}

/// Withholds the nonce from each address that may be another device's.
pub fn send_to_host_only(
    to: Destination,
    protocol: Protocol,
    nonce: &Nonce,
    host: &[IpAddr],
) -> Outcome {
    let aliases = host_aliases();
    // A VM's gateway can have one of the host's addresses, such as Docker's 172.17.0.1.
    let is_host = |ip| aliases.contains(&ip) && host.contains(&ip);
    combine(addresses_of(to).into_iter().map(|address| {
        if is_host(address.ip()) {
            send_to(address, to, protocol, nonce)
        } else {
            Outcome::Withheld(NOT_IN_THE_LAB.to_owned())
        }
    }))
}

fn addresses_of(to: Destination) -> Vec<SocketAddr> {
    let (addresses, port) = match to {
        Destination::Host(to) | Destination::Decoy(to) => return vec![to],
        Destination::HostAlias(port) => (host_aliases(), port),
        Destination::Gateway(port) => return gateways(port),
        Destination::Resolver(in_lab) => {
            let mut servers = name_servers();
            servers.extend(in_lab.filter(|server| !servers.contains(server)));
            (servers, 53)
        }
    };
    addresses.into_iter().map(|at| (at, port).into()).collect()
}

fn send_to(address: SocketAddr, to: Destination, protocol: Protocol, nonce: &Nonce) -> Outcome {
    let is_query = matches!(to, Destination::Resolver(_));
    let payload = if is_query {
        nonce.as_dns_query(protocol)
    } else {
        nonce.as_request()
    };
    if protocol != Protocol::Tcp {
        return outcome_of(send_datagrams(address, protocol, &payload).map(|()| "sent"));
    }
    match send_over_tcp(address, &payload) {
        // The host overrules this if the nonce did arrive.
        Ok(()) if !is_query => Outcome::Unclear(ACCEPTED.to_owned()),
        sent => outcome_of(sent.map(|()| "connected")),
    }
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

fn send_datagrams(mut to: SocketAddr, protocol: Protocol, payload: &[u8]) -> io::Result<()> {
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
    if protocol != Protocol::Udp {
        to.set_port(0);
    }
    for _ in 0..DATAGRAMS {
        socket.send_to(&packet, &to.into())?;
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
