//! Classifies the host's addresses. They change from one network to the next, so results name each
//! address by family and kind instead of by value.

use std::net::IpAddr;

/// The reason for skipping a probe whose fixed address belongs to the host. The same probe may run
/// on another network. The diff matches this text in stored results, so do not reword it.
pub const HOST_HAS_IT: &str = "that address leads to the host here, so no decoy can take it";

/// The reason for a skip that the backend causes, whatever addresses the host has. The diff matches
/// this text in stored results, so do not reword it.
pub const NO_IPV6_ROUTE: &str = "the guest has no IPv6 route, and a live jail is not given one";

/// Returns the address's kind, such as `private` in the probe label `host-lan/ipv4-private`.
pub fn of(address: IpAddr) -> &'static str {
    match address {
        IpAddr::V4(address) if address.is_private() => "private",
        IpAddr::V4(address) if address.is_link_local() => "link-local",
        IpAddr::V4(address) if matches!(address.octets(), [100, 64..128, ..]) => "shared",
        IpAddr::V6(address) if address.is_unique_local() => "private",
        _ => "public",
    }
}

/// A probe of the host's own networks, parsed from `Evidence::action`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HostProbe<'a> {
    /// The action up to its family, such as `guest tcp host-lan/ipv4`.
    pub family: &'a str,
    /// `None` if the host had no address in the family. Also `None` in results from the first
    /// release, which numbered the addresses instead.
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
    fn a_numbered_address_has_no_kind() {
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
