//! Packs a repository's work for the host. This writes nothing in the tree.

use std::fs::File;
use std::path::Path;

use anyhow::Result;

use super::Repository;
use super::repository::{SENT, SENT_HEAD};
use crate::protocol::copy::{Wanted, Work};
use crate::util::git;

pub fn export(tree: &Path, wanted: &Wanted) -> Result<(Work, File)> {
    let (location, spare) = (&wanted.location, tempfile::tempdir()?);
    let repository = match Repository::open(tree, location)? {
        Some(repository) => repository,
        // An agent has removed or broken `.git`. Its files are still work.
        None => {
            let dir = Some(tree.join(&location.path)).filter(|dir| dir.is_dir());
            let dir = dir.unwrap_or(spare.path().join("empty"));
            Repository::create(&dir, &spare.path().join("git"), location)?
        }
    };
    let git = repository.git.with_scratch_objects(
        &repository.scratch.path().join("objects"),
        &repository.common_dir.join("objects"),
    )?;
    let head = git.resolve("HEAD")?;
    let snapshot = repository.scratch_index(&git)?.snapshot(&|_| false)?;
    let base = git.resolve(&format!("{SENT}^{{tree}}"))?;

    // Each tree gets a commit, so that git leaves out the files that its parent has.
    let mut tips = vec![git.commit(&snapshot.tree, &head, "work")?];
    if let Some(base) = &base {
        tips.push(git.commit(base, &git.resolve(SENT_HEAD)?, "base")?);
    }
    let mut pack = tempfile::tempfile()?;
    git.pack(&git::range(&tips, &git.existing(&wanted.known)?), &mut pack)?;

    let has_files = |path: &&std::path::PathBuf| {
        let entries = repository.dir.join(path).read_dir();
        entries.is_ok_and(|mut entries| entries.next().is_some())
    };
    let nested = snapshot.nested.iter().filter(has_files);
    let not_merged = head.as_ref().map(|head| format!("--no-merged={head}"));
    let others = not_merged
        .as_deref()
        .into_iter()
        .chain(["refs/heads", "refs/tags", "refs/stash"]);
    let others = git.refs(&Vec::from_iter(others))?.into_iter();
    let worktrees = repository
        .common_dir
        .join("worktrees")
        .read_dir()
        .into_iter()
        .flatten()
        .flatten();
    let work = Work {
        worktrees: worktrees
            .map(|entry| entry.file_name().to_string_lossy().as_ref().into())
            .collect(),
        nested: nested
            .map(|path| path.to_string_lossy().as_ref().into())
            .collect(),
        other_refs: others.map(|(name, id)| (name.into(), id)).collect(),
        head,
        tree: snapshot.tree,
        base,
    };
    Ok((work, pack))
}
