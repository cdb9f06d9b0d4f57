//! Resolves host paths one component at a time, to find out whether they pass through a tree.
//!
//! This module reads symlinks, but opens no file.

use std::fs;
use std::path::{Component, Path, PathBuf};

use super::FileId;

const MAX_LINKS: usize = 40;

/// The identity of a tree's root, for testing paths against the tree however they are spelled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Boundary(FileId);

impl Boundary {
    pub fn of(tree: &Path) -> std::io::Result<Self> {
        Ok(Self(FileId::of(&fs::metadata(tree)?)))
    }

    /// Whether `real`, a path with no symlinks, is in the tree.
    pub fn contains(self, real: &Path) -> bool {
        real.ancestors().any(|dir| {
            dir.symlink_metadata()
                .is_ok_and(|found| FileId::of(&found) == self.0)
        })
    }

    /// Whether the absolute `path` ends in the tree, or passes through a symlink or directory in
    /// the tree.
    pub fn is_on_the_way_to(self, path: &Path) -> bool {
        let (steps, real) = resolve(path);
        steps
            .iter()
            .filter_map(|step| step.parent())
            .any(|dir| self.contains(dir))
            || self.contains(&real)
    }
}

/// Returns each directory entry that opening the absolute `path` would look up, in order. The
/// parent of each entry has its symlinks resolved.
pub fn route(path: &Path) -> Vec<PathBuf> {
    resolve(path).0
}

/// Like [`Path::canonicalize`], but the last components need not exist.
pub fn real_path(path: &Path) -> PathBuf {
    resolve(path).1
}

fn resolve(path: &Path) -> (Vec<PathBuf>, PathBuf) {
    let (mut steps, mut current, mut links) = (Vec::new(), PathBuf::new(), 0);
    let mut remaining = path.to_owned();
    loop {
        let mut parts = remaining.components();
        let Some(part) = parts.next() else {
            return (steps, current);
        };
        let mut rest = parts.as_path().to_owned();
        match part {
            Component::CurDir => {}
            Component::ParentDir => _ = current.pop(),
            Component::RootDir | Component::Prefix(_) => current.push(part),
            Component::Normal(name) => {
                current.push(name);
                steps.push(current.clone());
                if let Some(target) = fs::read_link(&current).ok().filter(|_| links < MAX_LINKS) {
                    links += 1;
                    current.pop();
                    rest = target.join(rest);
                }
            }
        }
        remaining = rest;
    }
}
