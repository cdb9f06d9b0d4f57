//! Runs git's plumbing commands in one repository.

mod working_tree;

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

pub use self::working_tree::{GITLINK, SYMLINK};
use super::process::Cmd;

pub const LIMIT: Duration = Duration::from_secs(3600);
/// The most that a listing of files or refs may take. That is about two million files.
pub const MAX_LISTING_BYTES: u64 = 256 << 20;

/// These settings keep git from running hooks, using the network, or writing files beside an index.
const SETTINGS: [&str; 9] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.splitIndex=false",
    "core.untrackedCache=false",
    "core.safecrlf=false",
    "index.sparse=false",
    "protocol.allow=never",
    "submodule.recurse=false",
    "gc.auto=0",
];

/// The full hash of an object. It is safe to pass to git as an argument.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ObjectId(String);

impl TryFrom<String> for ObjectId {
    type Error = std::io::Error;

    fn try_from(id: String) -> Result<Self, Self::Error> {
        let is_hex = id
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        if is_hex && [40, 64].contains(&id.len()) {
            return Ok(Self(id));
        }
        Err(std::io::Error::other("not the id of a git object"))
    }
}

impl ObjectId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone)]
pub struct Git {
    /// Builds a `git` command with no arguments, in the repository's directory.
    program: Rc<dyn Fn() -> Cmd>,
    variables: Vec<(&'static str, OsString)>,
}

impl Git {
    pub fn new(program: impl Fn() -> Cmd + 'static) -> Self {
        Self {
            program: Rc::new(program),
            variables: Vec::new(),
        }
    }

    pub fn with(&self, variable: &'static str, value: impl AsRef<OsStr>) -> Self {
        let mut git = self.clone();
        git.variables.push((variable, value.as_ref().to_owned()));
        git
    }

    /// Writes new objects to `scratch`, and still reads those in `objects`.
    pub fn with_scratch_objects(&self, scratch: &Path, objects: &Path) -> Result<Self> {
        std::fs::create_dir_all(scratch.join("info"))?;
        std::fs::write(
            scratch.join("info/alternates"),
            objects.as_os_str().as_bytes(),
        )?;
        Ok(self.with("GIT_OBJECT_DIRECTORY", scratch))
    }

    pub fn command(&self, arguments: &[&str]) -> Cmd {
        let git = (self.program)()
            .env("GIT_OPTIONAL_LOCKS", "0")
            .env("GIT_NO_REPLACE_OBJECTS", "1")
            .args(SETTINGS.iter().flat_map(|setting| ["-c", setting]))
            .args(arguments);
        let variables = self.variables.iter();
        variables.fold(git, |git, (name, value)| git.env(name, value))
    }

    /// Returns what the command printed, without its last line break.
    pub fn run(&self, arguments: &[&str]) -> Result<String> {
        let printed = self.command(arguments).run(LIMIT)?;
        Ok(printed.trim_end_matches('\n').to_owned())
    }

    /// Like [`Self::run`], for a command whose exit code 1 means "there is none".
    pub fn find(&self, arguments: &[&str]) -> Result<Option<String>> {
        match self.command(arguments).run(LIMIT) {
            Err(super::process::Error::Failed { code: 1, .. }) => Ok(None),
            printed => Ok(Some(printed?.trim_end_matches('\n').to_owned())),
        }
    }

    pub fn bytes(&self, arguments: &[&str], input: impl Into<Vec<u8>>) -> Result<Vec<u8>> {
        let (command, mut printed) = (self.command(arguments).input(input), Vec::new());
        command.run_into(&mut printed, MAX_LISTING_BYTES, LIMIT)?;
        Ok(printed)
    }

    /// Returns `None` if the name leads to no object, as `HEAD` does before the first commit.
    pub fn resolve(&self, name: &str) -> Result<Option<ObjectId>> {
        let id = self.find(&[
            "rev-parse",
            "--quiet",
            "--verify",
            &format!("{name}^{{object}}"),
        ])?;
        Ok(id.map(ObjectId::try_from).transpose()?)
    }

    /// With no commit, writes the empty tree.
    pub fn tree_of(&self, commit: Option<&ObjectId>) -> Result<ObjectId> {
        let id = match commit {
            Some(commit) => self.run(&["rev-parse", "--verify", &format!("{commit}^{{tree}}")])?,
            None => self.run(&["hash-object", "-w", "-t", "tree", "--stdin"])?,
        };
        Ok(id.try_into()?)
    }

