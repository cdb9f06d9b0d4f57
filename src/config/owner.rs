//! Chooses the owner of a tree that Lever creates.

use std::io;
use std::path::Path;

use anyhow::{Context, Result};

/// The first ordinary user of a Linux system.
const FALLBACK_ID: u32 = 1000;

/// If Lever runs as root, gives `path` and its contents to the user who ran `sudo`, or to uid 1000.
/// QEMU runs as the tree's owner, and must never run as root.
///
/// Use this only on a tree that Lever has just created. It follows no symlink, but it is unsafe if
/// another process writes to the tree meanwhile.
pub fn give_to_unprivileged_owner(path: &Path) -> Result<()> {
    if !nix::unistd::geteuid().is_root() {
        return Ok(());
    }
    let (uid, gid) = unprivileged_owner();
    chown_recursive(path, uid, gid).with_context(|| {
        format!(
            "cannot give {} to user {uid}; run Lever as an ordinary user instead",
            path.display()
        )
    })
}

/// Returns the uid and gid that should own a tree that Lever creates.
pub fn unprivileged_owner() -> (u32, u32) {
    if !nix::unistd::geteuid().is_root() {
        return (
            nix::unistd::geteuid().as_raw(),
            nix::unistd::getegid().as_raw(),
        );
    }
    let id = |variable| {
        let id = std::env::var(variable)
            .ok()
            .and_then(|text| text.parse().ok());
        id.filter(|id| ![0, u32::MAX].contains(id))
            .unwrap_or(FALLBACK_ID)
    };
    (id("SUDO_UID"), id("SUDO_GID"))
}

/// Changes the children first, so that the new owner cannot swap a child for a symlink during the
/// walk.
fn chown_recursive(path: &Path, uid: u32, gid: u32) -> io::Result<()> {
    if path.symlink_metadata()?.is_dir() {
        for entry in path.read_dir()? {
            chown_recursive(&entry?.path(), uid, gid)?;
        }
    }
    std::os::unix::fs::lchown(path, Some(uid), Some(gid))
}
