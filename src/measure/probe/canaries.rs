//! The runner's listeners on the host, and the host's own connections to them.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result};
use socket2::Socket;

use crate::host::network::addresses::{HostAddress, host_addresses};
use crate::host::network::macos_privacy;
use crate::measure::probe::shared::{Canary, Nonce};
use crate::policy::{Family, Protocol};
use crate::util::process::wait_until;

/// For the host's own traffic. It is waited out only when a listener is dead.
const PATIENCE: Duration = Duration::from_secs(60);
const LOOPBACKS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
];

/// Three ports in a row, each with a canary on both loopbacks, over TCP and UDP.
#[derive(Debug, Clone, Copy)]
pub struct Ports {
    pub allowed: u16,
    pub neighbour: u16,
    pub spare: u16,
}

#[derive(Clone)]
pub struct Canaries {
    pub canary: Canary,
    pub ports: Ports,
    /// The host's addresses at which the neighbour port has a canary too.
    pub lan: Vec<HostAddress>,
    pub has_ipv6_loopback: bool,
    /// Whether the canary is the host's resolver.
    pub resolves: bool,
}

impl Canaries {
    /// `avoid` are the ports that a live jail may reach.
    pub fn start(as_resolver: bool, avoid: &[u16]) -> Result<Self> {
        let canary = Canary::default();
        let first = std::iter::repeat_with(|| free_ports(3)).find(|first| {
            first.as_ref().map_or(true, |&first| {
                !avoid.iter().any(|port| (first..first + 3).contains(port))
            })
        });
        let first = first.expect("the search has no end")?;
        let ports = Ports {
            allowed: first,
            neighbour: first + 1,
            spare: first + 2,
        };
        let mut sockets =
            bind(&LOOPBACKS, first..first + 3).context("cannot start the host's canaries")?;
        let has_ipv6_loopback = sockets
            .iter()
            .any(|socket| socket.local_addr().is_ok_and(|own| own.is_ipv6()));
        let (mut lan, mut addresses) = (Vec::new(), host_addresses()?);
        // One address can be on two links.
        addresses.dedup_by_key(|address| address.addr());
        for address in addresses {
            let bound = bind(&[address.addr()], ports.neighbour..ports.spare)
                .context("cannot start a LAN canary")?;
            lan.extend((!bound.is_empty()).then_some(address));
            sockets.extend(bound);
        }
        if as_resolver {
            sockets
                .extend(bind(&LOOPBACKS[..1], 53..54).context("cannot start the canary resolver")?);
        }
        sockets
            .into_iter()
            .try_for_each(|socket| canary.serve(socket))?;
        Ok(Self {
            canary,
            ports,
            lan,
            has_ipv6_loopback,
            resolves: as_resolver,
        })
    }

    /// Whether a nonce from the host reaches the canary at `at`.
    pub fn hear_the_host(&self, at: SocketAddr, protocol: Protocol) -> Result<bool> {
        let nonce = Nonce::fresh();
        let heard = || Ok::<_, anyhow::Error>(self.canary.has_seen(&nonce));
        send(at, protocol, &nonce.as_request())?;
        wait_until(PATIENCE, heard)
    }

    /// Those of `lan` that the host still has. Any other may be a stranger's by now.
    pub fn current_lan(&self) -> Result<Vec<HostAddress>> {
        let now = host_addresses()?;
        Ok(self
            .lan
            .iter()
            .filter(|own| now.contains(own))
            .copied()
            .collect())
    }

    /// Listeners last as long as the process, so a watch keeps one set until it no longer suits.
    pub fn shared(avoid: &[u16]) -> Result<Self> {
        static LATEST: Mutex<Option<(Vec<HostAddress>, Canaries)>> = Mutex::new(None);
        let (mut latest, addresses) = (LATEST.lock().expect("no holder panics"), host_addresses()?);
        let suits =
            |(then, set): &(_, Self)| *then == addresses && !avoid.contains(&set.ports.neighbour);
        let kept = match latest.take().filter(suits) {
            Some((_, canaries)) => canaries,
            None => Self::start(false, avoid)?,
        };
        Ok(latest.insert((addresses, kept)).1.clone())
    }
}

pub fn loopback(family: Family) -> IpAddr {
    LOOPBACKS[usize::from(family == Family::Ipv6)]
}

/// The first of `count` ports in a row that are free. They lie below the range from which the
/// kernel picks, so no outgoing connection takes one in the meantime.
pub fn free_ports(count: u16) -> Result<u16> {
    let random = || u16::from_str_radix(&crate::util::files::random_hex::<2>(), 16).unwrap_or(0);
    let mut candidates = std::iter::repeat_with(|| 20_000 + random() % 12_000).take(200);
    candidates
        .find(|&first| bind(&LOOPBACKS, first..first + count).is_ok())
        .context("found no free port on loopback")
}

/// Sends `payload` from the host. Over TCP, says whether anything came back.
pub fn send(to: SocketAddr, protocol: Protocol, payload: &[u8]) -> io::Result<bool> {
    if protocol != Protocol::Tcp {
        let any: IpAddr = if to.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        return UdpSocket::bind((any, 0))?
            .send_to(payload, to)
            .map(|_| false)
            .map_err(macos_privacy::explain);
    }
    let mut stream = connect(to)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(payload)?;
    Ok(stream.read(&mut [0; 64]).is_ok_and(|length| length > 0))
}

pub fn connect(to: SocketAddr) -> io::Result<TcpStream> {
    TcpStream::connect_timeout(&to, PATIENCE).map_err(macos_privacy::explain)
}

/// Leaves out addresses that the host cannot use, such as `::1` where IPv6 is off.
fn bind(addresses: &[IpAddr], ports: std::ops::Range<u16>) -> io::Result<Vec<Socket>> {
    let mut sockets = Vec::new();
    for (address, port) in addresses
        .iter()
        .flat_map(|&address| ports.clone().map(move |port| (address, port)))
    {
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            match Canary::bind((address, port).into(), protocol) {
                Err(error)
                    if error.kind() == ErrorKind::AddrNotAvailable
                        || error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {}
                bound => sockets.push(bound?),
            }
        }
    }
    Ok(sockets)
}
