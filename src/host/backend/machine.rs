//! Describes the VM that Lever asks a backend for.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::config::{Accel, Resources, SHARE_RECORD, UncheckedConfig, unprivileged_owner};
use crate::host::tree::{FileId, Tree};
use crate::util::{files, progress};

/// The marker file in the state directory that exists while a boot is unfinished.
const BOOTING: &str = "booting";

/// The VM that a config asks for.
#[derive(Debug, Clone)]
pub struct Machine {
    pub name: String,
    /// The directory to mount. A machine with a private copy mounts nothing.
    pub tree: Option<PathBuf>,
    pub uses_ready_image: bool,
    pub state_dir: PathBuf,
    pub resources: Resources,
    pub boot: BootOptions,
}

/// How to boot a machine. The defaults suit an instance that the user keeps.
#[derive(Debug, Clone, Default)]
pub struct BootOptions {
    /// Falls back to software emulation if KVM does not work, even without `accel: tcg`.
    pub may_emulate: bool,
    /// Symlinks to the cached image, so the machine's disk is unusable once the cache is pruned.
    pub shares_cached_files: bool,
    /// Kills the VM when this process exits.
    pub dies_with_lever: bool,
    /// Under KVM, leaves one host CPU free for QEMU's own threads and for Lever. If the host is
    /// itself a VM, a guest whose CPUs wait for each other to be scheduled can lock up.
    pub leaves_one_cpu_free: bool,
    /// Promises that the machine is removed when this command ends. So it never boots under another
    /// accelerator, and kernel arguments that suit only emulation may be stored with it.
    pub is_temporary: bool,
    /// Starts a new machine from a cached boot snapshot, if the backend has snapshots.
    pub snapshot: Option<SnapshotScripts>,
}

impl BootOptions {
    /// The options for a machine that is removed when this command ends.
    pub fn temporary() -> Self {
        Self {
            may_emulate: true,
            shares_cached_files: true,
            dies_with_lever: true,
            leaves_one_cpu_free: true,
            is_temporary: true,
            snapshot: None,
        }
    }
}

/// `share.json`: the directory that the machine was started with.
#[derive(Serialize, Deserialize)]
struct ShareRecord {
    version: u32,
    path: PathBuf,
    id: FileId,
}

/// Root scripts that run before a boot snapshot is taken. Snapshots are cached, so neither script
/// may contain a secret.
#[derive(Debug, Clone, Default)]
pub struct SnapshotScripts {
    /// Runs first. Its text is part of the cache key, so a change causes a new snapshot.
    pub keyed: String,
    /// Runs second. It is not part of the cache key, so a snapshot may hold the work of an older
    /// version. Use it only for work that each bring-up checks and can redo.
    pub unkeyed: String,
    pub unkeyed_stdin: &'static [u8],
}

impl Machine {
    pub fn new(config: &UncheckedConfig, boot: BootOptions) -> Self {
        Self {
            name: config.machine_name(),
            tree: config.live_tree().map(Path::to_owned),
            uses_ready_image: config.uses_ready_image(),
            state_dir: config.state_dir(),
            resources: config.resources,
            boot,
        }
    }

    /// Returns a placeholder machine, for queries about a backend that involve no VM.
    pub fn placeholder() -> Self {
        let (tree, state_dir) = (PathBuf::from("/nonexistent"), PathBuf::from("/nonexistent"));
        Self {
            name: "lever-none".to_owned(),
            tree: Some(tree),
            uses_ready_image: false,
            state_dir,
            resources: Resources::default(),
            boot: BootOptions::default(),
        }
    }

    pub fn dies_with_lever(&self) -> bool {
        self.boot.dies_with_lever
    }

    /// Returns the resources to boot with, after [`BootOptions::leaves_one_cpu_free`] is applied.
    pub(super) fn resources_under(&self, kvm: bool) -> Resources {
        let host = std::thread::available_parallelism().map_or(1, |count| count.get() as u32);
        let most = if kvm && self.boot.leaves_one_cpu_free {
            (host - 1).max(1)
        } else {
            u32::MAX
        };
        Resources {
            cpus: self.resources.cpus.min(most),
            ..self.resources
        }
    }

    /// Whether the config or the boot options permit software emulation.
    pub(super) fn permits_emulation(&self) -> bool {
        self.boot.may_emulate || self.resources.accel == Accel::Tcg
    }

    /// Runs `boot`, and first writes a marker file that stays until [`Self::finish_booting`].
    pub(super) fn booting(&self, boot: impl FnOnce() -> Result<()>) -> Result<()> {
        files::write_synced(&self.state_dir.join(BOOTING), b"")?;
        progress::step("Booting the guest", boot)
    }

    /// Removes the boot marker. Call this once the guest's firewall is in place.
    pub fn finish_booting(&self) -> Result<()> {
        if self.was_left_booting() {
            std::fs::remove_file(self.state_dir.join(BOOTING))?;
        }
        Ok(())
    }

    /// Whether a boot has started and no bring-up has yet finished it.
    pub fn was_left_booting(&self) -> bool {
        self.state_dir.join(BOOTING).exists()
    }

    /// Records which directory the machine shares. A running machine that an earlier release
    /// started has no record, and is assumed to share the directory that is there now.
    pub fn record_share(&self, is_starting: bool) -> Result<()> {
        let path = self.state_dir.join(SHARE_RECORD);
        let Some(tree) = self.tree.as_ref().filter(|_| is_starting || !path.exists()) else {
            return Ok(());
        };
        let record = ShareRecord {
            version: 1,
            path: tree.clone(),
            id: Tree::open(tree)?.id,
        };
        files::write_synced(&path, &serde_json::to_vec(&record)?)
    }

    /// Whether the machine was started with this `tree` path, and the directory at that path has
    /// since been moved or replaced. Reads the share record that each bring-up writes.
    pub fn tree_was_replaced(&self) -> Result<bool> {
        let record = files::read_versioned::<ShareRecord>(&self.state_dir.join(SHARE_RECORD), 1)?;
        let Some(record) = record.filter(|record| Some(&record.path) == self.tree.as_ref()) else {
            return Ok(false);
        };
        Ok(!Tree::open(&record.path).is_ok_and(|tree| tree.id.matches_saved(record.id)))
    }

    /// Returns the uid and gid of the tree's owner. QEMU and the guest's run user take these ids.
    /// If nothing is mounted, they are those of the user.
    pub fn owner(&self) -> Result<(u32, u32)> {
        let Some(path) = &self.tree else {
            let (uid, gid) = unprivileged_owner();
            return Ok((uid, if gid == 0 { uid } else { gid }));
        };
        let tree = path.display();
        let found = path
            .metadata()
            .with_context(|| format!("cannot read the tree {tree}"))?;
        ensure!(
            found.uid() != 0,
            "the tree {tree} belongs to root, so a guest could leave root's files in it; \
             give the tree to an ordinary user: chown -R USER: {}",
            crate::util::text::shell_word(&tree.to_string())
        );
        let me = nix::unistd::geteuid();
        ensure!(
            me.is_root() || me.as_raw() == found.uid(),
            "the tree {tree} belongs to uid {}, and Lever runs as uid {me}; run Lever as the tree's owner",
            found.uid()
        );
        // Never use gid 0, which gives access to many of root's files. Use the uid as the gid.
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
