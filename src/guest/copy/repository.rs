//! Opens a repository of the copy, with Lever's config in place of its own.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tempfile::TempDir;

use crate::protocol::copy::Location;
use crate::util::git::{self, Git};
use crate::util::process::Cmd;

/// A commit of the files that the host last sent, and the host's `HEAD` at that time.
pub const SENT: &str = "refs/lever/sent";
pub const SENT_HEAD: &str = "refs/lever/sent-head";

/// All that git reads from a repository's common directory, except its config, hooks and attributes.
const SHARED: [&str; 6] = [
    "objects",
    "refs",
    "packed-refs",
    "logs",
    "shallow",
    "info/exclude",
];

pub struct Repository {
    pub git: Git,
    pub dir: PathBuf,
    pub git_dir: PathBuf,
    pub common_dir: PathBuf,
    pub scratch: TempDir,
}

impl Repository {
    /// Returns `None` if there is no repository at the location.
    pub fn open(tree: &Path, location: &Location) -> Result<Option<Self>> {
        let dir = tree.join(&location.path);
        Self::open_at(&dir, &dir.join(".git"), location)
    }

    /// Makes a repository in `git_dir` for the files in `dir`, or completes one.
    pub fn create(dir: &Path, git_dir: &Path, location: &Location) -> Result<Self> {
        fs::create_dir_all(dir)?;
        let format = format!("--object-format={}", location.object_format);
        let init = git_in(dir)
            .with("GIT_DIR", git_dir)
            .with("GIT_WORK_TREE", dir);
        init.run(&["init", "--quiet", "--template=", &format])?;
        fs::create_dir_all(git_dir.join("hooks"))?;
        let opened = Self::open_at(dir, git_dir, location)?;
        opened.ok_or_else(|| anyhow::anyhow!("git made no repository"))
    }

    fn open_at(dir: &Path, git_dir: &Path, location: &Location) -> Result<Option<Self>> {
        let plain = git_in(dir).with("GIT_DIR", git_dir);
        let query = [
            "rev-parse",
            "--path-format=absolute",
            "--git-dir",
            "--git-common-dir",
        ];
        let found = plain.run(&query).unwrap_or_default();
        let Some((git_dir, common_dir)) = found.split_once('\n') else {
            return Ok(None);
        };
        let (scratch, common_dir) = (tempfile::tempdir()?, PathBuf::from(common_dir));
        let own = scratch.path().join("common");
        fs::create_dir_all(own.join("info"))?;
        for name in SHARED {
            symlink(common_dir.join(name), own.join(name))?;
        }
        let config = format!(
            "[core]\nrepositoryformatversion = 1\nlogAllRefUpdates = true\n\
             [extensions]\nobjectFormat = {}\n",
            location.object_format
        );
        fs::write(own.join("config"), config)?;
        let git = git_in(dir)
            .with("GIT_DIR", git_dir)
            .with("GIT_COMMON_DIR", own)
            .with("GIT_WORK_TREE", dir);
        Ok(Some(Self {
            git,
            dir: dir.to_owned(),
            git_dir: git_dir.into(),
            common_dir,
            scratch,
        }))
    }

    /// Returns a `Git` with a copy of the index, which may be changed freely.
    pub fn scratch_index(&self, git: &Git) -> Result<Git> {
        let git = git.with_scratch_index(
            &self.git_dir.join("index"),
            &self.scratch.path().join("index"),
        )?;
        // If an agent has written a file in place of a hidden one, that is work too.
        let mut written = skipped_paths(&git)?;
        written.retain(|path| self.has_file(path));
        set_skipped(&git, &written, false)?;
        Ok(git)
    }

    pub fn has_file(&self, path: &Path) -> bool {
        self.dir.join(path).symlink_metadata().is_ok()
    }
}

/// The paths of the index that are marked as absent from the working tree.
pub fn skipped_paths(git: &Git) -> Result<Vec<PathBuf>> {
    let listed = git.bytes(&["ls-files", "-z", "-t"], "")?;
    let skipped = git::records(&listed).filter_map(|record| record.strip_prefix(b"S "));
    Ok(skipped.map(|name| git::path(name).to_owned()).collect())
}

pub fn set_skipped(git: &Git, paths: &[PathBuf], is_skipped: bool) -> Result<()> {
    let option = if is_skipped {
        "--skip-worktree"
    } else {
        "--no-skip-worktree"
    };
    for_paths(git, &["update-index", option], paths)
}

/// Runs a command that reads paths from stdin, unless there are none.
pub fn for_paths(git: &Git, command: &[&str], paths: &[PathBuf]) -> Result<()> {
    if !paths.is_empty() {
        let names = git::joined(paths.iter().map(|path| path.as_os_str().as_bytes()));
        git.bytes(&[command, &["-z", "--stdin"]].concat(), names)?;
    }
    Ok(())
}

fn git_in(dir: &Path) -> Git {
    let dir = dir.to_owned();
    Git::new(move || {
        Cmd::system("git")
            .dir(&dir)
            .env("GIT_CONFIG_NOSYSTEM", "1")
            .env("GIT_COMMITTER_NAME", "Lever")
            .env("GIT_COMMITTER_EMAIL", "lever@localhost")
    })
}
