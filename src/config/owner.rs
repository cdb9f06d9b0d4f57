//! Who owns a tree that Lever makes.

use std::io;
use std::path::Path;

use anyhow::{Context, Result};

/// The first ordinary user of a Linux system.
const FALLBACK_ID: u32 = 1000;

/// When Lever runs as root, gives `path` and all under it to the user behind `sudo`, or else to 1000.
///
/// QEMU runs as the tree's owner, and never as root. This is for a tree that Lever has just made: no
/// link is followed, but nobody else may be writing there.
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

/// The uid and gid that own a tree which Lever makes.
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

/// Children go first, so that the new owner cannot swap one for a link while it is walked.
fn chown_recursive(path: &Path, uid: u32, gid: u32) -> io::Result<()> {
    if path.symlink_metadata()?.is_dir() {
        for entry in path.read_dir()? {
            chown_recursive(&entry?.path(), uid, gid)?;
        }
    }
    std::os::unix::fs::lchown(path, Some(uid), Some(gid))
}
