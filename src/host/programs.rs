//! Finds programs on the host, and never uses a program from a tree, because agents can write
//! there.
//!
//! A tree's directories get onto the `PATH` in ordinary ways, such as an activated `.venv`. Some
//! commands read no config and so know no tree. To protect those commands too, each path is also
//! searched for instances in the directories that it passes through.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use nix::unistd::{AccessFlags, access};

use crate::config;
use crate::host::tree::{Boundary, route};
use crate::util::process::{Cmd, Error, SYSTEM_PATH};
use crate::util::progress;

/// The trees of the configs that this process has read.
static KNOWN_TREES: Mutex<Vec<Boundary>> = Mutex::new(Vec::new());

/// Stops this process from using any program in `tree`.
pub fn exclude_tree(tree: &Path) {
    let mut known = KNOWN_TREES.lock().unwrap_or_else(PoisonError::into_inner);
    let new = Boundary::of(tree).ok().filter(|tree| !known.contains(tree));
    known.extend(new);
}

/// Whether the absolute `path` resolves through a tree, so that an agent could change its target.
pub fn depends_on_a_tree(path: &Path) -> bool {
    let known = KNOWN_TREES
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .clone();
    // `any` stops at the outermost tree, so no config inside a tree is ever read.
    let passed = route(path)
        .into_iter()
        .flat_map(|dir| config::trees_of(&dir));
    let passed = passed.filter_map(|tree| Boundary::of(&tree).ok());
    known
        .into_iter()
        .chain(passed)
        .any(|tree| tree.is_on_the_way_to(path))
}

/// Finds a program on the `PATH` or in the system's directories.
pub fn find(program: &str) -> Option<PathBuf> {
    first_usable(directories().map(|dir| dir.join(program)))
}

/// Like [`find`], but a missing program is an error. `fix` says how to install the program.
pub fn require(program: &str, fix: &'static str) -> Result<PathBuf, Error> {
    find(program).ok_or_else(|| Error::Missing {
        program: program.to_owned(),
        fix,
    })
}

/// Builds a command. `program` must be a bare name, or a path that this module returned.
pub fn command(program: impl AsRef<OsStr>) -> Cmd {
    match program.as_ref().to_str().filter(|name| !name.contains('/')) {
        Some(name) => {
            find(name).map_or_else(|| Cmd::missing(name), |path| Cmd::new(path, &search_path()))
        }
        None => Cmd::new(program, &search_path()),
    }
}

impl Cmd {
    /// Copies the named variables from Lever's environment, except any variable that names a path
    /// in a tree.
    pub fn pass_env(mut self, names: &[&str]) -> Self {
        for (name, value) in names
            .iter()
            .filter_map(|name| Some((name, std::env::var_os(name)?)))
        {
            if std::env::split_paths(&value)
                .any(|path| path.is_absolute() && depends_on_a_tree(&path))
            {
                progress::warn(format_args!(
                    "{name} is ignored, because it leads into a tree that agents can write"
                ));
            } else {
                self = self.env(name, value);
            }
        }
        self
    }
}

/// Like [`find`], but first looks next to `lever`, where `lever-tool-db` is installed.
pub fn find_tool(program: &str) -> Option<PathBuf> {
    first_usable(
        current_exe()
            .ok()
            .map(|lever| lever.with_file_name(program)),
    )
    .or_else(|| find(program))
}

/// Returns the `PATH` for a program that Lever starts.
pub fn search_path() -> OsString {
    std::env::join_paths(directories().filter(|dir| !depends_on_a_tree(dir)))
        .unwrap_or_else(|_| SYSTEM_PATH.into())
}

/// Returns the path of the running `lever`, which is also run as the broker and the file server.
pub fn current_exe() -> Result<PathBuf> {
    let lever = std::env::current_exe()
        .and_then(std::fs::canonicalize)
        .context("cannot find this program")?;
    ensure!(
        !depends_on_a_tree(&lever),
        "{} is in a tree, where an agent could replace it; install Lever outside the tree",
        lever.display()
    );
    Ok(lever)
}

pub fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

fn first_usable(candidates: impl IntoIterator<Item = PathBuf>) -> Option<PathBuf> {
    candidates
        .into_iter()
        .find(|path| is_executable(path) && !depends_on_a_tree(path))
}

/// Skips relative `PATH` entries, because an agent may be able to write to the current directory.
fn directories() -> impl Iterator<Item = PathBuf> {
    let own = Vec::from_iter(std::env::split_paths(
        &std::env::var_os("PATH").unwrap_or_default(),
    ));
    own.into_iter()
        .filter(|dir| dir.is_absolute())
        .chain(std::env::split_paths(SYSTEM_PATH))
}
