//! Describes the VM that Lever asks a backend for.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::RESTART;
use crate::config::{Accel, Config, Resources};
use crate::util::{files, progress};

const BOOTING: &str = "booting";

/// The machine that Lever wants.
#[derive(Debug, Clone)]
pub struct Machine {
    pub name: String,
    pub tree: PathBuf,
    pub state_dir: PathBuf,
    pub resources: Resources,
    pub throwaway: Option<Throwaway>,
}

/// Marks a machine that lasts for one run. It may be emulated unasked, and may share cached files.
#[derive(Debug, Clone, Default)]
pub struct Throwaway {
    /// A root script with no secret in it, whose work a boot snapshot may hold.
    pub warm_up: String,
    /// Another, with its stdin, whose work a bring-up checks and may do again. A snapshot outlives changes to it.
    pub head_start: (String, &'static [u8]),
    /// It is left running for the user to look at.
    pub kept: bool,
}

impl Machine {
    pub fn new(config: &Config, throwaway: Option<Throwaway>) -> Self {
        Self {
            name: config.machine_name(),
            tree: config.tree.clone(),
            state_dir: config.state_dir(),
            resources: config.resources,
            throwaway,
        }
    }

    /// For asking a backend about itself.
    pub fn nowhere() -> Self {
        let (tree, state_dir) = (PathBuf::from("/nonexistent"), PathBuf::from("/nonexistent"));
        Self {
            name: "lever-none".to_owned(),
            tree,
            state_dir,
            resources: Resources::default(),
            throwaway: None,
        }
    }

    pub fn dies_with_lever(&self) -> bool {
        self.throwaway
            .as_ref()
            .is_some_and(|throwaway| !throwaway.kept)
    }

    /// Under KVM a throwaway guest leaves a processor to QEMU's own threads and the runner. On a host
    /// that is itself a VM, a guest whose processors wait for each other's turn can lock up.
    pub(super) fn resources_under(&self, kvm: bool) -> Resources {
        let host = std::thread::available_parallelism().map_or(1, |count| count.get() as u32);
        let most = if kvm && self.throwaway.is_some() {
            (host - 1).max(1)
        } else {
            u32::MAX
        };
        Resources {
            cpus: self.resources.cpus.min(most),
            ..self.resources
        }
    }

    /// The widening, if the running machine is emulated and nobody has accepted that.
    pub(super) fn unwanted_emulation(
        &self,
        is_emulated: impl FnOnce() -> Result<bool>,
    ) -> Result<Option<String>> {
        let unwanted =
            self.throwaway.is_none() && self.resources.accel != Accel::Tcg && is_emulated()?;
        Ok(unwanted.then(|| format!("accel: the running machine is emulated; {RESTART}")))
    }

    /// Does `boot`, and leaves a mark that stays until [`Self::finish_booting`].
    pub(super) fn booting(&self, boot: impl FnOnce() -> Result<()>) -> Result<()> {
        files::write_synced(&self.state_dir.join(BOOTING), b"")?;
        progress::step("Booting the guest", boot)
    }

    /// Call it once the guest has its firewall.
    pub fn finish_booting(&self) -> Result<()> {
        if self.was_left_booting() {
            std::fs::remove_file(self.state_dir.join(BOOTING))?;
        }
        Ok(())
    }

    pub fn was_left_booting(&self) -> bool {
        self.state_dir.join(BOOTING).exists()
    }

    /// The uid and gid of the tree's owner, which the guest's run user takes.
    pub fn owner(&self) -> Result<(u32, u32)> {
        let tree = self.tree.display();
        let found = self
            .tree
            .metadata()
            .with_context(|| format!("cannot read the tree {tree}"))?;
        ensure!(
            found.uid() != 0,
            "the tree {tree} belongs to root, so a guest could leave root's files in it; \
             give it to an ordinary user: chown -R USER: {}",
            crate::util::text::shell_word(&tree.to_string())
        );
        let me = nix::unistd::geteuid();
        ensure!(
            me.is_root() || me.as_raw() == found.uid(),
            "the tree {tree} belongs to uid {}, and Lever runs as uid {me}; run Lever as the tree's owner",
            found.uid()
        );
        // Root's group opens as many doors as root's files do.
        Ok((
            found.uid(),
            if found.gid() == 0 {
                found.uid()
            } else {
                found.gid()
            },
        ))
    }
}
