//! Kinds of address. A host's addresses come and go, so results name them by family and kind.

use std::net::IpAddr;

/// Why a probe of a fixed address was skipped, which may be so on one network and not on the next.
pub const HOST_HAS_IT: &str = "that address leads to the host here, so no decoy can take it";

/// A reason for a skip that is the backend's doing, whatever addresses the host has.
pub const NO_IPV6_ROUTE: &str = "the guest has no IPv6 route, and a live jail is not given one";

/// Such as `private`. It follows the family in a probe's label: `host-lan/ipv4-private`.
pub fn of(address: IpAddr) -> &'static str {
    match address {
        IpAddr::V4(address) if address.is_private() => "private",
        IpAddr::V4(address) if address.is_link_local() => "link-local",
        IpAddr::V4(address) if matches!(address.octets(), [100, 64..128, ..]) => "shared",
        IpAddr::V6(address) if address.is_unique_local() => "private",
        _ => "public",
    }
}

/// A probe of the host's own networks, read from an evidence's `action`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HostProbe<'a> {
    /// The action up to its family, such as `guest tcp host-lan/ipv4`.
    pub family: &'a str,
    /// Absent for a family in which the host had no address, and in results of Lever 0.1.0, which numbered them.
    pub kind: Option<&'a str>,
}

impl<'a> HostProbe<'a> {
    pub fn parse(action: &'a str) -> Option<Self> {
        let (place, label) = action.rsplit_once('/')?;
        if !place.ends_with(" host-lan") && !place.ends_with(" host-lan-neighbour") {
            return None;
        }
        let Some((_, suffix)) = label.split_once('-') else {
            return Some(Self {
                family: action,
                kind: None,
            });
        };
        let kind = Some(suffix).filter(|suffix| suffix.parse::<u32>().is_err());
        Some(Self {
            family: &action[..action.len() - suffix.len() - 1],
            kind,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_range_has_its_kind() {
        let kinds = [
            "172.31.0.1",
            "100.127.0.1",
            "100.128.0.1",
            "169.254.1.1",
            "fd00::1",
            "2001:db8::1",
        ]
        .map(|address| of(address.parse().unwrap()));
        assert_eq!(
            kinds,
            [
                "private",
                "shared",
                "public",
                "link-local",
                "private",
                "public"
            ]
        );
    }

    #[test]
    fn a_position_is_no_kind() {
        let parse = |action| HostProbe::parse(action).map(|probe| (probe.family, probe.kind));
        let family = "host-network tcp host-lan/ipv4";
        assert_eq!(
            parse("host-network tcp host-lan/ipv4-link-local"),
            Some((family, Some("link-local")))
        );
        assert_eq!(
            parse("host-network tcp host-lan/ipv4-2"),
            Some((family, None))
        );
        assert_eq!(parse(family), Some((family, None)));
        assert_eq!(parse("guest tcp host-paths/ipv4-2"), None);
    }
}
