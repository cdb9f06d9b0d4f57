//! Where a path of the host's leads, step by step. This reads symlinks, and opens nothing.

use std::fs;
use std::path::{Component, Path, PathBuf};

use super::FileId;

const MAX_LINKS: usize = 40;

/// Tells the paths that depend on a tree from those that do not, however they are spelt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Boundary(FileId);

impl Boundary {
    pub fn of(tree: &Path) -> std::io::Result<Self> {
        Ok(Self(FileId::of(&fs::metadata(tree)?)))
    }

    /// Whether a path with no symlink in it lies in the tree.
    pub fn holds(self, real: &Path) -> bool {
        real.ancestors().any(|dir| {
            dir.symlink_metadata()
                .is_ok_and(|found| FileId::of(&found) == self.0)
        })
    }

    /// Whether the absolute `path` ends in the tree, or uses a symlink or directory there to get anywhere else.
    pub fn is_on_the_way_to(self, path: &Path) -> bool {
        let (steps, real) = resolve(path);
        steps
            .iter()
            .filter_map(|step| step.parent())
            .any(|dir| self.holds(dir))
            || self.holds(&real)
    }
}

/// Each directory entry that opening the absolute `path` would look up, in order, under its real parent.
pub fn route(path: &Path) -> Vec<PathBuf> {
    resolve(path).0
}

/// As [`Path::canonicalize`], but the end of the path need not exist.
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
