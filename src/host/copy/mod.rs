//! The host's half of a private copy: sending a repository to the guest, and taking work back.
//!
//! Work comes back only as git objects. They are verified in a scratch directory, and only a pull
//! adds them to the repository, under one branch. Nothing from the guest is ever checked out.

mod fetch;
mod link;
mod pull;
mod record;
mod remotes;
mod repository;
mod review;
mod send;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::path::PathBuf;

use anyhow::Result;

pub use self::fetch::{Fetched, InvalidWork};
pub use self::link::Link;
pub use self::record::{LeftOut, Record};
pub use self::repository::{Repository, find_root, git_in};
use crate::config::UncheckedConfig;
use crate::util::files;
use crate::util::path_patterns::PathPatterns;

/// One command's use of an instance's copy. Only one exists at a time.
pub struct PrivateCopy<'a> {
    config: &'a UncheckedConfig,
    link: &'a dyn Link,
    hide: PathPatterns,
    /// The tree's own repository, and then its submodules.
    repositories: Vec<Repository>,
    scratch: PathBuf,
    _lock: File,
}

impl<'a> PrivateCopy<'a> {
    pub fn open(config: &'a UncheckedConfig, link: &'a dyn Link) -> Result<Self> {
        let state = config.state_dir();
        files::private_dir(&state)?;
        let lock = files::lock(&state.join("copy.lock"), "another command is moving work")?;
        // A killed command leaves its files, and may leave a git that still writes there.
        let parent = state.join("copy-scratch");
        let _ = files::remove_dir(&parent);
        files::private_dir(&parent)?;
        let hide = PathPatterns::new(&config.hide)?;
        Ok(Self {
            repositories: Repository::open_all(&config.tree, &hide)?,
            scratch: tempfile::tempdir_in(parent)?.keep(),
            config,
            link,
            hide,
            _lock: lock,
        })
    }

    /// The branch that a pull writes.
    pub fn branch(&self) -> String {
        format!("lever/{}", self.config.name)
    }

    fn scratch_dir(&self) -> Result<PathBuf> {
        Ok(tempfile::tempdir_in(&self.scratch)?.keep())
    }
}

impl Drop for PrivateCopy<'_> {
    fn drop(&mut self) {
        let _ = files::remove_dir(&self.scratch);
    }
}
