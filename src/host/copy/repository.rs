//! Finds the user's repository and its submodules, and runs the host's git in them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::remotes;
use crate::host::programs;
use crate::protocol::copy::{HOST_REMOTE, Location};
use crate::util::exit::BadInput;
use crate::util::git::{self, Git, ObjectId};
use crate::util::path_patterns::PathPatterns;
use crate::util::process::Error;

const MAX_REPOSITORIES: usize = 200;
/// What git needs in order to find the user's own settings.
const VARIABLES: [&str; 5] = [
    "HOME",
    "XDG_CONFIG_HOME",
    "GIT_CONFIG_GLOBAL",
    "DEVELOPER_DIR",
    "SUDO_UID",
];

pub struct Repository {
    pub location: Location,
    pub dir: PathBuf,
    pub git: Git,
    pub(super) objects: PathBuf,
    pub(super) index: PathBuf,
    shallow: PathBuf,
}

/// Returns the top of the working tree that holds `dir`. For a submodule, that is the top of its
/// outermost superproject.
pub fn find_root(dir: &Path) -> Result<PathBuf> {
    let query = [
        "rev-parse",
        "--show-superproject-working-tree",
        "--show-toplevel",
    ];
    let mut root = dir.to_owned();
    loop {
        let found = match git_in(&root).command(&query).run(git::LIMIT) {
            Err(Error::Failed { message, .. }) => bail!(BadInput::new(format!(
                "{} is not in a git working tree; go to one, or run `git init` ({message})",
                root.display()
            ))),
            found => found?,
        };
        root = found
            .lines()
            .next()
            .context("git named no working tree")?
            .into();
        if found.lines().count() == 1 {
            return Ok(root.canonicalize()?);
        }
    }
}

pub fn git_in(dir: &Path) -> Git {
    let dir = dir.to_owned();
    Git::new(move || programs::command("git").pass_env(&VARIABLES).dir(&dir))
}

impl Repository {
    /// Opens the repository at `tree`, and each submodule that is checked out and not hidden.
    pub fn open_all(tree: &Path, hide: &PathPatterns) -> Result<Vec<Self>> {
        let mut all = vec![Self::open(tree, Path::new(""))?];
        let mut next = 0;
        while let Some(parent) = all.get(next) {
            let entries = parent.git.index_entries()?.into_iter();
            let paths = entries.filter(|entry| entry.is_gitlink);
            let mut paths = Vec::from_iter(paths.map(|entry| parent.in_tree(&entry.path)));
            paths.dedup();
            for path in paths {
                let dir = tree.join(&path);
                let is_plain = dir.canonicalize().is_ok_and(|real| real == dir);
                if is_plain && dir.join(".git").exists() && !hide.matches(&path, true) {
                    all.push(Self::open(tree, &path)?);
                }
            }
            ensure!(
                all.len() <= MAX_REPOSITORIES,
                "the repository has over {MAX_REPOSITORIES} submodules; add some to `hide`"
            );
            next += 1;
        }
        Ok(all)
    }

    fn open(tree: &Path, path: &Path) -> Result<Self> {
        let dir: PathBuf = tree.join(path).components().collect();
        let git = git_in(&dir);
        let mut query = vec!["rev-parse", "--show-toplevel", "--show-object-format"];
        query.extend(
            ["objects", "index", "shallow"]
                .iter()
                .flat_map(|name| ["--git-path", name]),
        );
        let found = git.run(&query);
        let found =
            found.with_context(|| format!("cannot open the repository {}", dir.display()))?;
        let [top, format @ ("sha1" | "sha256"), objects, index, shallow] =
            Vec::from_iter(found.lines())[..]
        else {
            bail!(
                "cannot read git's description of {}; Lever needs git 2.30 or later",
                dir.display()
            );
        };
        ensure!(
            Path::new(top).canonicalize()? == dir.canonicalize()?,
            "{} is not the top of a git repository",
            dir.display()
        );
        let path = path
            .to_str()
            .context("a submodule's path is not UTF-8; add it to `hide`")?;
        Ok(Self {
            location: Location {
                path: path.to_owned(),
                object_format: format.to_owned(),
            },
            objects: dir.join(objects),
            index: dir.join(index),
            shallow: dir.join(shallow),
            dir,
            git,
        })
    }

    /// Makes a path of this repository relative to the tree.
    pub(super) fn in_tree(&self, path: &Path) -> PathBuf {
        Path::new(&self.location.path).join(path)
    }

    /// The refs whose history the guest gets. The stash, the reflogs and the guest's own work on
    /// `pull_branch` stay behind.
    pub(super) fn shared_refs(&self, pull_branch: &str) -> Result<Vec<(String, ObjectId)>> {
        let mut refs = self
            .git
            .refs(&["refs/heads", "refs/remotes", "refs/tags"])?;
        refs.retain(|(name, _)| name.strip_prefix("refs/heads/") != Some(pull_branch));
        Ok(refs)
    }

    pub(super) fn shallow_commits(&self) -> Vec<ObjectId> {
        let listed = fs::read_to_string(&self.shallow).unwrap_or_default();
        listed
            .lines()
            .flat_map(|line| line.to_owned().try_into())
            .collect()
    }

    /// Whether any worktree has the branch checked out, or is rebasing it. `name` is a full ref.
    pub(super) fn is_using(&self, name: &str) -> Result<bool> {
        let listed = self.git.run(&["worktree", "list", "--porcelain"])?;
        let common = self.objects.with_file_name("");
        let linked = common
            .join("worktrees")
            .read_dir()
            .into_iter()
            .flatten()
            .flatten();
        let mut git_dirs = linked.map(|entry| entry.path()).chain([common]);
        let is_rebasing = |dir: PathBuf| {
            let files = ["rebase-merge/head-name", "rebase-apply/head-name"];
            files
                .iter()
                .any(|file| fs::read_to_string(dir.join(file)).is_ok_and(|own| own.trim() == name))
        };
        Ok(listed
            .lines()
            .any(|line| line.strip_prefix("branch ") == Some(name))
            || git_dirs.any(is_rebasing))
    }

    pub(super) fn remotes(&self) -> Result<Vec<(String, String)>> {
        let query = ["config", "--null", "--get-regexp", r"^remote\..*\.url$"];
        let listed = self.git.find(&query)?.unwrap_or_default();
        let remote = |setting: &str| {
            let (key, url) = setting.split_once('\n')?;
            let name = key.strip_prefix("remote.")?.strip_suffix(".url")?;
            // Git names a remote by its URL in some cases.
            let is_plain = name != HOST_REMOTE && !name.contains([':', '@']);
            Some((name.to_owned(), remotes::without_credentials(url)?)).filter(|_| is_plain)
        };
        Ok(listed.split('\0').filter_map(remote).collect())
    }

    /// Whether the repository has `commit` in the history of a ref. `excluded` is a ref not to count.
    pub(super) fn keeps(&self, commit: &ObjectId, excluded: Option<&str>) -> Result<bool> {
        if self.git.existing([commit])?.is_empty() {
            return Ok(false);
        }
        let exclude = excluded.map(|name| format!("--exclude={name}"));
        let query = ["rev-list", "--max-count=1", commit.as_str(), "--not"].into_iter();
        let query = query.chain(exclude.as_deref()).chain(["--all"]);
        Ok(self.git.run(&Vec::from_iter(query))?.is_empty())
    }
}
