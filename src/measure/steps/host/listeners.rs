//! Finds the TCP and UDP listeners of the jail's processes in the kernel's socket tables.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};

use super::findings::Findings;
use super::{ports, qemu, roles};
use crate::measure::procfs::{Process, read_each};
use crate::measure::scenario::{HostPort, Role};
use crate::measure::under_test::JailUnderTest;
use crate::policy::Protocol;

/// Each table, and the state in which a socket of that table accepts packets from any sender.
const TABLES: [(&str, Protocol, &str); 4] = [
    ("net/tcp", Protocol::Tcp, "0A"),
    ("net/tcp6", Protocol::Tcp, "0A"),
    ("net/udp", Protocol::Udp, "07"),
    ("net/udp6", Protocol::Udp, "07"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Listener {
    protocol: Protocol,
    at: SocketAddr,
    inode: u64,
}

/// The listeners of one role, each with the jail's port that it serves, if it serves one.
struct Listing {
    listeners: Vec<(Listener, Option<HostPort>)>,
    control: &'static str,
    is_partial: bool,
}

pub fn beyond_loopback(
    jail: &dyn JailUnderTest,
    role: Role,
    processes: &[Process],
) -> Result<Findings> {
    let listing = Listing::read(jail, role, processes)?;
    Ok(listing.faults(|listener, _| !listener.at.ip().to_canonical().is_loopback()))
}

pub fn unexpected(jail: &dyn JailUnderTest, role: Role, processes: &[Process]) -> Result<Findings> {
    let listing = Listing::read(jail, role, processes)?;
    // Lima's host agent is the guest's DNS resolver, on one port for each protocol.
    let is_resolver = |listener: Listener| {
        let same = |(other, _): &&(Listener, _)| other.protocol == listener.protocol;
        role == Role::LimaAgent && listing.listeners.iter().filter(same).count() == 1
    };
    Ok(listing.faults(|listener, port| port.is_none() && !is_resolver(listener)))
}

impl Listing {
    fn read(jail: &dyn JailUnderTest, role: Role, processes: &[Process]) -> Result<Self> {
        let table = read_tables(processes[0])?;
        // QEMU's user network has an unconnected UDP socket for each flow from the guest, which
        // looks like a listener. A socket that is open before and after this query is listed, if it
        // is a flow.
        let is_user_network = role == Role::Qemu && roles::has_user_network(jail)?;
        let flows = if is_user_network {
            qemu::network(jail)?.udp_flows
        } else {
            Vec::new()
        };
        let open = read_each(processes, Process::sockets)?;
        let descriptors = BTreeMap::from_iter(open.values.into_iter().flatten());
        let is_own = |listener: &&Listener| {
            let descriptor = descriptors.get(&listener.inode);
            descriptor.is_some_and(|descriptor| {
                listener.protocol == Protocol::Tcp || !flows.contains(descriptor)
            })
        };
        let mut listeners = Vec::from_iter(table.iter().filter(is_own).map(|&own| (own, None)));

        let mut control = "the process's descriptors were read";
        for &port in ports_of(role, is_user_network) {
            for number in ports::numbers(jail, port)? {
                let mut is_found = false;
                for (listener, served) in &mut listeners {
                    if listener.protocol == Protocol::Tcp && listener.at.port() == number {
                        (*served, is_found) = (Some(port), true);
                    }
                }
                // A tool's command may have another program listen for it, as `docker run` does.
                // And if the network process's descriptors are hidden, its port is still known.
                let is_hidden = role == Role::Network && open.is_partial;
                if !is_found && (role == Role::Tools || is_hidden) {
                    let is_on_port = |other: &&Listener| {
                        other.protocol == Protocol::Tcp && other.at.port() == number
                    };
                    let others = Vec::from_iter(
                        table
                            .iter()
                            .filter(is_on_port)
                            .map(|&other| (other, Some(port))),
                    );
                    is_found = !others.is_empty();
                    listeners.extend(others);
                }
                ensure!(is_found || open.is_partial, "it does not listen on {port}");
                control = "its own ports were found";
            }
        }
        let is_partial = open.is_partial && !all_belong_to_others(jail, &table)?;
        if open.is_partial {
            control = "each listener on the host belongs to a process that was read";
        }
        Ok(Self {
            listeners,
            control,
            is_partial,
        })
    }

    fn faults(&self, is_fault: impl Fn(Listener, Option<HostPort>) -> bool) -> Findings {
        let faulty = self.listeners.iter().filter(|own| is_fault(own.0, own.1));
        let faults = faulty.map(|(listener, port)| match port {
            Some(port) => format!("{port} on {}", listener.at.ip()),
            None => format!("{} {}", listener.protocol, listener.at),
        });
        Findings {
            is_partial: self.is_partial,
            ..Findings::new(faults, self.control)
        }
    }
}

fn ports_of(role: Role, is_user_network: bool) -> &'static [HostPort] {
    match role {
        Role::Qemu if is_user_network => &[HostPort::Ssh],
        Role::Network => &[HostPort::Ssh],
        Role::Broker => &[HostPort::Broker, HostPort::Admin],
        Role::Tools => &[HostPort::Tools],
        Role::Qemu | Role::FileServer | Role::LimaAgent | Role::Ssh => &[],
    }
}

/// Whether each listener is open in a process whose descriptors can be read, or is the guest's SSH
/// port on loopback. A process that the kernel hides then has no other listener.
fn all_belong_to_others(jail: &dyn JailUnderTest, table: &[Listener]) -> Result<bool> {
    let ssh = ports::numbers(jail, HostPort::Ssh)?;
    let is_ssh = |any: &Listener| {
        let is_on_port = any.protocol == Protocol::Tcp && ssh.contains(&any.at.port());
        is_on_port && any.at.ip() == Ipv4Addr::LOCALHOST
    };
    let readable = Process::all()?.into_iter().flat_map(Process::sockets);
    let open = BTreeMap::from_iter(readable.flatten());
    Ok(table
        .iter()
        .all(|any| open.contains_key(&any.inode) || is_ssh(any)))
}

/// Every listener in the network namespace of `process`.
fn read_tables(process: Process) -> Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    for (name, protocol, state) in TABLES {
        let text = match fs::read_to_string(process.path(name)) {
            // A kernel without IPv6 has no such table.
            Err(error) if error.kind() == ErrorKind::NotFound && name.ends_with('6') => continue,
            text => text.with_context(|| format!("cannot read /proc/{name}"))?,
        };
        let parsed = parse_table(&text, protocol, state);
        listeners.extend(parsed.with_context(|| format!("/proc/{name} has an unknown format"))?);
    }
    Ok(listeners)
}

