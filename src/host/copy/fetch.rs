//! Fetches the guest's work into a scratch directory, and verifies it there.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};

use anyhow::{Context, Result, ensure};

use super::record::{Exchanged, Record, State};
use super::{PrivateCopy, Repository};
use crate::protocol::copy::{CopyRequest, Wanted, Work};
use crate::util::git::{self, Git, ObjectId};
use crate::util::text;

/// A small pack can hold huge objects, and a few trees can name billions of files.
const MAX_OBJECT_SIZE: &str = "512m";
const MAX_UNPACKED_BYTES: u64 = 4 << 30;
const MAX_PATCH_BYTES: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
#[error("Lever refuses the jail's work")]
pub struct InvalidWork;

/// The verified work in one repository.
pub struct Fetched<'a> {
    pub repository: &'a Repository,
    /// Reads the guest's objects as well as the repository's.
    pub(super) git: Git,
    pub(super) state: State,
    /// The files that the guest got from the host.
    pub(super) base: ObjectId,
    /// Whether the host lacks some of the commits or files.
    pub is_new: bool,
    /// Work that a pull does not bring, such as other branches.
    pub left_behind: Vec<String>,
}

impl PrivateCopy<'_> {
    pub fn fetch(&self) -> Result<Vec<Fetched<'_>>> {
        let mut record = Record::read(self.config)?;
        let mut wanted = Vec::new();
        for repository in &self.repositories {
            let earlier = record.of(&repository.location.path);
            let tips = repository
                .git
                .refs(&["refs/heads"])?
                .into_iter()
                .map(|(_, id)| id);
            let tips = Vec::from_iter(tips.chain(earlier.tips.iter().cloned()));
            wanted.push(Wanted {
                location: repository.location.clone(),
                known: repository.git.existing(&tips)?,
            });
        }
        let (work, packs) = self.exchange::<Work>(&CopyRequest::Export(wanted), Vec::new())?;
        ensure!(
            packs.len() == work.len(),
            "the guest sent too few or too many packs"
        );
        // The files of a submodule that has not been pushed count as a nested repository.
        let is_shared = |own: &&Repository| {
            let earlier = record.repositories.get(&own.location.path);
            earlier.is_some_and(|earlier| earlier.sent.is_some() || earlier.offered.is_some())
        };
        let shared = Vec::from_iter(
            self.repositories
                .iter()
                .filter(is_shared)
                .map(|own| &*own.location.path),
        );
        let mut fetched = Vec::new();
        for ((repository, work), pack) in self.repositories.iter().zip(work).zip(packs) {
            if is_shared(&repository) {
                let earlier = &record.repositories[&repository.location.path];
                let left_behind = left_behind(repository, earlier, &work, &shared)?;
                let mut verified = self
                    .verify(repository, earlier, work, pack)
                    .context(InvalidWork)?;
                verified.left_behind.extend(left_behind);
                fetched.push(verified);
            }
        }
        Ok(fetched)
    }

    fn verify<'r>(
        &self,
        repository: &'r Repository,
        earlier: &Exchanged,
        work: Work,
        pack: File,
    ) -> Result<Fetched<'r>> {
        let objects = self.scratch_dir()?;
        let git = repository.git.with("GIT_ALLOC_LIMIT", MAX_OBJECT_SIZE);
        let git = git.with_scratch_objects(&objects, &repository.objects)?;
        git.unpack(pack, &["--strict"])?;
        require_small(&repository.git, &objects, &self.scratch_dir()?)?;
        let state = State {
            head: work.head,
            tree: work.tree,
        };
        require_complete(&git, &state)?;

        // The guest says which state it has, but only a state that the host sent is believed.
        let mut sent = earlier.offered.iter().chain(&earlier.sent);
        let base = sent.find(|sent| Some(&sent.tree) == work.base.as_ref());
        let base = match base.filter(|base| require_files(&git, &base.tree).is_ok()) {
            Some(base) => base.tree.clone(),
            None => git.tree_of(git.resolve("HEAD")?.as_ref())?,
        };
        // The user may have deleted the branch since, or squashed it into their own.
        let was_pulled = match earlier
            .pulled
            .as_ref()
            .filter(|(pulled, _)| *pulled == state)
        {
            Some((_, commit)) => {
                repository.keeps(commit, None)?
                    || state.tree == git.tree_of(git.resolve("HEAD")?.as_ref())?
            }
            None => false,
        };
        let has_commits = state
            .head
            .as_ref()
            .map_or(Ok(true), |head| repository.keeps(head, None))?;
        let has_files = state.tree == base || state.tree == git.tree_of(state.head.as_ref())?;

        // `git submodule deinit` empties the directory, and keeps the commits somewhere else.
        let was_removed = state.head.is_none()
            && state.tree == git.tree_of(None)?
            && earlier
                .sent
                .as_ref()
                .is_some_and(|sent| sent.head.is_some());
        let removed = format!(
            "the commits of the removed repository {}",
            repository.location.path
        );
        Ok(Fetched {
            repository,
            git,
            state,
            base,
            is_new: !(was_removed || was_pulled || has_commits && has_files),
            left_behind: Vec::from_iter(was_removed.then_some(removed)),
        })
    }
}

