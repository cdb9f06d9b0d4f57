//! Merges the host's newer work into a repository that agents have worked in.
//!
//! Commits are merged with commits, and files with files. Both merges are worked out before
//! anything changes, so a conflict leaves the agents' work as it was.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::Repository;
use super::import::record_sent;
use super::repository::{SENT, SENT_HEAD};
use crate::protocol::copy::{Imported, Incoming};
use crate::util::git::{self, Git, ObjectId};
use crate::util::text;

/// A commit of the jail's files as they were before the last merge.
const BEFORE_PUSH: &str = "refs/lever/before-push";
const OPERATIONS: [&str; 5] = [
    "MERGE_HEAD",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "rebase-merge",
    "rebase-apply",
];

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Conflict(String);

pub fn merge(repository: &Repository, incoming: &Incoming) -> Result<Imported> {
    try_merge(repository, incoming).or_else(|error| {
        let Conflict(why) = error.downcast()?;
        Ok(Imported::Refused(why.into()))
    })
}

fn try_merge(repository: &Repository, incoming: &Incoming) -> Result<Imported> {
    let git = &repository.git;
    let (sent, sent_head) = (git.resolve(SENT)?, git.resolve(SENT_HEAD)?);
    let is_same = sent_head == incoming.head && git.tree_of(sent.as_ref())? == incoming.tree;
    if is_same && !incoming.has_switched {
        return Ok(Imported::Unchanged);
    }
    if OPERATIONS
        .iter()
        .any(|name| repository.git_dir.join(name).exists())
    {
        bail!(Conflict(
            "a merge or rebase is in progress in the jail".into()
        ));
    }
    let head = git.resolve("HEAD")?;
    let new_head = merge_commits(git, &head, &incoming.head, &sent_head)?;

    // The parents tell git which states both sides have had, so that it finds the right base.
    let files = repository.scratch_index(git)?;
    let staged = files
        .run(&["write-tree"])
        .map_err(|_| Conflict("the jail has unresolved conflicts".into()))?;
    let tree = files.snapshot(&|_| false)?.tree;
    let is_common = is_common_base(git, &sent_head, [&head, &incoming.head])?;
    let sent = sent.filter(|_| is_common);
    let shared = head.iter().chain(&sent).chain(&incoming.merged_pull);
    let ours = git.commit(&tree, shared, "The jail's files")?;
    let theirs = git.commit(
        &incoming.tree,
        incoming.head.iter().chain(&sent),
        "The host's files",
    )?;
    let new_tree = merge_trees(git, &ours, &theirs)?;
    refuse_to_replace_ignored(repository, &tree, &new_tree)?;
    let (from, to) = (git.tree_of(head.as_ref())?, git.tree_of(new_head.as_ref())?);
    let committed = git.changes(&from, &to)?;
    let only_staged = only_staged(git, &from, &staged.try_into()?, &tree)?;
    if let Some(change) = committed
        .iter()
        .find(|change| only_staged.contains(&change.path))
    {
        bail!(Conflict(format!(
            "the jail has staged its own {}",
            change.path.display()
        )));
    }

    git.run(&["update-ref", "--create-reflog", BEFORE_PUSH, ours.as_str()])?;
    // Git checks first that no file to be replaced has changed since the snapshot.
    let update = ["read-tree", "-m", "-u", tree.as_str(), new_tree.as_str()];
    let conflict = |error| Conflict(format!("an agent is changing the same files: {error:#}"));
    files.run(&update).map_err(conflict)?;
    git.apply_to_index(&committed)?;
    if let Some(new) = new_head {
        let follows = incoming.has_switched && head == sent_head;
        move_head(
            git,
            &head,
            &new,
            incoming.branch.as_ref().filter(|_| follows),
        )?;
    }
    record_sent(git, &theirs, incoming)?;
    Ok(Imported::Updated)
}

/// Whether the files of the last push can be the base for merging files. They cannot if both sides
/// have moved and one has left that history, because the commits are then merged from an older base.
fn is_common_base(
    git: &Git,
    sent: &Option<ObjectId>,
    heads: [&Option<ObjectId>; 2],
) -> Result<bool> {
    let (Some(sent), [Some(ours), Some(theirs)]) = (sent, heads) else {
        return Ok(true);
    };
    Ok([ours, theirs].contains(&sent)
        || git.is_ancestor(sent, ours)? && git.is_ancestor(sent, theirs)?)
}

