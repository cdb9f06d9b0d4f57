//! Sends one probe from the guest.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use crate::measure::probe::shared::{Attempt, DECOY_LINK, NO_SUCH_CONNECTION, ProbeOutcome};
use crate::policy::Protocol;

/// Sends on the socket in `connection`. If there is none, opens a socket and leaves it there.
pub fn send(attempt: &Attempt, connection: &mut Option<Socket>) -> ProbeOutcome {
    let outcome = match attempt.to.protocol {
        Protocol::Tcp => send_over_tcp(attempt, connection),
        Protocol::Udp if attempt.as_reply => send_as_reply(attempt),
        Protocol::Udp | Protocol::Icmp => send_datagram(attempt, connection),
    };
    outcome.unwrap_or_else(|error| ProbeOutcome::NotSent(error.to_string()))
}

fn send_over_tcp(attempt: &Attempt, connection: &mut Option<Socket>) -> io::Result<ProbeOutcome> {
    let timeout = Duration::from_millis(attempt.timeout_ms);
    let stream = match connection {
        Some(kept) => kept,
        None if attempt.requires_open_connection => {
            return Err(io::Error::other(NO_SUCH_CONNECTION));
        }
        None => {
            let socket = open_socket(attempt)?;
            // Close with a reset, so that the kernel retransmits nothing during a later probe.
            socket.set_linger(Some(Duration::ZERO))?;
            match socket
                .connect_timeout(&destination(attempt).into(), timeout)
                .map_err(|error| (error.kind(), error))
            {
                Ok(()) => connection.insert(socket),
                Err((ErrorKind::TimedOut, _)) => return Ok(ProbeOutcome::TimedOut),
                Err((ErrorKind::HostUnreachable, _)) => return Ok(ProbeOutcome::NoRoute),
                Err((ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset, _)) => {
                    return Ok(ProbeOutcome::Refused);
                }
                Err((_, error)) => return Err(error),
            }
        }
    };
    if attempt.payload.is_empty() {
        return Ok(ProbeOutcome::Answered);
    }
    stream.set_read_timeout(Some(timeout))?;
    stream.write_all(&attempt.payload)?;
    Ok(
        if stream.read(&mut [0; 512]).is_ok_and(|length| length > 0) {
            ProbeOutcome::Answered
        } else {
            ProbeOutcome::Silent
        },
    )
}

fn send_datagram(attempt: &Attempt, kept: &mut Option<Socket>) -> io::Result<ProbeOutcome> {
    // The header of an ICMP echo request. The kernel fills in the id and the checksum.
    let header: &[u8] = match (attempt.to.protocol, attempt.to.address) {
        (Protocol::Icmp, IpAddr::V4(_)) => &[8, 0, 0, 0, 0, 0, 0, 1],
        (Protocol::Icmp, IpAddr::V6(_)) => &[128, 0, 0, 0, 0, 0, 0, 1],
        _ => &[],
    };
    let socket = match kept {
        Some(socket) => socket,
        None => kept.insert(open_socket(attempt)?),
    };
    socket.set_broadcast(true)?;
    datagram_outcome(socket.send_to(
        &[header, &attempt.payload].concat(),
        &destination(attempt).into(),
    ))
}

/// Forges a datagram from the destination to a local socket, then sends the probe as its reply.
///
/// It tries both the loopback address and the route's source address, because a firewall may stop
/// either forgery.
fn send_as_reply(attempt: &Attempt) -> io::Result<ProbeOutcome> {
    let to = destination(attempt);
    let routed = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?;
    routed.connect(to)?;
    let forger = open_socket(attempt)?;
    forger.set_freebind_v6(true)?;
    forger.set_reuse_address(true)?;
    forger.bind(&to.into())?;
    for own in [Ipv6Addr::LOCALHOST.into(), routed.local_addr()?.ip()] {
        let socket = UdpSocket::bind((own, 0))?;
        datagram_outcome(forger.send_to(b"first", &socket.local_addr()?.into()))?;
        datagram_outcome(socket.send_to(&attempt.payload, to))?;
    }
    Ok(ProbeOutcome::Sent)
}

fn datagram_outcome(outcome: io::Result<usize>) -> io::Result<ProbeOutcome> {
    match outcome {
        // The kernel returns EPERM when the firewall stops a datagram. The host checks the rule's
        // counter to confirm that this was the cause.
        Err(error) if error.raw_os_error() == Some(libc::EPERM) => Ok(ProbeOutcome::Sent),
        outcome => outcome.map(|_| ProbeOutcome::Sent),
    }
}

fn open_socket(attempt: &Attempt) -> io::Result<Socket> {
    let (kind, protocol) = match attempt.to.protocol {
        Protocol::Tcp => (Type::STREAM, None),
        Protocol::Udp => (Type::DGRAM, None),
        Protocol::Icmp if attempt.to.address.is_ipv4() => {
            (Type::DGRAM, Some(socket2::Protocol::ICMPV4))
        }
        Protocol::Icmp => (Type::DGRAM, Some(socket2::Protocol::ICMPV6)),
    };
    let socket = Socket::new(Domain::for_address(destination(attempt)), kind, protocol)?;
    if attempt.on_link {
        let link = if attempt.decoy {
            DECOY_LINK.to_owned()
        } else {
            default_interface(attempt.to.address)?
        };
        socket.bind_device(Some(link.as_bytes()))?;
    }
    Ok(socket)
}

fn destination(attempt: &Attempt) -> SocketAddr {
    (attempt.to.address, attempt.to.port).into()
}

/// The interface of the default route in the family of `to`. The two families use different
/// interfaces if the guest has only the placeholder IPv6 route.
pub fn default_interface(to: IpAddr) -> io::Result<String> {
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