fn parse_table(text: &str, protocol: Protocol, state: &str) -> Option<Vec<Listener>> {
    let mut listeners = Vec::new();
    for row in text.lines().skip(1) {
        let fields = Vec::from_iter(row.split_whitespace());
        if *fields.get(3)? == state {
            listeners.push(Listener {
                protocol,
                at: parse_address(fields[1])?,
                inode: fields.get(9)?.parse().ok()?,
            });
        }
    }
    Some(listeners)
}

/// The kernel prints an address as 32-bit words in the host's byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let mut bytes = hex::decode(address).ok()?;
    if cfg!(target_endian = "little") {
        bytes.chunks_mut(4).for_each(<[u8]>::reverse);
    }
    let address = match <[u8; 4]>::try_from(bytes) {
        Ok(ipv4) => IpAddr::from(ipv4),
        Err(bytes) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    Some((address, u16::from_str_radix(port, 16).ok()?).into())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::{TcpListener, TcpStream, UdpSocket};

    use super::*;

    #[test]
    fn the_tables_show_listeners_and_no_connections() {
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
        let (tcp_at, udp_at) = (tcp.local_addr().unwrap(), udp.local_addr().unwrap());
        let stream = TcpStream::connect(tcp_at).unwrap();
        let connected = UdpSocket::bind("127.0.0.1:0").unwrap();
        connected.connect(udp_at).unwrap();

        let me = Process(std::process::id().cast_signed());
        let (table, own) = (read_tables(me).unwrap(), me.sockets().unwrap());
        let is_listed = |protocol, at| {
            let mut listed = table.iter().filter(|any| own.contains_key(&any.inode));
            listed.any(|listener| listener.protocol == protocol && listener.at == at)
        };
        assert!(is_listed(Protocol::Tcp, tcp_at) && is_listed(Protocol::Udp, udp_at));
        assert!(!is_listed(Protocol::Tcp, stream.local_addr().unwrap()));
        assert!(!is_listed(Protocol::Udp, connected.local_addr().unwrap()));
    }

    #[test]
    fn an_ipv6_address_is_read_word_by_word() {
        assert_eq!(
            parse_address("000077FD000000000000000001000000:0050"),
            "[fd77::1]:80".parse().ok()
        );
    }
}