    /// Returns the name and the target of each ref under `prefixes`, except symbolic refs.
    pub fn refs(&self, prefixes: &[&str]) -> Result<Vec<(String, ObjectId)>> {
        let format = "--format=%(refname) %(objectname) %(symref)";
        let listed = self.run(&[&["for-each-ref", format], prefixes].concat())?;
        let direct = listed
            .lines()
            .filter_map(|line| line.strip_suffix(' ')?.split_once(' '));
        direct
            .map(|(name, id)| Ok((name.to_owned(), id.to_owned().try_into()?)))
            .collect()
    }

    /// Returns those of `ids` that the repository has.
    pub fn existing<'a>(
        &self,
        ids: impl IntoIterator<Item = &'a ObjectId>,
    ) -> Result<Vec<ObjectId>> {
        let input = String::from_iter(ids.into_iter().map(|id| format!("{id}\n")));
        let check = self.command(&["cat-file", "--batch-check=%(objectname)"]);
        let found = check.input(input).run(LIMIT)?;
        Ok(found
            .lines()
            .filter_map(|line| line.to_owned().try_into().ok())
            .collect())
    }

    /// Fails if the repository lacks an object that `tips` reach.
    pub fn require_connected<'a>(
        &self,
        tips: impl IntoIterator<Item = &'a ObjectId>,
    ) -> Result<()> {
        let walk = [
            "rev-list",
            "--objects",
            "--quiet",
            "--stdin",
            "--not",
            "--all",
        ];
        self.bytes(&walk, range(tips, []))?;
        Ok(())
    }

    pub fn is_ancestor(&self, older: &ObjectId, newer: &ObjectId) -> Result<bool> {
        let found = self.find(&[
            "merge-base",
            "--is-ancestor",
            older.as_str(),
            newer.as_str(),
        ])?;
        Ok(found.is_some())
    }

    /// Makes a commit in Lever's name. No ref points to it.
    pub fn commit<'a>(
        &self,
        tree: &ObjectId,
        parents: impl IntoIterator<Item = &'a ObjectId>,
        message: &str,
    ) -> Result<ObjectId> {
        let parents = parents.into_iter().flat_map(|id| ["-p", id.as_str()]);
        let commit = self.command(&["commit-tree", "--no-gpg-sign", "-m", message, tree.as_str()]);
        let commit = commit
            .args(parents)
            .env("GIT_AUTHOR_NAME", "Lever")
            .env("GIT_AUTHOR_EMAIL", "lever@localhost")
            .env("GIT_COMMITTER_NAME", "Lever")
            .env("GIT_COMMITTER_EMAIL", "lever@localhost");
        Ok(commit.run(LIMIT)?.trim().to_owned().try_into()?)
    }

    /// Appends a pack of the objects in `range` to `file`.
    pub fn pack(&self, range: &str, file: &mut File) -> Result<()> {
        let pack = [
            "pack-objects",
            "--quiet",
            "--revs",
            "--delta-base-offset",
            "--stdout",
        ];
        let pack = self.command(&pack).input(range);
        pack.run_into(file, u64::MAX, LIMIT)?;
        Ok(())
    }

    /// Adds a pack's objects to the repository. `options` are those of `git index-pack`.
    pub fn unpack(&self, pack: File, options: &[&str]) -> Result<()> {
        let index = self.command(&["index-pack", "--stdin"]).args(options);
        index
            .input_file(pack)
            .run(LIMIT)
            .context("git refused the objects")?;
        Ok(())
    }
}

/// The input for `--stdin` or `--revs` that names all that `tips` reach and `known` do not.
pub fn range<'a>(
    tips: impl IntoIterator<Item = &'a ObjectId>,
    known: impl IntoIterator<Item = &'a ObjectId>,
) -> String {
    let known = known.into_iter().map(|id| format!("^{id}\n"));
    tips.into_iter()
        .map(|id| format!("{id}\n"))
        .chain(known)
        .collect()
}

/// Splits the output of a command that was given `-z`.
pub fn records(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output
        .split(|&byte| byte == 0)
        .filter(|record| !record.is_empty())
}

pub fn path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}

/// Joins records as the input of a command that is given `-z`.
pub fn joined(records: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    let ended = records
        .into_iter()
        .map(|record| [record.as_ref(), b"\0"].concat());
    ended.flatten().collect()
}
