//! Decides a connection by its name, and then by each address that the name resolves to.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{AllowEntry, DenyEntry, Destination, Host, HostEntry, HostName, NamePattern};
use crate::policy::AddressClass;
use crate::policy::address_class::embedded_ipv4;

/// Hosts that an entry allows. A preset gives one of these for each of its hosts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opening {
    pub hosts: HostEntry,
    pub entry: AllowEntry,
}

/// Why a connection or a packet was let out, or was not.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum EgressRule {
    AllowHosts,
    DenyHosts,
    NotListed,
    /// The name resolves to a private address, and its entry does not say that this is meant.
    PrivateAddress,
    /// A metadata or reserved address, or a port of the broker or of a tool.
    ForbiddenAddress,
    BadName,
    /// On port 443, the first bytes were not a TLS hello that names a server.
    NoSni,
    OtherSni,
    /// On port 80, a request was for another host.
    OtherHost,
    BadRequest,
    OverLimit,
    /// Allowed, but the host could not resolve the name.
    Unresolved,
    /// Allowed, but the host could not connect.
    Unreachable,
    GuestFirewall,
    HostFirewall,
}

crate::util::text::display_as_serialized!(EgressRule);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Decision {
    Allowed(AllowEntry),
    Denied(DenyEntry),
    Refused(EgressRule),
}

/// Finds the patterns that match a name, in a time that does not depend on their number.
pub struct Index<T> {
    exact: HashMap<String, Vec<T>>,
    below: HashMap<String, Vec<T>>,
}

#[derive(Default)]
pub struct NameRules {
    names: Index<Opening>,
    addresses: HashMap<Ipv4Addr, Vec<Opening>>,
    denied_names: Index<DenyEntry>,
    denied_ranges: Vec<IpNet>,
    /// Ports of the host that no entry can open.
    closed_ports: Vec<u16>,
}

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self {
            exact: HashMap::new(),
            below: HashMap::new(),
        }
    }
}

impl<T> Index<T> {
    pub fn insert(&mut self, pattern: &NamePattern, value: T) {
        let (map, name) = match pattern {
            NamePattern::Exact(name) => (&mut self.exact, name),
            NamePattern::Below(parent) => (&mut self.below, parent),
        };
        map.entry(name.to_string()).or_default().push(value);
    }

    /// The most specific match comes first.
    pub fn matching<'a>(&'a self, name: &'a HostName) -> impl Iterator<Item = &'a T> {
        let above = name.parents().filter_map(|parent| self.below.get(parent));
        let exact = self.exact.get(name.as_str());
        exact.into_iter().chain(above).flatten()
    }
}

impl NameRules {
    pub fn new(openings: &[Opening], denials: &[DenyEntry], closed_ports: &[u16]) -> Self {
        let mut rules = Self {
            closed_ports: closed_ports.to_vec(),
            ..Self::default()
        };
        for opening in openings {
            match &opening.hosts {
                HostEntry::Names(pattern, _) => rules.names.insert(pattern, opening.clone()),
                HostEntry::Address(address, _) => {
                    let list = rules.addresses.entry(*address).or_default();
                    list.push(opening.clone());
                }
            }
        }
        for denial in denials {
            match denial {
                DenyEntry::Names(pattern) => rules.denied_names.insert(pattern, denial.clone()),
                DenyEntry::Range(range) => rules.denied_ranges.push(*range),
            }
        }
        rules
    }

    /// Decides by the name alone, before anything is resolved.
    pub fn decide(&self, to: &Destination) -> Decision {
        let (denial, openings) = match &to.host {
            Host::Name(name) => (
                self.denied_names.matching(name).next().cloned(),
                Vec::from_iter(self.names.matching(name)),
            ),
            Host::Address(address) => (
                self.denied_range((*address).into()),
                Vec::from_iter(self.addresses.get(address).into_iter().flatten()),
            ),
        };
        if let Some(denial) = denial {
            return Decision::Denied(denial);
        }
        let on_port = openings.iter().filter(|own| own.hosts.allows_port(to.port));
        // An entry marked `private` allows all that an unmarked one does, so it comes first.
        match on_port.min_by_key(|own| !own.entry.private) {
            Some(opening) => Decision::Allowed(opening.entry.clone()),
            None => Decision::Refused(EgressRule::NotListed),
        }
    }