/// `sent` is the host's `HEAD` at the last push.
fn merge_commits(
    git: &Git,
    ours: &Option<ObjectId>,
    theirs: &Option<ObjectId>,
    sent: &Option<ObjectId>,
) -> Result<Option<ObjectId>> {
    let (Some(our_head), Some(their_head)) = (ours, theirs) else {
        return Ok(ours.clone().or(theirs.clone()));
    };
    if ours == sent || git.is_ancestor(our_head, their_head)? && theirs != sent {
        return Ok(theirs.clone());
    }
    if theirs == sent || git.is_ancestor(their_head, our_head)? {
        return Ok(ours.clone());
    }
    let tree = merge_trees(git, our_head, their_head)?;
    git.commit(&tree, [our_head, their_head], "Merge the host's work")
        .map(Some)
}

fn merge_trees(git: &Git, ours: &ObjectId, theirs: &ObjectId) -> Result<ObjectId> {
    let options = [
        "--write-tree",
        "--name-only",
        "--no-messages",
        "--allow-unrelated-histories",
    ];
    let merge = git.command(&["merge-tree"]).args(options);
    let merged = merge
        .args([ours.as_str(), theirs.as_str()])
        .output(git::LIMIT)?;
    let mut lines = merged.stdout.lines();
    let tree = lines.next().with_context(|| merged.stderr_tail())?;
    if merged.code != 0 {
        let files = text::some_of(&Vec::from_iter(lines));
        bail!(Conflict(format!("both sides have changed {files}")));
    }
    Ok(tree.to_owned().try_into()?)
}

/// The paths whose staged content is neither committed nor in the working tree.
fn only_staged(
    git: &Git,
    committed: &ObjectId,
    staged: &ObjectId,
    files: &ObjectId,
) -> Result<BTreeSet<PathBuf>> {
    let differing = |other| -> Result<BTreeSet<PathBuf>> {
        Ok(git
            .changes(staged, other)?
            .into_iter()
            .map(|change| change.path)
            .collect())
    };
    Ok(&differing(committed)? & &differing(files)?)
}

/// Git would replace an ignored file without asking.
fn refuse_to_replace_ignored(
    repository: &Repository,
    old: &ObjectId,
    new: &ObjectId,
) -> Result<()> {
    let [old, new] = [old, new].map(|tree| repository.git.tree_entries(tree));
    let (old, new) = (old?, new?);
    let known = BTreeSet::from_iter(old.iter().flat_map(|entry| entry.path.ancestors()));
    for entry in new.iter().filter(|entry| !entry.is_gitlink) {
        let is_in_the_way = |path: &&Path| {
            let found = repository.dir.join(path).symlink_metadata();
            found.is_ok_and(|found| *path == entry.path || !found.is_dir())
        };
        let mut unknown = entry
            .path
            .ancestors()
            .take_while(|path| !known.contains(path));
        if let Some(path) = unknown.find(is_in_the_way) {
            bail!(Conflict(format!(
                "the jail has its own {}, which git ignores",
                path.display()
            )));
        }
    }
    Ok(())
}

/// Also switches to `branch`, unless that would drop commits which only that branch has.
fn move_head(
    git: &Git,
    old: &Option<ObjectId>,
    new: &ObjectId,
    branch: Option<&String>,
) -> Result<()> {
    let set = |name: &str, old: &Option<ObjectId>| {
        let old = old.as_ref().map_or("", ObjectId::as_str);
        git.run(&["update-ref", "-m", "lever push", name, new.as_str(), old])
    };
    if let Some(branch) = branch {
        let tip = git.resolve(branch)?;
        if tip
            .as_ref()
            .map_or(Ok(true), |tip| git.is_ancestor(tip, new))?
        {
            set(branch, &tip)?;
            return git.run(&["symbolic-ref", "HEAD", branch]).map(drop);
        }
    }
    set("HEAD", old).map(drop)
}
