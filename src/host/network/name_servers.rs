//! The host's second and third name servers. QEMU's user network forwards only to the first, so the guest
//! is given the others, and moves on to them as the host does.

use std::net::IpAddr;

use anyhow::{Context, Result};

use crate::config::BackendKind;
use crate::host::instance::survey::Survey;
use crate::host::instance::{CALL_LIMIT, Jail, setup};
use crate::policy::Aliases;

/// The backend's `resolvers` script prints this file, so the firewall accepts what it lists.
const TELL_GUEST: &str = r#"
set -e
link=$(ip -o route get "$GATEWAY")
link=${link#* dev }
resolvectl dns "${link%% *}" 10.0.2.3 $SERVERS
for server in $SERVERS; do echo "udp $server 53"; echo "tcp $server 53"; done >/run/lever-resolvers"#;

impl Jail {
    /// Returns whether the guest's list had to change.
    pub(in crate::host) fn share_name_servers(&self, survey: &Survey) -> Result<bool> {
        if self.config.backend != BackendKind::Qemu {
            return Ok(false);
        }
        let aliases = self.backend.profile().usual_aliases;
        let wanted = fallbacks(
            &std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default(),
            aliases,
        );
        let mut known = Vec::from_iter(survey.resolvers.iter().map(|resolver| resolver.address));
        known.dedup();
        if known.get(1..) == Some(&wanted) {
            return Ok(false);
        }
        let servers = Vec::from_iter(wanted.iter().map(IpAddr::to_string)).join(" ");
        let script = setup::with_inputs(
            &[("SERVERS", &servers), ("GATEWAY", &aliases.v4.to_string())],
            TELL_GUEST,
        );
        self.root_shell(&script, false)?
            .run(CALL_LIMIT)
            .context("cannot give the guest the host's name servers")?;
        Ok(true)
    }
}

/// The addresses at which the guest finds them. It can reach no loopback address of the host's but the usual two.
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
        _ if server.is_loopback()
            || server.is_unspecified()
            || crate::measure::probe::shared::is_link_scoped(server) =>
        {
            None
        }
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
