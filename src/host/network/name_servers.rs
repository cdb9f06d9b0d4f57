//! Giving the guest the host's second and third name servers.
//!
//! QEMU's user network forwards queries only to the host's first name server. Listing the rest lets
//! the guest fall back as the host does.

use std::net::IpAddr;

use anyhow::{Context, Result};

use crate::host::instance::Jail;
use crate::policy::{Aliases, is_link_scoped};
use crate::protocol::control::{GuestState, ResolverSource, SetNameServers};

impl Jail {
    /// Returns whether the guest's list had to change.
    pub(in crate::host) fn share_name_servers(&self, guest: &GuestState) -> Result<bool> {
        let ResolverSource::WithFallbacks(first) = self.backend.profile().resolvers else {
            return Ok(false);
        };
        let aliases = self.backend.profile().usual_aliases;
        let resolv_conf = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
        let fallbacks = fallbacks(&resolv_conf, aliases);
        let mut known = Vec::from_iter(guest.resolvers.iter().map(|resolver| resolver.address));
        known.dedup();
        if known.get(1..) == Some(&fallbacks) {
            return Ok(false);
        }
        let request = SetNameServers {
            gateway: aliases.v4.into(),
            first,
            fallbacks,
        };
        self.ask(request)
            .context("cannot give the guest the host's name servers")?;
        Ok(true)
    }
}

/// The servers that QEMU does not forward to, at the addresses where the guest can reach them.
/// Of the host's loopback addresses, the guest can reach only 127.0.0.1 and ::1.
fn fallbacks(resolv_conf: &str, aliases: Aliases) -> Vec<IpAddr> {
    let servers = resolv_conf
        .lines()
        .filter_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next());
    let mut servers = Vec::from_iter(
        servers
            .take(3)
            .filter_map(|server| server.parse::<IpAddr>().ok()),
    );
    let forwarded = servers.iter().copied().find(IpAddr::is_ipv4);
    servers.retain(|&server| Some(server) != forwarded);
    servers.dedup();
    let in_guest = |server: IpAddr| match server {
        IpAddr::V4(std::net::Ipv4Addr::LOCALHOST) => Some(aliases.v4.into()),
        IpAddr::V6(std::net::Ipv6Addr::LOCALHOST) => aliases.v6.map(IpAddr::from),
        _ if server.is_loopback() || server.is_unspecified() || is_link_scoped(server) => None,
        _ => Some(server),
    };
    servers.into_iter().filter_map(in_guest).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_servers_that_the_host_would_try_are_shared() {
        let aliases = Aliases {
            v4: [10, 0, 2, 2].into(),
            v6: None,
        };
        let shared = |servers: &[&str]| {
            let text = String::from_iter(
                servers
                    .iter()
                    .map(|server| format!("nameserver {server} # note\n")),
            );
            Vec::from_iter(fallbacks(&text, aliases).iter().map(IpAddr::to_string))
        };
        assert_eq!(shared(&["192.0.2.1"]), [""; 0]);
        assert_eq!(
            shared(&["192.0.2.1", "127.0.0.1", "2001:db8::1", "192.0.2.4"]),
            ["10.0.2.2", "2001:db8::1"]
        );
        assert_eq!(shared(&["192.0.2.1", "fe80::1%eth0", "127.0.0.9"]), [""; 0]);
    }
}
