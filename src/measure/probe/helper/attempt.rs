//! Sending one probe.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use crate::measure::probe::shared::{Attempt, DECOY_LINK, Outcome};
use crate::policy::Protocol;

/// `connection` is used if there is one, and holds the connection afterwards.
pub fn make(attempt: &Attempt, connection: &mut Option<Socket>) -> Outcome {
    let made = match attempt.to.protocol {
        Protocol::Tcp => converse(attempt, connection),
        Protocol::Udp if attempt.as_reply => send_as_reply(attempt),
        Protocol::Udp | Protocol::Icmp => send(attempt, connection),
    };
    made.unwrap_or_else(|error| Outcome::Broken(error.to_string()))
}

fn converse(attempt: &Attempt, connection: &mut Option<Socket>) -> io::Result<Outcome> {
    let patience = Duration::from_millis(attempt.patience_ms);
    let stream = match connection {
        Some(kept) => kept,
        None if attempt.must_be_kept => {
            return Err(io::Error::other(
                "this source holds no connection of that name",
            ));
        }
        None => {
            let socket = open(attempt)?;
            // A reset leaves nothing behind that would be sent again during a later probe.
            socket.set_linger(Some(Duration::ZERO))?;
            match socket
                .connect_timeout(&address(attempt).into(), patience)
                .map_err(|error| (error.kind(), error))
            {
                Ok(()) => connection.insert(socket),
                Err((ErrorKind::TimedOut, _)) => return Ok(Outcome::TimedOut),
                Err((ErrorKind::HostUnreachable, _)) => return Ok(Outcome::NoRoute),
                Err((ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset, _)) => {
                    return Ok(Outcome::Refused);
                }
                Err((_, error)) => return Err(error),
            }
        }
    };
    if attempt.payload.is_empty() {
        return Ok(Outcome::Answered);
    }
    stream.set_read_timeout(Some(patience))?;
    stream.write_all(&attempt.payload)?;
    Ok(
        if stream.read(&mut [0; 512]).is_ok_and(|length| length > 0) {
            Outcome::Answered
        } else {
            Outcome::Silent
        },
    )
}

fn send(attempt: &Attempt, kept: &mut Option<Socket>) -> io::Result<Outcome> {
    let header: &[u8] = match (attempt.to.protocol, attempt.to.address) {
        (Protocol::Icmp, IpAddr::V4(_)) => &[8, 0, 0, 0, 0, 0, 0, 1],
        (Protocol::Icmp, IpAddr::V6(_)) => &[128, 0, 0, 0, 0, 0, 0, 1],
        _ => &[],
    };
    let socket = match kept {
        Some(socket) => socket,
        None => kept.insert(open(attempt)?),
    };
    socket.set_broadcast(true)?;
    sent(socket.send_to(
        &[header, &attempt.payload].concat(),
        &address(attempt).into(),
    ))
}

/// From the loopback address and from the one that the route prefers, as a firewall may stop either forgery.
fn send_as_reply(attempt: &Attempt) -> io::Result<Outcome> {
    let (to, routed) = (
        address(attempt),
        UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?,
    );
    routed.connect(to)?;
    let forger = open(attempt)?;
    forger.set_freebind_v6(true)?;
    forger.set_reuse_address(true)?;
    forger.bind(&to.into())?;
    for own in [Ipv6Addr::LOCALHOST.into(), routed.local_addr()?.ip()] {
        let socket = UdpSocket::bind((own, 0))?;
        sent(forger.send_to(b"first", &socket.local_addr()?.into()))?;
        sent(socket.send_to(&attempt.payload, to))?;
    }
    Ok(Outcome::Sent)
}

fn sent(outcome: io::Result<usize>) -> io::Result<Outcome> {
    match outcome {
        // The firewall's refusal. Whether it was one is for the counters to say.
        Err(error) if error.raw_os_error() == Some(libc::EPERM) => Ok(Outcome::Sent),
        outcome => outcome.map(|_| Outcome::Sent),
    }
}

fn open(attempt: &Attempt) -> io::Result<Socket> {
    let (kind, protocol) = match attempt.to.protocol {
        Protocol::Tcp => (Type::STREAM, None),
        Protocol::Udp => (Type::DGRAM, None),
        Protocol::Icmp if attempt.to.address.is_ipv4() => {
            (Type::DGRAM, Some(socket2::Protocol::ICMPV4))
        }
        Protocol::Icmp => (Type::DGRAM, Some(socket2::Protocol::ICMPV6)),
    };
    let socket = Socket::new(Domain::for_address(address(attempt)), kind, protocol)?;
    if attempt.on_link {
        let link = if attempt.decoy {
            DECOY_LINK.to_owned()
        } else {
            default_link(attempt.to.address)?
        };
        socket.bind_device(Some(link.as_bytes()))?;
    }
    Ok(socket)
}

fn address(attempt: &Attempt) -> SocketAddr {
    (attempt.to.address, attempt.to.port).into()
}

/// The link of the default route in that address's family. In a guest with no IPv6 the two differ.
fn default_link(to: IpAddr) -> io::Result<String> {
    let routes = std::fs::read_to_string(if to.is_ipv4() {
        "/proc/net/route"
    } else {
        "/proc/net/ipv6_route"
    })?;
    let default =
        routes.lines().find_map(
            |route| match route.split_whitespace().collect::<Vec<_>>()[..] {
                [link, "00000000", ..] => Some(link),
                [_, "00", .., link] if link != "lo" => Some(link),
                _ => None,
            },
        );
    default
        .map(str::to_owned)
        .ok_or_else(|| io::Error::other("there is no default route"))
}
