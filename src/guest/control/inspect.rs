//! Reading the guest's state for a bring-up.

use std::path::Path;

use anyhow::Result;

use super::{firewall, names, read_or_empty, resolver};
use crate::protocol::control::{FirewallState, GuestState, GuestText, Inspect, Share};
use crate::protocol::copy::COPIED_MARKER;

/// File systems through which a host can share its files.
const SHARED_TYPES: [&str; 8] = [
    "9p",
    "virtiofs",
    "fuse.sshfs",
    "nfs",
    "nfs4",
    "cifs",
    "vboxsf",
    "prl_fs",
];
const MAC_PATHS: [&str; 2] = ["/Users", "/mnt/mac"];

pub fn inspect(request: Inspect) -> Result<GuestState> {
    let firewall = match firewall::missing_program() {
        Some(program) => FirewallState::MissingProgram(program.into()),
        None => FirewallState::Listed(firewall::list()?),
    };
    // A closed firewall blocks DNS, so a lookup would only wait for its timeout.
    let has_dns = !matches!(&firewall, FirewallState::Listed(rules) if rules.drops_all_ipv4());
    let line = |path| GuestText::from(read_or_empty(path).trim());
    let mac_paths = MAC_PATHS
        .into_iter()
        .filter(|path| Path::new(path).exists());
    Ok(GuestState {
        boot_id: line("/proc/sys/kernel/random/boot_id"),
        kernel: line("/proc/sys/kernel/osrelease"),
        stamp: line("/run/lever-stamp"),
        agent_sha256: line("/opt/lever/sha256"),
        shares: shares(&read_or_empty("/proc/1/mounts")),
        mac_paths: mac_paths.map(GuestText::from).collect(),
        has_copy: Path::new(COPIED_MARKER).exists(),
        aliases: names::resolve_alias(&request.alias, has_dns),
        resolvers: names::resolvers(request.resolvers)?,
        firewall,
        resolver: resolver::state(),
        clock: jiff::Timestamp::now().as_second(),
    })
}

fn shares(mounts: &str) -> Vec<Share> {
    let share = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [source, mount_point, file_system, ..] if SHARED_TYPES.contains(&file_system) => {
            Some(Share {
                source: source.into(),
                mount_point: mount_point.into(),
                file_system: file_system.into(),
            })
        }
        _ => None,
    };
    mounts.lines().filter_map(share).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_file_systems_that_can_share_a_host_s_files_are_reported() {
        let found = super::shares(
            "/dev/vda / ext4 rw 0 0\nlever /lever virtiofs rw 0 0\nh:/ /mnt nfs4 ro 0 0",
        );
        let points = Vec::from_iter(found.iter().map(|share| share.mount_point.as_str()));
        assert_eq!(points, ["/lever", "/mnt"]);
    }
}
