//! Locates Lever's per-user cache and data directories.

use std::path::PathBuf;

use anyhow::{Context, Result};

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

/// Returns the directory for saved results.
pub fn data_dir() -> Result<PathBuf> {
    user_dir("XDG_DATA_HOME", ".local/share")
}

fn user_dir(variable: &str, under_home: &str) -> Result<PathBuf> {
    let base = match std::env::var_os(variable).map(PathBuf::from) {
        Some(path) if path.is_absolute() => path,
        _ => std::env::home_dir()
            .with_context(|| format!("there is no home directory; set HOME or {variable}"))?
            .join(under_home),
    };
    Ok(base.join("lever"))
}
