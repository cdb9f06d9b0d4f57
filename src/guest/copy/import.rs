//! Takes in one repository's objects and refs from the host, and makes the first checkout.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};

use super::repository::{self, SENT, SENT_HEAD};
use super::{Repository, merge};
use crate::protocol::copy::{HOST_REMOTE, Import, Imported, Incoming};
use crate::util::git::{self, Git, ObjectId};
use crate::util::path_patterns::PathPatterns;

pub fn import(tree: &Path, import: &Import, incoming: &Incoming, pack: File) -> Result<Imported> {
    let dir = tree.join(&incoming.location.path);
    let is_empty = !dir
        .read_dir()
        .is_ok_and(|mut entries| entries.next().is_some());
    let is_new = import.is_first || is_empty;
    let repository = if is_new {
        // An interrupted copy may have left locks.
        crate::util::files::remove_dir(&dir.join(".git"))?;
        Repository::create(&dir, &dir.join(".git"), &incoming.location)?
    } else if let Some(repository) = Repository::open(tree, &incoming.location)? {
        repository
    } else {
        return Ok(Imported::Refused(
            "the jail has files there, but no repository".into(),
        ));
    };
    let git = &repository.git;
    add_shallow_commits(&repository, &incoming.shallow)?;
    git.unpack(pack, &[])?;
    if !is_new {
        let tips = incoming.refs.iter().map(|(_, id)| id);
        git.require_connected(tips.chain(&incoming.head).chain([&incoming.tree]))
            .context(
                "the jail lacks objects that were sent earlier; try again, which sends them all",
            )?;
    }
    update_refs(git, incoming, is_new)?;

    let patterns = PathPatterns::new(&import.hide)?;
    let prefix = Path::new(&incoming.location.path);
    let is_hidden = |path: &Path| patterns.matches(&prefix.join(path), false);
    let imported = if is_new {
        configure(&repository, incoming)?;
        check_out(git, incoming)?;
        Imported::Updated
    } else {
        merge::merge(&repository, incoming)?
    };
    if !matches!(imported, Imported::Refused(_)) {
        reveal(&repository, &is_hidden)?;
        conceal(&repository, incoming, &is_hidden)?;
    }
    Ok(imported)
}

/// Tells git which of the commits that are about to arrive come without their parents.
fn add_shallow_commits(repository: &Repository, shallow: &[ObjectId]) -> Result<()> {
    let known = repository.git.existing(shallow)?;
    let new = shallow.iter().filter(|id| !known.contains(id));
    let lines = String::from_iter(new.map(|id| format!("{id}\n")));
    if !lines.is_empty() {
        let path = repository.common_dir.join("shallow");
        File::options()
            .append(true)
            .create(true)
            .open(path)?
            .write_all(lines.as_bytes())?;
    }
    Ok(())
}

/// The host's branches become remote-tracking branches. In a new repository they are local ones too.
fn update_refs(git: &Git, incoming: &Incoming, is_new: bool) -> Result<()> {
    let host = format!("refs/remotes/{HOST_REMOTE}/");
    let existing = git.refs(&["refs/remotes", "refs/tags"])?;
    let existing = BTreeSet::from_iter(existing.into_iter().map(|(name, _)| name));
    let mut wanted = Vec::from_iter(incoming.head.iter().map(|id| (format!("{host}HEAD"), id)));
    for (name, id) in &incoming.refs {
        let is_known_tag = name.starts_with("refs/tags/") && existing.contains(name);
        if let Some(branch) = name.strip_prefix("refs/heads/") {
            wanted.push((format!("{host}{branch}"), id));
            wanted.extend(is_new.then(|| (name.clone(), id)));
        } else if !is_known_tag && !name.starts_with(&host) {
            wanted.push((name.clone(), id));
        }
    }
    let remotes = incoming
        .remotes
        .iter()
        .map(|(name, _)| format!("refs/remotes/{name}/"));
    let mirrored = Vec::from_iter(remotes.chain([host]));
    let kept = BTreeSet::from_iter(wanted.iter().map(|(name, _)| name));
    let stale = existing.iter().filter(|name| {
        !kept.contains(name) && mirrored.iter().any(|prefix| name.starts_with(prefix))
    });
    // Delete first, because the refs `a` and `a/b` cannot both exist.
    let deletions = String::from_iter(stale.map(|name| format!("delete {name}\n")));
    let updates = String::from_iter(
        wanted
            .iter()
            .map(|(name, id)| format!("update {name} {id}\n")),
    );
    for commands in [deletions, updates]
        .into_iter()
        .filter(|text| !text.is_empty())
    {
        git.bytes(&["update-ref", "--no-deref", "--stdin"], commands)?;
    }
    Ok(())
}

