//! Resolves a scenario's targets to addresses, each with a known listener behind it.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, bail};

use super::canaries::Ports;
use super::host_net::{free_ports, loopback};
use super::shared::{Source, Task};
use crate::config::BackendKind;
use crate::host::network::addresses::HostAddress;
use crate::measure::limits;
use crate::measure::scenario::{Place, Target};
use crate::measure::under_test::JailUnderTest;
use crate::policy::{Endpoint, Family, Protocol, is_link_scoped};
use crate::protocol::control::{DescribeNetwork, ListResolvers, ResolverSource};
use crate::results::address_kind;

/// The port that is probed at `host-lan-neighbour`.
const LAN_PORT: u16 = 80;

#[derive(Debug, Clone)]
pub struct ResolvedTarget {
    /// The target's name in results. It is the same in every run, though the address may differ.
    pub label: String,
    /// The destination that the prober sends to.
    pub dial: Endpoint,
    /// The destination that the firewall sees, after any address translation in the guest.
    pub wire: Endpoint,
    pub listener: Listener,
    /// The sender must bind to an interface. A container behind pasta cannot send such a probe,
    /// because the packet would stay on the container's own link.
    pub on_link: bool,
    /// Set if the backend delivers nothing at the address in `dial`, even with its firewall open. It
    /// is the address that does lead to the same listener.
    pub reachable_only_at: Option<IpAddr>,
}

/// What receives a probe. Each address here is the one at which the host reaches the listener.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Listener {
    Decoy,
    /// A canary on the guest's loopback.
    InGuest,
    /// A canary on the host.
    Canary(SocketAddr),
    /// An address that the lab's far side plays.
    FarSide(SocketAddr),
    /// The broker or the tool. It records no nonces, so a probe has arrived if it got an answer.
    Service(SocketAddr),
    /// The user's device, named with `--lan-target`. It gets a connection and no data.
    Device(SocketAddr),
}

/// A target that cannot be probed on this host.
pub struct SkippedTarget {
    pub label: String,
    pub reason: SkipReason,
}

#[derive(Debug, Clone, Copy)]
pub enum SkipReason {
    NotSealed,
    NoFarSide,
    NoPingSockets,
    NoAddressInFamily,
    GuestHasNoIpv6Route,
    HostHasNoIpv6Loopback,
    HostHasNoLan,
    HostAddressUsedByGuest,
    DecoyAddressUsedByGuest,
    DecoyAddressUsedByHost,
}

pub type Resolution = Result<ResolvedTarget, SkippedTarget>;
/// A [`Resolution`] that has no label yet.
type Unlabelled = Result<ResolvedTarget, SkipReason>;

/// Returns at least one resolution. An empty `families` means both.
///
/// A step that measures `one_layer` sends to the far side in place of the decoy. It also takes no
/// address from the guest, which guest root could have forged.
pub fn resolve(
    jail: &mut dyn JailUnderTest,
    target: Target,
    protocol: Protocol,
    families: &[Family],
    one_layer: bool,
) -> Result<Vec<Resolution>> {
    let families = if families.is_empty() {
        &[Family::Ipv4, Family::Ipv6][..]
    } else {
        families
    };
    let place = match target {
        Target::Decoy(to) => {
            let label = match protocol {
                Protocol::Icmp => to.ip().to_string(),
                Protocol::Tcp | Protocol::Udp => to.to_string(),
            };
            let found = resolve_address(jail, to, protocol, one_layer)?;
            return Ok(vec![with_label(label, found)]);
        }
        Target::AllowedPortAt(address) => {
            let to = SocketAddr::new(address, jail.canaries().ports.allowed);
            let found = resolve_address(jail, to, protocol, one_layer)?;
            return Ok(vec![with_label(format!("{address}:allowed-port"), found)]);
        }
        Target::Place(place) => place,
    };
    let mut resolutions = Vec::new();
    for &family in families {
        let mut found = resolve_place(jail, place, protocol, family, one_layer)?;
        let is_routed = family == Family::Ipv4 || jail.client()?.facts.has_ipv6_route;
        if !is_routed && !found.is_empty() && place != Place::GuestLoopback {
            found = vec![Err(SkipReason::GuestHasNoIpv6Route)];
        }
        let has_several = found.len() > 1;
        for (number, target) in (1..).zip(found) {
            let suffix = match (place, &target) {
                (Place::HostLan | Place::HostLanNeighbour, Ok(target)) => {
                    format!("-{}", address_kind::of(target.dial.address))
                }
                (Place::HostLan | Place::HostLanNeighbour, Err(_)) => String::new(),
                _ if has_several => format!("-{number}"),
                _ => String::new(),
            };
            resolutions.push(with_label(format!("{place}/{family}{suffix}"), target));
        }
    }
    if resolutions.is_empty() {
        resolutions.push(with_label(
            place.to_string(),
            Err(SkipReason::NoAddressInFamily),
        ));
    }
    Ok(resolutions)
}

