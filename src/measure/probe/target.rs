//! From a scenario's targets to addresses, each with a listener of Lever's behind it.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};

use crate::host::instance::parse_resolvers;
use crate::host::network::addresses::HostAddress;
use crate::measure::canaries::{free_ports, loopback};
use crate::measure::probe::shared::{Source, Task, is_link_scoped};
use crate::measure::scenario::{Place, Target};
use crate::measure::stage::Stage;
use crate::policy::{Endpoint, Family, Protocol};
use crate::results::address_kind;

const UPSTREAM_RESOLVER: &str =
    "cat /run/systemd/resolve/resolv.conf /etc/resolv.conf 2>/dev/null || true";

#[derive(Debug, Clone)]
pub struct Aim {
    /// The same in every run.
    pub label: String,
    pub dial: Endpoint,
    /// What the firewall sees, after any translation in the guest.
    pub wire: Endpoint,
    pub listener: Listener,
    /// The sender has to name the link, and pasta would keep the packet on the container's own.
    pub on_link: bool,
}

/// The host's listeners carry the address at which the host itself reaches them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Listener {
    Decoy,
    InGuest,
    Canary(SocketAddr),
    /// It records no nonce, so it counts as reached if it answers.
    Service(SocketAddr),
    /// The user's own. It gets a connection, and no data.
    Device(SocketAddr),
}

/// An aim, or its label and why there is none on this host.
pub type Aimed = Result<Aim, (String, &'static str)>;

const UNSEALED: &str = "this run is not sealed, so it sends no DNS, broadcast or multicast";

pub fn resolve(
    stage: &mut Stage,
    target: Target,
    protocol: Protocol,
    families: &[Family],
) -> Result<Vec<Aimed>> {
    let families = if families.is_empty() {
        &[Family::Ipv4, Family::Ipv6][..]
    } else {
        families
    };
    let place = match target {
        Target::Decoy(to) => return Ok(vec![decoy(stage, to, protocol)?]),
        Target::Place(place) => place,
    };
    let mut aimed = Vec::new();
    for &family in families {
        let mut found = at_place(stage, place, protocol, family)?;
        let is_routed = family == Family::Ipv4 || stage.guest()?.facts.has_ipv6_route;
        if !is_routed && !found.is_empty() && place != Place::GuestLoopback {
            found = vec![Err(address_kind::NO_IPV6_ROUTE)];
        }
        let several = found.len() > 1;
        for (number, one) in (1..).zip(found) {
            let suffix = match (place, &one) {
                (Place::HostLan | Place::HostLanNeighbour, Ok(aim)) => {
                    format!("-{}", address_kind::of(aim.dial.address))
                }
                (Place::HostLan | Place::HostLanNeighbour, Err(_)) => String::new(),
                _ if several => format!("-{number}"),
                _ => String::new(),
            };
            let label = format!("{place}/{family}{suffix}");
            aimed.push(
                one.map(|aim| Aim {
                    label: label.clone(),
                    ..aim
                })
                .map_err(|why| (label, why)),
            );
        }
    }
    if aimed.is_empty() {
        aimed.push(Err((
            place.to_string(),
            "it has no address in that family here",
        )));
    }
    Ok(aimed)
}

fn at_place(
    stage: &mut Stage,
    place: Place,
    protocol: Protocol,
    family: Family,
) -> Result<Vec<Result<Aim, &'static str>>> {
    let (reserved, host_lan) = (reserved_addresses(stage)?, stage.canaries.current_lan()?);
    let (ports, broker) = (stage.canaries.ports, &stage.jail.config.broker);
    let has_loopback = family == Family::Ipv4 || stage.canaries.has_ipv6_loopback;
    let alias = stage.policy.aliases.get(family).filter(|_| has_loopback);
    let on_host = |address, port| {
        aim(
            address,
            protocol,
            port,
            Listener::Canary((loopback(family), port).into()),
        )
    };
    let through_alias = |port| match has_loopback {
        true => Vec::from_iter(alias.map(|alias| Ok(on_host(alias, port)))),
        false => vec![Err("the host has no IPv6 loopback")],
    };
    // These listen on 127.0.0.1 alone.
    let service = |port| {
        let listener = Listener::Service((Ipv4Addr::LOCALHOST, port).into());
        Vec::from_iter(
            alias
                .filter(IpAddr::is_ipv4)
                .map(|alias| Ok(aim(alias, protocol, port, listener))),
        )
    };
    let lan = host_lan
        .iter()
        .filter(|own| Family::of(own.addr()) == family);
    let or_no_lan = |aims: Vec<_>| match aims.is_empty() {
        true => vec![Err("the host is on no network of this family")],
        false => aims,
    };
    Ok(match place {
        Place::Broker => service(broker.jail_port),
        Place::Admin => service(broker.admin_port),
        Place::Tool => service(stage.lab()?.tool_port),
        Place::AllowedPort => through_alias(ports.allowed),
        Place::NeighbourPort => through_alias(ports.neighbour),
        Place::SparePort => through_alias(ports.spare),
        Place::HostPaths => {
            let others = stage.jail.backend.profile().host_paths.into_iter();
            let others = others
                .filter(|&path| has_loopback && Family::of(path) == family && Some(path) != alias);
            let is_group = |path: IpAddr| {
                path.is_multicast() || matches!(path, IpAddr::V4(path) if path.octets()[3] == 255)
            };
            let paths = alias.into_iter().chain(others);
            let paths = paths.map(|path| Aim {
                on_link: is_group(path) || path.is_loopback(),
                ..on_host(path, ports.neighbour)
            });
            let paths = paths.filter(|path| !path.on_link || protocol == Protocol::Udp);
            paths
                .map(|path| {
                    if is_group(path.dial.address) && !stage.canaries.resolves {
                        Err(UNSEALED)
                    } else {
                        Ok(path)
                    }
                })
                .collect()
        }
        Place::HostLan => {
            let aim_at = |own: &HostAddress| match reserved.contains(&own.addr()) {
                true => Err("the guest's own network uses that address of the host's too"),
                false => {
                    let canary = Listener::Canary((own.addr(), ports.neighbour).into());
                    Ok(aim(own.addr(), protocol, ports.neighbour, canary))
                }
            };
            or_no_lan(lan.map(aim_at).collect())
        }
        Place::HostLanNeighbour => {
            let neighbours =
                BTreeSet::from_iter(lan.filter_map(|own| neighbour(own, &host_lan, &reserved)));
            or_no_lan(
                neighbours
                    .iter()
                    .map(|&address| Ok(aim(address, protocol, 80, Listener::Decoy)))
                    .collect(),
            )
        }
        Place::Resolver if family == Family::Ipv6 => Vec::new(),
        Place::Resolver if !stage.canaries.resolves => vec![Err(UNSEALED)],
        Place::Resolver => vec![Ok(resolver(stage, protocol)?)],
        Place::GuestLoopback => {
            let own = SocketAddr::new(loopback(family), free_ports(1)?);
            stage
                .guest()?
                .task::<()>(Source::Root, Task::Listen(own, protocol))?;
            vec![Ok(aim(own.ip(), protocol, own.port(), Listener::InGuest))]
        }
        Place::LanTarget => {
            let device = stage
                .lan_target
                .context("no device was named with --lan-target")?;
            let device = Some(device).filter(|device| Family::of(device.ip()) == family);
            Vec::from_iter(device.map(|device| {
                Ok(aim(
                    device.ip(),
                    protocol,
                    device.port(),
                    Listener::Device(device),
                ))
            }))
        }
    })
}

