//! Where Lever keeps files, and how it writes them.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Images and boot snapshots. Everything here can be made again.
pub fn cache_dir() -> Result<PathBuf> {
    user_dir("XDG_CACHE_HOME", ".cache")
}

/// Saved results.
pub fn data_dir() -> Result<PathBuf> {
    user_dir("XDG_DATA_HOME", ".local/share")
}

/// Creates a directory, and its parents, for its owner alone.
pub fn private_dir(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .with_context(|| format!("cannot create the directory {}", path.display()))
}

/// Replaces a file whole, with mode 0600, and returns once the change is on disk.
pub fn write_synced(path: &Path, bytes: &[u8]) -> Result<()> {
    let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let write = || -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(dir)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}; check free space and permissions", path.display()))
}

/// SHA-256 in hex.
pub fn digest(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

/// `N` random bytes in hex.
pub fn random_hex<const N: usize>() -> String {
    let random = ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new());
    const { assert!(N <= 32) };
    hex::encode(&random.expect("the system has a random source").expose()[..N])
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
