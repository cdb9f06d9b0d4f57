//! File operations: atomic writes, versioned reads, locks and free space.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result};

/// Creates a directory and any missing parents, with mode 0700.
pub fn private_dir(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .with_context(|| format!("cannot create the directory {}", path.display()))
}

/// Replaces a file atomically, with mode 0600, and returns once the change is on disk.
pub fn write_synced(path: &Path, bytes: &[u8]) -> Result<()> {
    let dir = path
        .parent()
        .filter(|dir| !dir.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    let write = || -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(dir)?.sync_all()
    };
    write().with_context(|| {
        format!(
            "cannot write {}; check free space and permissions",
            path.display()
        )
    })
}

/// Reads a JSON file whose `version` field is at most `newest`. Returns `None` if the file does not
/// exist.
pub fn read_versioned<T: serde::de::DeserializeOwned>(
    path: &Path,
    newest: u64,
) -> Result<Option<T>> {
    let bytes = match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let damaged = || {
        format!(
            "{} is damaged; delete it, and run `lever stop` and `lever apply`",
            path.display()
        )
    };
    let value: serde_json::Value = serde_json::from_slice(&bytes).with_context(damaged)?;
    let version = value["version"].as_u64().with_context(damaged)?;
    anyhow::ensure!(
        version <= newest,
        "{} was written by a newer Lever; upgrade Lever",
        path.display()
    );
    serde_json::from_value(value).with_context(damaged)
}

/// Makes `to` a hard link to `from`, or a copy if they are on different filesystems.
pub fn link_or_copy(from: &Path, to: &Path) -> Result<()> {
    let _ = std::fs::remove_file(to);
    let copy = |_| std::fs::copy(from, to).and_then(|_| File::open(to)?.sync_all());
    std::fs::hard_link(from, to)
        .or_else(copy)
        .with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))
}

/// Removes a directory and its contents. A missing directory is not an error.
pub fn remove_dir(path: &Path) -> Result<()> {
    match std::fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Waits up to an hour for an exclusive lock, which is held until the returned file is dropped.
/// `busy` tells the user what holds the lock.
pub fn lock(path: &Path, busy: &str) -> Result<File> {
    let file = File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
    let take = || match file.try_lock() {
        Ok(()) => Ok(true),
        Err(std::fs::TryLockError::WouldBlock) => Ok(false),
        Err(error) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
    };
    let hour = std::time::Duration::from_secs(3600);
    let taken = take()?
        || crate::util::progress::step(&format!("Waiting: {busy}"), || {
            crate::util::process::wait_until(hour, take)
        })?;
    anyhow::ensure!(taken, "gave up after an hour: {busy}");
    Ok(file)
}

/// Whether any process holds a lock that [`lock`] took on the file.
pub fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| {
        matches!(
            file.try_lock_shared(),
            Err(std::fs::TryLockError::WouldBlock)
        )
    })
}

/// Returns the free space on the filesystem of `path`, or of its nearest existing ancestor.
pub fn free_mib(path: &Path) -> Result<u64> {
    let found =
        nix::sys::statvfs::statvfs(path.ancestors().find(|dir| dir.exists()).unwrap_or(path))?;
    Ok(((u128::from(found.blocks_available()) * u128::from(found.fragment_size())) >> 20) as u64)
}

/// Whether less than 32 MiB is free on the filesystem of `path`.
pub fn is_full(path: &Path) -> bool {
    matches!(free_mib(path), Ok(0..32))
}

/// Adds "the disk is full" to `error` if that is so. A full disk causes errors that look unrelated,
/// such as a failed download or a guest that stops answering.
pub fn explain_full_disk(path: &Path, error: anyhow::Error) -> anyhow::Error {
    if !is_full(path) {
        return error;
    }
    error.context(format!(
        "the disk that holds {} is full; free some space (`lever image prune --all` empties the cache), and \
         try again. `lever apply` resumes a VM that the full disk has paused",
        path.display()
    ))
}