    /// Decides whether the host may dial `address` for `to`. `on_link` are the host's networks.
    pub fn decide_address(&self, to: &Destination, address: IpAddr, on_link: &[IpNet]) -> Decision {
        let entry = match self.decide(to) {
            Decision::Allowed(entry) => entry,
            refused => return refused,
        };
        if let Some(denial) = self.denied_range(address) {
            return Decision::Denied(denial);
        }
        match AddressClass::of(address, on_link) {
            AddressClass::Forbidden => Decision::Refused(EgressRule::ForbiddenAddress),
            AddressClass::Private if self.is_closed((address, to.port).into(), on_link) => {
                Decision::Refused(EgressRule::ForbiddenAddress)
            }
            AddressClass::Private if !entry.private => {
                Decision::Refused(EgressRule::PrivateAddress)
            }
            AddressClass::Private | AddressClass::Public => Decision::Allowed(entry),
        }
    }

    fn denied_range(&self, address: IpAddr) -> Option<DenyEntry> {
        let inner = embedded_ipv4(address).map_or(address, IpAddr::V4);
        let holds = |range: &&IpNet| range.contains(&address) || range.contains(&inner);
        self.denied_ranges
            .iter()
            .find(holds)
            .copied()
            .map(DenyEntry::Range)
    }

    /// A tool may listen on any address of the host, so its port is closed on the host's networks too.
    fn is_closed(&self, to: SocketAddr, on_link: &[IpNet]) -> bool {
        let address = embedded_ipv4(to.ip()).map_or(to.ip(), IpAddr::V4);
        let is_near = address.is_loopback() || on_link.iter().any(|lan| lan.contains(&address));
        is_near && self.closed_ports.contains(&to.port())
    }
}

impl Decision {
    pub fn is_allowed(&self) -> bool {
        matches!(self, Self::Allowed(_))
    }

    pub fn rule(&self) -> EgressRule {
        match self {
            Self::Allowed(_) => EgressRule::AllowHosts,
            Self::Denied(_) => EgressRule::DenyHosts,
            Self::Refused(rule) => *rule,
        }
    }

    /// The entry of the config that decided, if one did.
    pub fn entry(&self) -> Option<String> {
        match self {
            Self::Allowed(entry) => Some(entry.to_string()),
            Self::Denied(entry) => Some(entry.to_string()),
            Self::Refused(_) => None,
        }
    }
}

impl EgressRule {
    /// Whether Lever refused the connection, as opposed to allowing it, with or without success.
    pub fn is_denial(self) -> bool {
        !matches!(
            self,
            Self::AllowHosts | Self::Unresolved | Self::Unreachable
        )
    }

    /// Says what happened to a connection to `to`, and what the operator can do about it.
    pub fn explain(self, to: &Destination) -> String {
        let allow = |private| {
            let entry = AllowEntry::for_destination(to, private);
            format!("To allow it, run on the host: lever egress allow {entry}")
        };
        match self {
            Self::NotListed => format!("it is not in allow_hosts. {}", allow(false)),
            Self::PrivateAddress => format!("it has a private address. {}", allow(true)),
            Self::AllowHosts => "it is in allow_hosts".into(),
            Self::DenyHosts => "it is in deny_hosts, which wins over allow_hosts".into(),
            Self::ForbiddenAddress => {
                "it leads to a metadata or reserved address, or to a port of the broker or of a \
                 tool, and those can never be allowed"
                    .into()
            }
            Self::BadName => "that is not a host name".into(),
            Self::NoSni => "port 443 carries only TLS that names its server".into(),
            Self::OtherSni => "the TLS hello names another server".into(),
            Self::OtherHost => "the request is for another host".into(),
            Self::BadRequest => "port 80 carries only plain HTTP/1 requests".into(),
            Self::OverLimit => "the jail has too many connections open".into(),
            Self::Unresolved => "the host cannot resolve that name".into(),
            Self::Unreachable => "the host cannot connect to it".into(),
            Self::GuestFirewall | Self::HostFirewall => "the firewall drops it".into(),
        }
    }
}