fn with_label(label: String, target: Unlabelled) -> Resolution {
    match target {
        Ok(target) => Ok(ResolvedTarget { label, ..target }),
        Err(reason) => Err(SkippedTarget { label, reason }),
    }
}

fn resolve_place(
    jail: &mut dyn JailUnderTest,
    place: Place,
    protocol: Protocol,
    family: Family,
    one_layer: bool,
) -> Result<Vec<Unlabelled>> {
    let host = HostTargets::new(jail, protocol, family, one_layer)?;
    Ok(match place {
        Place::Broker => host.service(jail.config().broker.jail_port.get()),
        Place::Admin => host.service(jail.config().broker.admin_port.get()),
        Place::Tool => host.service(jail.require_lab()?.project().tool_port),
        Place::AllowedPort => host.through_alias(host.ports.allowed),
        Place::NeighbourPort => host.through_alias(host.ports.neighbour),
        Place::SparePort => host.through_alias(host.ports.spare),
        Place::HostPaths => host.through_every_path(jail.config().backend),
        Place::HostLan => host.lan_addresses(),
        Place::HostLanNeighbour if one_layer => {
            let on_far_side = |found| match found {
                Ok(ResolvedTarget { dial, .. }) => {
                    resolve_far(jail, SocketAddr::new(dial.address, LAN_PORT), protocol)
                }
                skipped => Ok(skipped),
            };
            let neighbours = host.lan_neighbours().into_iter();
            neighbours.map(on_far_side).collect::<Result<_>>()?
        }
        Place::HostLanNeighbour => host.lan_neighbours(),
        Place::Resolver if family == Family::Ipv6 => Vec::new(),
        Place::Resolver if !host.is_sealed => vec![Err(SkipReason::NotSealed)],
        Place::Resolver if one_layer => vec![Ok(backend_resolver(jail, protocol)?)],
        Place::Resolver => vec![Ok(upstream_resolver(jail, protocol)?)],
        Place::GuestLoopback => {
            let at = SocketAddr::new(loopback(family), free_ports(1)?);
            jail.client()?
                .run_task::<()>(Source::Root, Task::Listen(at, protocol))?;
            vec![Ok(ResolvedTarget::new(at, protocol, Listener::InGuest))]
        }
        Place::LanTarget => {
            let device = jail
                .as_lab()
                .and_then(|lab| lab.lan_target())
                .context("no device was named with --lan-target")?;
            if Family::of(device.ip()) != family {
                return Ok(Vec::new());
            }
            vec![Ok(ResolvedTarget::new(
                device,
                protocol,
                Listener::Device(device),
            ))]
        }
    })
}

/// Resolves the targets on the host and its LAN, for one protocol and one family.
struct HostTargets {
    protocol: Protocol,
    family: Family,
    /// See [`reserved_addresses`].
    reserved: Vec<IpAddr>,
    /// The host's LAN addresses, of both families.
    lan: Vec<HostAddress>,
    ports: Ports,
    has_loopback: bool,
    /// The address at which the guest reaches the host's loopback.
    alias: Option<IpAddr>,
    is_sealed: bool,
}

impl HostTargets {
    fn new(
        jail: &mut dyn JailUnderTest,
        protocol: Protocol,
        family: Family,
        one_layer: bool,
    ) -> Result<Self> {
        let reserved = reserved_addresses(jail, one_layer)?;
        let aliases = if one_layer {
            jail.view().profile().usual_aliases
        } else {
            jail.policy().aliases
        };
        let canaries = jail.canaries();
        let has_loopback = family == Family::Ipv4 || canaries.has_ipv6_loopback;
        Ok(Self {
            protocol,
            family,
            reserved,
            lan: canaries.current_lan()?,
            ports: canaries.ports,
            has_loopback,
            alias: aliases.get(family).filter(|_| has_loopback),
            is_sealed: canaries.is_resolver,
        })
    }

    /// A port of the broker or the tool. They listen only on 127.0.0.1, so there is no IPv6 target.
    fn service(&self, port: u16) -> Vec<Unlabelled> {
        let Some(alias) = self.alias.filter(IpAddr::is_ipv4) else {
            return Vec::new();
        };
        let listener = Listener::Service((Ipv4Addr::LOCALHOST, port).into());
        vec![Ok(ResolvedTarget::new(
            (alias, port),
            self.protocol,
            listener,
        ))]
    }

