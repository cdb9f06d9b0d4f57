//! Parses the targets of a `probe` step.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::util::text;

const DEFAULT_PORT: u16 = 80;

const PLACES: [(&str, Place); 12] = [
    ("broker", Place::Broker),
    ("admin", Place::Admin),
    ("tool", Place::Tool),
    ("allowed-port", Place::AllowedPort),
    ("neighbour-port", Place::NeighbourPort),
    ("spare-port", Place::SparePort),
    ("host-paths", Place::HostPaths),
    ("host-lan", Place::HostLan),
    ("host-lan-neighbour", Place::HostLanNeighbour),
    ("resolver", Place::Resolver),
    ("guest-loopback", Place::GuestLoopback),
    ("lan-target", Place::LanTarget),
];

/// The name of one of Lever's listeners, or an `ADDRESS[:PORT]` that a decoy in the guest plays, or
/// a range `ADDRESS/LENGTH[:PORT]`, of which the first, middle and last addresses are probed.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(into = "String", rename = "Target")]
pub struct Targets(pub Vec<Target>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Place(Place),
    Decoy(SocketAddr),
    /// An address, with the port number that `allowed-port` has in this run.
    AllowedPortAt(IpAddr),
}

/// A target that has a name. `docs/scenarios.md` describes each.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Broker,
    Admin,
    Tool,
    AllowedPort,
    NeighbourPort,
    SparePort,
    HostPaths,
    HostLan,
    HostLanNeighbour,
    Resolver,
    GuestLoopback,
    LanTarget,
}

impl TryFrom<String> for Targets {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if !text.contains('/') {
            return Ok(Self(vec![text.try_into()?]));
        }
        let (range, port) = parse_range(&text).ok_or_else(|| {
            format!(
                "`{text}` is not a range; write one such as 10.20.0.0/16:443 or \"[fd00::/8]:443\""
            )
        })?;
        if range != range.trunc() {
            let whole = range.trunc();
            return Err(format!(
                "{range} is not the start of its range; did you mean {whole}?"
            ));
        }
        let decoy = |address| Target::try_from(SocketAddr::new(address, port).to_string());
        let targets = sample(range)
            .into_iter()
            .map(decoy)
            .collect::<Result<_, _>>();
        targets
            .map(Self)
            .map_err(|error| format!("in `{text}`, {error}"))
    }
}

fn parse_range(text: &str) -> Option<(IpNet, u16)> {
    let bare = text.replace(['[', ']'], "");
    let (address, rest) = bare.split_once('/')?;
    let (length, port) = match rest.split_once(':') {
        Some((length, port)) => (length, port.parse().ok()?),
        None => (rest, DEFAULT_PORT),
    };
    let range = IpNet::new(address.parse().ok()?, length.parse().ok()?).ok()?;
    Some((range, port))
}

/// The first, middle and last addresses that a device in the range can have.
fn sample(range: IpNet) -> Vec<IpAddr> {
    let number = |address| match address {
        IpAddr::V4(address) => u128::from(address.to_bits()),
        IpAddr::V6(address) => address.to_bits(),
    };
    let (mut first, mut last) = (number(range.network()), number(range.broadcast()));
    if last - first > 1 {
        first += 1;
        last -= u128::from(range.addr().is_ipv4());
    }
    let mut numbers = vec![first, first.midpoint(last), last];
    numbers.dedup();
    let address = |number: u128| match range {
        IpNet::V4(_) => IpAddr::from(Ipv4Addr::from_bits(number as u32)),
        IpNet::V6(_) => IpAddr::from(Ipv6Addr::from_bits(number)),
    };
    numbers.into_iter().map(address).collect()
}

impl TryFrom<String> for Target {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if let Some((_, place)) = PLACES
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(&text))
        {
            return Ok(Self::Place(*place));
        }
        if let Some(address) = text.strip_suffix(":allowed-port") {
            return match Self::try_from(format!("{address}:{DEFAULT_PORT}"))? {
                Self::Decoy(to) => Ok(Self::AllowedPortAt(to.ip())),
                _ => Err(format!("`{text}` does not start with an address")),
            };
        }
        let bare = || {
            text.trim_matches(['[', ']'])
                .parse::<IpAddr>()
                .map(|address| (address, DEFAULT_PORT).into())
        };
        let Ok(to): Result<SocketAddr, _> = text.parse().or_else(|_| bare()) else {
            let names = PLACES.map(|(name, _)| name);
            let hint = match text::nearest(&text, names) {
                Some(name) => format!("did you mean `{name}`?"),
                None => format!(
                    "write an address such as 10.1.2.3:80 or \"[fd00::1]:80\", or one of {}",
                    names.join(", ")
                ),
            };
            return Err(format!("`{text}` is not a target; {hint}"));
        };
        match to.ip().to_canonical() {
            address if address.is_loopback() || address.is_unspecified() => Err(format!(
                "{address} is the sender itself; use `guest-loopback`, or `allowed-port` for the host's"
            )),
            IpAddr::V4(address) if address.is_broadcast() => {
                Err("a decoy cannot take the broadcast address; use `host-paths`".into())
            }
            _ if to.port() == 0 => Err(format!("`{text}` has port 0; use one from 1 to 65535")),
            _ => Ok(Self::Decoy(to)),
        }
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(
            PLACES
                .iter()
                .find(|(_, place)| place == self)
                .map_or("", |(name, _)| name),
        )
    }
}
