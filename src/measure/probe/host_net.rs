//! The runner's own sockets on the host: finding free ports, binding them, and sending to them.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result};
use socket2::Socket;

use super::shared::Canary;
use crate::host::network::macos_privacy;
use crate::policy::{Family, Protocol};
use crate::util::crypto;

/// The timeout for traffic that the host sends. It expires only if a listener is dead.
pub const TIMEOUT: Duration = Duration::from_secs(60);
pub const LOOPBACKS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
];

pub fn loopback(family: Family) -> IpAddr {
    match family {
        Family::Ipv4 => Ipv4Addr::LOCALHOST.into(),
        Family::Ipv6 => Ipv6Addr::LOCALHOST.into(),
    }
}

/// Finds `count` consecutive free ports, and returns the first. They are below the kernel's range
/// of ephemeral ports, so no outgoing connection takes one before the caller binds it.
pub fn free_ports(count: u16) -> Result<u16> {
    let random = || u16::from_str_radix(&crypto::random_hex::<2>(), 16).unwrap_or(0);
    let mut candidates = std::iter::repeat_with(|| 20_000 + random() % 12_000).take(200);
    candidates
        .find(|&first| bind_all(&LOOPBACKS, first..first + count).is_ok())
        .context("found no free port on loopback")
}

/// Sends `payload` from the host, and returns whether a reply came. Over UDP it does not wait for
/// a reply, and returns `false`.
pub fn send(to: SocketAddr, protocol: Protocol, payload: &[u8]) -> io::Result<bool> {
    if protocol != Protocol::Tcp {
        let any: IpAddr = if to.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind((any, 0))?;
        socket
            .send_to(payload, to)
            .map_err(macos_privacy::explain)?;
        return Ok(false);
    }
    let mut stream = connect(to)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(payload)?;
    Ok(stream.read(&mut [0; 64]).is_ok_and(|length| length > 0))
}

pub fn connect(to: SocketAddr) -> io::Result<TcpStream> {
    TcpStream::connect_timeout(&to, TIMEOUT).map_err(macos_privacy::explain)
}

/// Binds each port on each address, over TCP and UDP. It skips addresses that the host cannot use,
/// such as `::1` when IPv6 is off.
pub fn bind_all(addresses: &[IpAddr], ports: Range<u16>) -> io::Result<Vec<Socket>> {
    let mut sockets = Vec::new();
    for &address in addresses {
        for port in ports.clone() {
            for protocol in [Protocol::Tcp, Protocol::Udp] {
                match Canary::bind((address, port).into(), protocol) {
                    Err(error) if is_unusable_address(&error) => {}
                    bound => sockets.push(bound?),
                }
            }
        }
    }
    Ok(sockets)
}

fn is_unusable_address(error: &io::Error) -> bool {
    error.kind() == ErrorKind::AddrNotAvailable || error.raw_os_error() == Some(libc::EAFNOSUPPORT)
}
