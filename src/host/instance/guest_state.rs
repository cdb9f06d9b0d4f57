//! Asking a guest for its state, and judging what it reports.

use std::path::Path;

use anyhow::{Result, bail};

use super::Instance;
use crate::config::TreeMode;
use crate::policy::Listing;
use crate::protocol::control::{FirewallState, GuestState, Inspect, Share, TREE_MOUNT};

impl Instance {
    pub(in crate::host) fn guest_state(&self) -> Result<GuestState> {
        self.ask(self.inspect_request())
    }

    pub(super) fn inspect_request(&self) -> Inspect {
        let profile = self.backend.profile();
        Inspect {
            alias: profile.alias.to_owned(),
            resolvers: profile.resolvers,
        }
    }
}

impl GuestState {
    pub fn listing(&self) -> Result<Listing> {
        match &self.firewall {
            FirewallState::Listed(listing) => Ok(Listing::parse(listing)?),
            FirewallState::MissingProgram(program) => bail!(
                "the guest has no `{program}`, so its firewall cannot be enforced; \
                 run `lever destroy`, then `lever apply`"
            ),
        }
    }

    /// How far the guest's clock is from the host's. Call this soon after the reply arrives.
    pub fn clock_error_seconds(&self) -> u64 {
        jiff::Timestamp::now().as_second().abs_diff(self.clock)
    }

    /// Empty only if the host shares a live tree and nothing else, or shares nothing with a copy.
    pub fn missing_tree_or_extra_mounts(&self, mode: TreeMode) -> Vec<String> {
        let mut faults = self.extra_mounts(mode);
        if mode == TreeMode::Live && tree_share(&self.shares).is_none() {
            let fault =
                "mounts: the tree is not mounted at /lever; run `lever stop`, then `lever apply`";
            faults.push(fault.to_owned());
        }
        faults
    }

    /// Describes what the host shares besides a live tree.
    pub fn extra_mounts(&self, mode: TreeMode) -> Vec<String> {
        let shares = other_shares(&self.shares, mode).map(|share| {
            format!(
                "mounts: the guest has a {} share at {}",
                share.file_system, share.mount_point
            )
        });
        let mac_paths = self.mac_paths.iter();
        let mac_paths = mac_paths
            .map(|path| format!("mounts: the guest has {path}, where a Mac's files are shared"));
        shares.chain(mac_paths).collect()
    }
}

fn tree_share(shares: &[Share]) -> Option<&Share> {
    shares
        .iter()
        .find(|share| share.mount_point.as_str() == TREE_MOUNT)
}

/// A bind mount of the tree's own share, below the tree, exposes nothing more.
fn other_shares(shares: &[Share], mode: TreeMode) -> impl Iterator<Item = &Share> {
    let tree = tree_share(shares).filter(|_| mode == TreeMode::Live);
    let tree = tree.map(|share| &share.source);
    shares.iter().filter(move |share| {
        Some(&share.source) != tree
            || !Path::new(share.mount_point.as_str()).starts_with(TREE_MOUNT)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn faults(shares: &[(&str, &str)]) -> Vec<String> {
        faults_in(TreeMode::Live, shares)
    }

    #[test]
    fn a_private_copy_has_no_share() {
        assert_eq!(faults_in(TreeMode::Copy, &[]), [""; 0]);
        assert_eq!(faults_in(TreeMode::Copy, &[("lever", "/lever")]).len(), 1);
    }

    fn faults_in(mode: TreeMode, shares: &[(&str, &str)]) -> Vec<String> {
        let share = |&(source, mount_point): &(&str, &str)| Share {
            source: source.into(),
            mount_point: mount_point.into(),
            file_system: "virtiofs".into(),
        };
        let state = GuestState {
            boot_id: Default::default(),
            kernel: Default::default(),
            clock: 0,
            stamp: Default::default(),
            agent_sha256: Default::default(),
            shares: shares.iter().map(share).collect(),
            mac_paths: Vec::new(),
            has_copy: false,
            aliases: None,
            resolvers: Vec::new(),
            firewall: FirewallState::MissingProgram("nft".into()),
            resolver: crate::protocol::control::ResolverState::NeverStarted,
        };
        state.missing_tree_or_extra_mounts(mode)
    }

    #[test]
    fn only_the_tree_may_be_shared() {
        assert_eq!(
            faults(&[("lever", "/lever"), ("lever", "/lever/x")]),
            [""; 0]
        );
        assert_eq!(
            faults(&[("lever", "/lever"), ("lever", "/leverage")]),
            ["mounts: the guest has a virtiofs share at /leverage"]
        );
        assert_eq!(faults(&[]).len(), 1);
        assert_eq!(faults(&[("a", "/lever"), ("b", "/lever/x")]).len(), 1);
        assert_eq!(faults(&[("a", "/lever"), ("b", "/lever")]).len(), 1);
    }
}
