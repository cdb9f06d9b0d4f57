//! Which directories of the tree each agent gets.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::config::{TreePath, UncheckedConfig};
use crate::host::tree::Tree;
use crate::protocol::agents::{Mount, WORKSPACE};
use crate::util::text;

pub fn of_worker(dir: &TreePath) -> Vec<Mount> {
    vec![Mount {
        dir: dir.display().to_string(),
        at: WORKSPACE.to_owned(),
        read_only: false,
    }]
}

/// The manager could get round a read-only directory by renaming a directory above it. A mount point
/// cannot be renamed, so each of those directories is mounted on itself. That protection holds only
/// if the manager cannot create a namespace, which its seccomp profile ensures.
pub fn of_manager(read_only: &[TreePath]) -> Vec<Mount> {
    let above = read_only
        .iter()
        .flat_map(|dir| dir.ancestors().skip(1))
        .chain([Path::new("")]);
    let dirs = above
        .map(|dir| (dir, false))
        .chain(read_only.iter().map(|dir| (&**dir, true)));
    let mount = |(dir, read_only): (&Path, bool)| {
        let at = format!("{WORKSPACE}/{}", dir.display())
            .trim_end_matches('/')
            .to_owned();
        Mount {
            dir: dir.display().to_string(),
            at,
            read_only,
        }
    };
    BTreeMap::from_iter(dirs).into_iter().map(mount).collect()
}

/// Warns if agents can write a `.git` directory, whose hooks and config git on the host would run.
/// It searches the tree's top two levels and each worker's directory, and opens no file.
pub fn git_warning(config: &UncheckedConfig) -> Option<String> {
    let tree = Tree::open(config.live_tree()?).ok()?;
    let places = tree.subdirectories().unwrap_or_default().into_iter();
    let places = places
        .chain([PathBuf::new()])
        .chain(config.workers.iter().map(|worker| worker.dir.to_path_buf()));
    let is_guarded = |git: &PathBuf| {
        config
            .manager
            .read_only
            .iter()
            .any(|dir| git.starts_with(dir))
    };
    let is_exposed = |git: &PathBuf| tree.symlink_metadata(git).is_ok() && !is_guarded(git);
    let found: BTreeSet<_> = places
        .map(|place| place.join(".git"))
        .filter(is_exposed)
        .collect();
    let names = Vec::from_iter(found.iter().map(|git| git.to_string_lossy())).join(", ");
    (!found.is_empty()).then(|| {
        format!(
            "agents can write the hooks and config of {} in the tree, and git on this host would run them; \
             fetch from it into a clone outside the tree, or add it to manager.read_only",
            text::clip(&text::one_line(&names), 200)
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_directory_above_a_read_only_one_is_pinned_once() {
        let mounts = of_manager(&["a/b/c".parse().unwrap(), "a/d".parse().unwrap()]);
        let found: Vec<_> = mounts
            .iter()
            .map(|mount| (mount.at.as_str(), mount.read_only))
            .collect();
        let expected = [
            ("/workspace", false),
            ("/workspace/a", false),
            ("/workspace/a/b", false),
            ("/workspace/a/b/c", true),
            ("/workspace/a/d", true),
        ];
        assert_eq!(found, expected);
    }
}