/// `shared` holds the paths of the repositories whose work is fetched.
fn left_behind(
    repository: &Repository,
    earlier: &Exchanged,
    work: &Work,
    shared: &[&str],
) -> Result<Vec<String>> {
    let nested = work
        .nested
        .iter()
        .map(|path| repository.in_tree(path.as_str().as_ref()));
    let nested = nested.filter(|path| shared.iter().all(|own| path.as_os_str() != *own));
    let mut found =
        Vec::from_iter(nested.map(|path| format!("the nested repository {}", path.display())));
    found.extend(
        work.worktrees
            .iter()
            .map(|name| format!("the worktree {name}")),
    );
    let sent = BTreeSet::from_iter(&earlier.tips);
    let unknown = work.other_refs.iter().filter(|(_, id)| !sent.contains(id));
    for (index, (name, id)) in unknown.enumerate() {
        // Each check runs git, so a long list is not checked to its end.
        if index >= 100 || !repository.keeps(id, None)? {
            let name = name.as_str().replacen("refs/heads/", "branch ", 1);
            found.push(format!(
                "the {}",
                name.replacen("refs/tags/", "tag ", 1)
                    .trim_start_matches("refs/")
            ));
        }
    }
    Ok(found)
}

impl Fetched<'_> {
    /// The changes since the host's files were sent, as a patch or as a list of files. The text is
    /// safe to print.
    pub fn diff(&self, as_list: bool) -> Result<String> {
        let dir = self.repository.in_tree("".as_ref());
        let mut diff = self.git.command(&[
            "-c",
            "core.quotePath=false",
            "diff-tree",
            "-r",
            "--find-renames",
        ]);
        diff = diff.args(["--no-ext-diff", "--no-textconv", "--no-color"]);
        diff = diff.arg(if as_list { "--stat=100" } else { "--patch" });
        diff = diff.args([
            format!("--src-prefix=a/{}", dir.display()),
            format!("--dst-prefix=b/{}", dir.display()),
        ]);
        let mut patch = Vec::new();
        diff.args([self.base.as_str(), self.state.tree.as_str()])
            .run_into(&mut patch, MAX_PATCH_BYTES, git::LIMIT)
            .context("cannot show the work; try `lever diff --stat`")?;
        let patch = String::from_utf8_lossy(&patch);
        Ok(patch.split_inclusive('\n').map(printable).collect())
    }
}

/// Keeps the tabs and the line's ending, so that a patch of ordinary text still applies.
fn printable(line: &str) -> String {
    let body = line.strip_suffix('\n').unwrap_or(line);
    let body = body.strip_suffix('\r').unwrap_or(body);
    Vec::from_iter(body.split('\t').map(text::one_line)).join("\t") + &line[body.len()..]
}

/// Adds up the sizes of the objects in `objects` alone, through a directory that has no alternates.
fn require_small(git: &Git, objects: &std::path::Path, alone: &std::path::Path) -> Result<()> {
    std::os::unix::fs::symlink(objects.join("pack"), alone.join("pack"))?;
    let list = [
        "cat-file",
        "--batch-all-objects",
        "--unordered",
        "--batch-check=%(objectsize)",
    ];
    let sizes = git.with("GIT_OBJECT_DIRECTORY", alone).bytes(&list, "")?;
    let sizes = String::from_utf8(sizes)?;
    let total = sizes
        .lines()
        .flat_map(str::parse)
        .fold(0, u64::saturating_add);
    ensure!(
        total <= MAX_UNPACKED_BYTES,
        "it unpacks to over 4 GiB; delete its large files, or add them to .gitignore there"
    );
    Ok(())
}

fn require_complete(git: &Git, state: &State) -> Result<()> {
    let kinds = state.head.iter().map(|head| (head, "commit"));
    for (id, kind) in kinds.chain([(&state.tree, "tree")]) {
        ensure!(
            git.run(&["cat-file", "-t", id.as_str()])? == kind,
            "{id} is not a {kind}"
        );
    }
    git.require_connected(state.head.iter().chain([&state.tree]))?;
    require_files(git, &state.tree)
}

/// Fails if a file of `tree` is missing, or if it has more files than git could compare.
fn require_files(git: &Git, tree: &ObjectId) -> Result<()> {
    let list = git.command(&["ls-tree", "-r", "-t", "--full-tree", tree.as_str()]);
    let nowhere: &mut dyn Write = &mut io::sink();
    list.run_into(nowhere, git::MAX_LISTING_BYTES, git::LIMIT)
        .context("its files cannot be listed; the limit is about two million")
}