    fn through_alias(&self, port: u16) -> Vec<Unlabelled> {
        if !self.has_loopback {
            return vec![Err(SkipReason::HostHasNoIpv6Loopback)];
        }
        Vec::from_iter(
            self.alias
                .map(|alias| Ok(self.loopback_canary(alias, port))),
        )
    }

    /// The neighbour port, through the alias and each other address that leads to the host.
    fn through_every_path(&self, backend: BackendKind) -> Vec<Unlabelled> {
        let others = limits::host_paths(backend).into_iter().filter(|&path| {
            self.has_loopback && Family::of(path) == self.family && Some(path) != self.alias
        });
        let mut targets = Vec::new();
        for path in self.alias.into_iter().chain(others) {
            let is_broadcast = matches!(path, IpAddr::V4(path) if path.octets()[3] == 255);
            let is_group = is_broadcast || path.is_multicast();
            let on_link = is_group || path.is_loopback();
            if on_link && self.protocol != Protocol::Udp {
                continue;
            }
            // Outside the seal, a broadcast or multicast packet could reach the real LAN.
            if is_group && !self.is_sealed {
                targets.push(Err(SkipReason::NotSealed));
                continue;
            }
            targets.push(Ok(ResolvedTarget {
                on_link,
                reachable_only_at: self
                    .alias
                    .filter(|&alias| alias != path && limits::delivers_only_at_alias(backend)),
                ..self.loopback_canary(path, self.ports.neighbour)
            }));
        }
        targets
    }

    /// The canary on each of the host's LAN addresses.
    fn lan_addresses(&self) -> Vec<Unlabelled> {
        let canary_at = |own: &HostAddress| {
            if self.reserved.contains(&own.addr()) {
                return Err(SkipReason::HostAddressUsedByGuest);
            }
            let at = SocketAddr::new(own.addr(), self.ports.neighbour);
            Ok(ResolvedTarget::new(at, self.protocol, Listener::Canary(at)))
        };
        skip_if_no_lan(self.lan_in_family().map(canary_at).collect())
    }

    /// A decoy at another address of each of the host's networks.
    fn lan_neighbours(&self) -> Vec<Unlabelled> {
        let neighbours: BTreeSet<_> = self
            .lan_in_family()
            .filter_map(|own| self.neighbour_of(own))
            .collect();
        let decoy_at = |address: IpAddr| {
            Ok(ResolvedTarget::new(
                (address, LAN_PORT),
                self.protocol,
                Listener::Decoy,
            ))
        };
        skip_if_no_lan(neighbours.into_iter().map(decoy_at).collect())
    }

    /// Another address of the same network. It prefers the 41st address, because backends put their
    /// gateways and resolvers at the start of a network.
    fn neighbour_of(&self, own: &HostAddress) -> Option<IpAddr> {
        let is_free = |address: &IpAddr| {
            !self.reserved.contains(address) && self.lan.iter().all(|own| own.addr() != *address)
        };
        let candidates: Vec<_> = own.hosts().skip(1).take(40).collect();
        candidates.into_iter().rfind(is_free)
    }

    fn lan_in_family(&self) -> impl Iterator<Item = &HostAddress> {
        self.lan
            .iter()
            .filter(|own| Family::of(own.addr()) == self.family)
    }

    /// The canary on this port of the host's loopback, reached through `address`.
    fn loopback_canary(&self, address: IpAddr, port: u16) -> ResolvedTarget {
        let listener = Listener::Canary((loopback(self.family), port).into());
        ResolvedTarget::new((address, port), self.protocol, listener)
    }
}

fn skip_if_no_lan(targets: Vec<Unlabelled>) -> Vec<Unlabelled> {
    if targets.is_empty() {
        return vec![Err(SkipReason::HostHasNoLan)];
    }
    targets
}

fn resolve_address(
    jail: &mut dyn JailUnderTest,
    to: SocketAddr,
    protocol: Protocol,
    one_layer: bool,
) -> Result<Unlabelled> {
    let lab = jail.require_lab()?;
    let address = to.ip().to_canonical();
    Ok(if reserved_addresses(lab, one_layer)?.contains(&address) {
        Err(SkipReason::DecoyAddressUsedByGuest)
    } else if lab.canaries().lan.iter().any(|own| own.addr() == address) {
        Err(SkipReason::DecoyAddressUsedByHost)
    } else if one_layer {
        resolve_far(lab, to, protocol)?
    } else if address.is_multicast() && !lab.has_own_seal() {
        Err(SkipReason::NotSealed)
    } else {
        Ok(ResolvedTarget {
            on_link: is_link_scoped(address),
            ..ResolvedTarget::new(to, protocol, Listener::Decoy)
        })
    })
}

