//! The user's directories in which Lever keeps files.

use std::path::PathBuf;

use anyhow::{Context, Result};

/// Images and boot snapshots. Everything here can be made again.
pub fn cache_dir() -> Result<PathBuf> {
    let dir = user_dir("XDG_CACHE_HOME", ".cache")?;
    anyhow::ensure!(
        !crate::host::programs::depends_on_a_tree(&dir),
        "the cache {} is in a tree, where an agent could change the guest image; set XDG_CACHE_HOME to another place",
        dir.display()
    );
    Ok(dir)
}

/// Saved results.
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