fn configure(repository: &Repository, incoming: &Incoming) -> Result<()> {
    let file = format!("--file={}", repository.git_dir.join("config").display());
    let set = |key: &str, value: &str| repository.git.run(&["config", &file, "--", key, value]);
    for (name, url) in &incoming.remotes {
        set(&format!("remote.{name}.url"), url)?;
        set(
            &format!("remote.{name}.fetch"),
            &format!("+refs/heads/*:refs/remotes/{name}/*"),
        )?;
    }
    set("submodule.active", ".").map(drop)
}

/// The host's uncommitted changes are uncommitted here too.
fn check_out(git: &Git, incoming: &Incoming) -> Result<()> {
    match (&incoming.branch, &incoming.head) {
        (Some(branch), _) => git.run(&["symbolic-ref", "HEAD", branch])?,
        (None, Some(head)) => git.run(&["update-ref", "--no-deref", "HEAD", head.as_str()])?,
        (None, None) => String::new(),
    };
    git.run(&["read-tree", "--reset", "-u", incoming.tree.as_str()])?;
    git.run(&[
        "read-tree",
        "--reset",
        git.tree_of(incoming.head.as_ref())?.as_str(),
    ])?;
    let sent = git.commit(&incoming.tree, &incoming.head, "The host's files")?;
    record_sent(git, &sent, incoming)
}

pub fn record_sent(git: &Git, sent: &ObjectId, incoming: &Incoming) -> Result<()> {
    let head = match &incoming.head {
        Some(head) => format!("update {SENT_HEAD} {head}"),
        None => format!("delete {SENT_HEAD}"),
    };
    git.bytes(
        &["update-ref", "--stdin"],
        format!("update {SENT} {sent}\n{head}\n"),
    )?;
    Ok(())
}

/// Removes the hidden files that the host has committed, unless an agent has changed them. Git is
/// told that they are meant to be absent.
fn conceal(
    repository: &Repository,
    incoming: &Incoming,
    is_hidden: &dyn Fn(&Path) -> bool,
) -> Result<()> {
    let git = &repository.git;
    let sent = git.tree_entries(&incoming.tree)?.into_iter();
    let sent = sent.filter(|entry| !entry.is_gitlink && is_hidden(&entry.path));
    let sent = BTreeSet::from_iter(sent.map(|entry| entry.path));
    if sent.is_empty() {
        return Ok(());
    }
    let indexed = git.index_entries()?.into_iter().map(|entry| entry.path);
    let mut paths = Vec::from_iter(indexed.filter(|path| sent.contains(path)));
    repository::set_skipped(git, &paths, false)?;
    let modified = git.bytes(&["ls-files", "-z", "--modified"], "")?;
    let modified = BTreeSet::from_iter(git::records(&modified).map(git::path));
    paths.retain(|path| !repository.has_file(path) || !modified.contains(path.as_path()));
    repository::set_skipped(git, &paths, true)?;
    for path in paths.iter().filter(|path| repository.has_file(path)) {
        fs::remove_file(repository.dir.join(path))?;
    }
    Ok(())
}

/// Checks out the committed files that are no longer hidden.
fn reveal(repository: &Repository, is_hidden: &dyn Fn(&Path) -> bool) -> Result<()> {
    let mut paths = repository::skipped_paths(&repository.git)?;
    paths.retain(|path| !is_hidden(path));
    repository::set_skipped(&repository.git, &paths, false)?;
    paths.retain(|path| !repository.has_file(path));
    repository::for_paths(&repository.git, &["checkout-index"], &paths)
}