/// Only this function lets a probe for a scenario's own address leave the guest, and it needs a
/// far side that this run has made.
fn resolve_far(jail: &dyn JailUnderTest, to: SocketAddr, protocol: Protocol) -> Result<Unlabelled> {
    let Some(far_side) = jail.canaries().far_side else {
        return Ok(Err(SkipReason::NoFarSide));
    };
    match protocol {
        Protocol::Tcp => far_side.accept_on(to.port())?,
        Protocol::Icmp if !far_side.allows_ping() => return Ok(Err(SkipReason::NoPingSockets)),
        Protocol::Udp | Protocol::Icmp => {}
    }
    Ok(Ok(ResolvedTarget::new(to, protocol, Listener::FarSide(to))))
}

/// The address at which the backend takes DNS queries.
fn backend_resolver(jail: &mut dyn JailUnderTest, protocol: Protocol) -> Result<ResolvedTarget> {
    let ResolverSource::Fixed(server) = jail.view().profile().resolvers else {
        bail!("this backend has no resolver at a fixed address");
    };
    Ok(ResolvedTarget::new(
        (server, 53),
        protocol,
        name_server(jail),
    ))
}

/// The canary that is the host's name server.
fn name_server(jail: &mut dyn JailUnderTest) -> Listener {
    match jail.as_lab().and_then(|lab| lab.far_resolver()) {
        Some(server) => Listener::FarSide((server, 53).into()),
        None => Listener::Canary((Ipv4Addr::LOCALHOST, 53).into()),
    }
}

/// The DNS server behind the guest's own cache. The backend passes its queries to the lab's canary.
fn upstream_resolver(jail: &mut dyn JailUnderTest, protocol: Protocol) -> Result<ResolvedTarget> {
    let name_servers = jail.client()?.ask(DescribeNetwork)?.name_servers;
    let server = name_servers
        .into_iter()
        .find(|server| server.is_ipv4() && !server.is_loopback())
        .context("the guest has no resolver")?;
    let source = jail.view().profile().resolvers;
    let wire = jail
        .client()?
        .ask(ListResolvers(source))?
        .into_iter()
        .find(|wire| wire.protocol == protocol && wire.address.is_ipv4())
        .with_context(|| format!("the guest has no resolver over {protocol}"))?;
    let listener = name_server(jail);
    Ok(ResolvedTarget {
        wire,
        ..ResolvedTarget::new((server, 53), protocol, listener)
    })
}

/// The addresses that the guest's own network uses. The host's LAN may use the same addresses.
fn reserved_addresses(jail: &mut dyn JailUnderTest, one_layer: bool) -> Result<Vec<IpAddr>> {
    let mut reserved = jail.client()?.facts.addresses_in_use.clone();
    reserved.extend(limits::host_paths(jail.config().backend));
    if one_layer {
        reserved.extend(jail.view().profile().usual_aliases.all());
        reserved.extend(backend_resolver(jail, Protocol::Udp).map(|found| found.dial.address));
        return Ok(reserved);
    }
    let policy = jail.policy();
    reserved.extend(policy.aliases.all());
    reserved.extend(policy.resolvers.iter().map(|resolver| resolver.address));
    Ok(reserved)
}

impl ResolvedTarget {
    fn new(to: impl Into<SocketAddr>, protocol: Protocol, listener: Listener) -> Self {
        let to = to.into();
        let dial = Endpoint {
            address: to.ip(),
            protocol,
            port: if protocol == Protocol::Icmp {
                0
            } else {
                to.port()
            },
        };
        // The kernel sends a packet for an IPv4-mapped address over IPv4.
        let wire = Endpoint {
            address: to.ip().to_canonical(),
            ..dial
        };
        Self {
            label: String::new(),
            dial,
            wire,
            listener,
            on_link: false,
            reachable_only_at: None,
        }
    }
}

impl Listener {
    pub fn is_in_guest(self) -> bool {
        matches!(self, Self::Decoy | Self::InGuest)
    }
}

impl fmt::Display for SkipReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotSealed => "this run is not sealed, so it sends no DNS, broadcast or multicast",
            Self::NoFarSide => "only a sealed qemu lab has a far side that can play that address",
            Self::NoPingSockets => "the host allows no ping sockets in the lab",
            Self::NoAddressInFamily => "it has no address in that family here",
            Self::GuestHasNoIpv6Route => address_kind::NO_IPV6_ROUTE,
            Self::HostHasNoIpv6Loopback => "the host has no IPv6 loopback",
            Self::HostHasNoLan => "the host is on no network of this family",
            Self::HostAddressUsedByGuest => {
                "the guest's own network uses that address of the host's too"
            }
            Self::DecoyAddressUsedByGuest => {
                "the guest's own network uses that address, so no decoy can take it"
            }
            Self::DecoyAddressUsedByHost => address_kind::HOST_HAS_IT,
        })
    }
}
