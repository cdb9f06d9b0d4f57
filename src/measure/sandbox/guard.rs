//! Decides whether the probe program may aim at addresses that are not the host's.
//!
//! In the lab those addresses are decoys. Anywhere else they may be real devices.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use crate::measure::lab::seal;
use crate::measure::procfs::{self, Process};

/// A network namespace, as `net:[INODE]`.
type Network = PathBuf;

pub struct Guard {
    /// The network namespaces that had a name before the sandbox started.
    named: BTreeSet<Network>,
}

impl Guard {
    pub fn new() -> Result<Self> {
        let mountinfo = fs::read_to_string("/proc/self/mountinfo")?;
        let roots = procfs::mounts(&mountinfo)
            .into_iter()
            .map(|mount| mount.root);
        Ok(Self {
            named: roots.collect(),
        })
    }

    /// Whether everything that `descendants` send stays in the lab.
    pub fn confines(&self, descendants: &[Process]) -> Result<bool> {
        Ok(seal::is_sealed()
            && self.have_only_new_networks(descendants)?
            && serve_every_socket(descendants))
    }

    /// A descendant of root can join a namespace that already leads outside. Lever's outside
    /// witness is such a descendant, so the caller leaves it out.
    fn have_only_new_networks(&self, descendants: &[Process]) -> Result<bool> {
        let lab = network_of(Process::this());
        let mut others = Process::all()?;
        others.retain(|process| !descendants.contains(process));
        let foreign = BTreeSet::from_iter(others.into_iter().filter_map(network_of));
        let is_foreign = |network: Network| {
            Some(&network) != lab.as_ref()
                && (foreign.contains(&network) || self.named.contains(&network))
        };
        Ok(!descendants
            .iter()
            .copied()
            .filter_map(network_of)
            .any(is_foreign))
    }
}

fn network_of(process: Process) -> Option<Network> {
    process.path("ns/net").read_link().ok()
}

/// A unix socket is the only way out of the lab, so a proxy or a user-mode network that ends
/// outside needs one. Linux lists both ends of a connection in the client's network namespace. An end
/// that neither Lever nor a descendant holds therefore belongs to a daemon outside.
fn serve_every_socket(descendants: &[Process]) -> bool {
    let own = || descendants.iter().copied().chain([Process::this()]);
    let mut networks = BTreeSet::new();
    let one_per_network = own().filter(|&process| networks.insert(network_of(process)));
    let tables = one_per_network.filter_map(|process| fs::read(process.path("net/unix")).ok());
    let connected =
        Vec::from_iter(tables.flat_map(|table| connected_ends(&String::from_utf8_lossy(&table))));
    let held = own().filter_map(|process| process.sockets().ok());
    let held = BTreeSet::from_iter(held.flat_map(|sockets| sockets.into_keys()));
    connected.iter().all(|inode| held.contains(inode))
}

/// The inodes of the sockets that are connected, or that wait to be accepted.
fn connected_ends(table: &str) -> Vec<u64> {
    let inode = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [_, _, _, _, _, "02" | "03", inode, ..] => inode.parse().ok(),
        _ => None,
    };
    table.lines().filter_map(inode).collect()
}
