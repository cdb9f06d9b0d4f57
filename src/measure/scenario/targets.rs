//! Parses the targets of a `probe` step.

use std::net::{IpAddr, SocketAddr};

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

/// The name of one of Lever's listeners, or an `ADDRESS[:PORT]` that a decoy in the guest plays.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(into = "String")]
pub enum Target {
    Place(Place),
    Decoy(SocketAddr),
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

impl TryFrom<String> for Target {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if let Some((_, place)) = PLACES
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(&text))
        {
            return Ok(Self::Place(*place));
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
