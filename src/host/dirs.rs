//! Locates Lever's cache directory, which must be outside every tree.

use std::path::PathBuf;

use anyhow::Result;

use crate::util::dirs::user_dir;

/// Returns the directory for images and boot snapshots. Lever can rebuild everything in it.
pub fn cache_dir() -> Result<PathBuf> {
    let dir = user_dir("XDG_CACHE_HOME", ".cache")?;
    anyhow::ensure!(
        !crate::host::programs::depends_on_a_tree(&dir),
        "the cache {} is in a tree, where an agent could change the guest image; set XDG_CACHE_HOME to another place",
        dir.display()
    );
    Ok(dir)
}