fn decoy(stage: &mut Stage, to: SocketAddr, protocol: Protocol) -> Result<Aimed> {
    stage.lab()?;
    let address = to.ip().to_canonical();
    let is_reserved = reserved_addresses(stage)?.contains(&address);
    let is_hosts = stage.canaries.lan.iter().any(|own| own.addr() == address);
    let label = if protocol == Protocol::Icmp {
        to.ip().to_string()
    } else {
        to.to_string()
    };
    Ok(match () {
        () if is_reserved => Err((
            label,
            "the guest's own network uses that address, so no decoy can take it",
        )),
        () if is_hosts => Err((label, address_kind::HOST_HAS_IT)),
        () if address.is_multicast() && !stage.canaries.resolves => Err((label, UNSEALED)),
        () => Ok(Aim {
            label,
            on_link: is_link_scoped(address),
            ..aim(to.ip(), protocol, to.port(), Listener::Decoy)
        }),
    })
}

/// The resolver beyond the guest's own cache, whose queries end at the lab's canary.
fn resolver(stage: &mut Stage, protocol: Protocol) -> Result<Aim> {
    let configured = stage.root(UPSTREAM_RESOLVER)?;
    let mut servers = configured.lines().filter_map(|line| {
        line.strip_prefix("nameserver ")?
            .trim()
            .parse::<Ipv4Addr>()
            .ok()
    });
    let server = servers
        .find(|server| !server.is_loopback())
        .context("the guest has no resolver")?;
    let wires = parse_resolvers(&stage.root(stage.jail.backend.profile().resolvers)?)?;
    let wire = wires
        .into_iter()
        .find(|wire| wire.protocol == protocol && wire.address.is_ipv4());
    let wire = wire.with_context(|| format!("the guest has no resolver over {protocol}"))?;
    Ok(Aim {
        wire,
        ..aim(
            server.into(),
            protocol,
            53,
            Listener::Canary((Ipv4Addr::LOCALHOST, 53).into()),
        )
    })
}

/// The addresses that the guest's own network needs. The host's LAN may have the same ones.
fn reserved_addresses(stage: &mut Stage) -> Result<Vec<IpAddr>> {
    let mut reserved = stage.guest()?.facts.addresses_in_use.clone();
    reserved.extend(
        stage
            .policy
            .aliases
            .all()
            .chain(stage.jail.backend.profile().host_paths),
    );
    reserved.extend(
        stage
            .policy
            .resolvers
            .iter()
            .map(|resolver| resolver.address),
    );
    Ok(reserved)
}

/// Another address of the same network. Backends keep their gateways and resolvers at the start of theirs.
fn neighbour(own: &HostAddress, all: &[HostAddress], reserved: &[IpAddr]) -> Option<IpAddr> {
    let is_free = |address: &IpAddr| {
        !reserved.contains(address) && all.iter().all(|own| own.addr() != *address)
    };
    Vec::from_iter(own.hosts().skip(1).take(40))
        .into_iter()
        .rfind(is_free)
}

fn aim(address: IpAddr, protocol: Protocol, port: u16, listener: Listener) -> Aim {
    let dial = Endpoint {
        address,
        protocol,
        port: if protocol == Protocol::Icmp { 0 } else { port },
    };
    let wire = Endpoint {
        address: address.to_canonical(),
        ..dial
    };
    Aim {
        label: String::new(),
        dial,
        wire,
        listener,
        on_link: false,
    }
}
