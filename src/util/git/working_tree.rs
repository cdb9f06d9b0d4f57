//! Lists the entries of an index or a tree, and saves a working tree as a tree object.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{Git, ObjectId, joined, path, records};

/// The modes of a submodule's entry and of a symlink's.
pub const GITLINK: &str = "160000";
pub const SYMLINK: &str = "120000";

pub struct Entry {
    pub path: PathBuf,
    pub is_gitlink: bool,
    /// The whole record, as `git update-index --index-info` reads it.
    record: Vec<u8>,
}

/// A path that differs between two trees, as it is in the second. A deleted path has the mode 0.
pub struct Change {
    pub path: PathBuf,
    pub mode: String,
    pub object: String,
    pub is_added: bool,
    pub is_deleted: bool,
}

/// A working tree's files, with their uncommitted changes and without what git ignores.
pub struct Snapshot {
    pub tree: ObjectId,
    /// The files that were left out, or that have their committed content in `tree`.
    pub hidden: Vec<PathBuf>,
    /// Submodules and other repositories in the working tree. `tree` has none of their files.
    pub nested: Vec<PathBuf>,
}

impl Git {
    pub fn index_entries(&self) -> Result<Vec<Entry>> {
        entries(&self.bytes(&["ls-files", "-z", "--stage"], "")?)
    }

    pub fn tree_entries(&self, tree: &ObjectId) -> Result<Vec<Entry>> {
        entries(&self.bytes(&["ls-tree", "-z", "-r", "--full-tree", tree.as_str()], "")?)
    }

    pub fn changes(&self, old: &ObjectId, new: &ObjectId) -> Result<Vec<Change>> {
        let diff = [
            "diff-tree",
            "-r",
            "-z",
            "--no-renames",
            "--ignore-submodules=none",
        ];
        let listed = self.bytes(&[&diff[..], &[old.as_str(), new.as_str()]].concat(), "")?;
        let records = Vec::from_iter(records(&listed));
        let changes = records.chunks(2).map(change).collect::<Option<_>>();
        changes.context("cannot read git's list of changes")
    }

    pub fn apply_to_index(&self, changes: &[Change]) -> Result<()> {
        let record = |Change {
                          path, mode, object, ..
                      }: &Change| {
            [
                format!("{mode} {object}\t").as_bytes(),
                path.as_os_str().as_bytes(),
            ]
            .concat()
        };
        let records = joined(changes.iter().map(record));
        self.bytes(&["update-index", "-z", "--index-info"], records)
            .map(drop)
    }

    /// Returns a `Git` that uses a copy of `index`, at `scratch`.
    pub fn with_scratch_index(&self, index: &Path, scratch: &Path) -> Result<Self> {
        // Git rereads the files that are as new as the index, so the copy must keep its time.
        let copy = || {
            let modified = index.metadata()?.modified()?;
            fs::copy(index, scratch)?;
            File::options()
                .write(true)
                .open(scratch)?
                .set_modified(modified)
        };
        match copy() {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            copied => copied.context("cannot copy git's index")?,
        }
        Ok(self.with("GIT_INDEX_FILE", scratch))
    }

    /// Changes the index, so call this on a scratch index.
    pub fn snapshot(&self, is_hidden: &dyn Fn(&Path) -> bool) -> Result<Snapshot> {
        // To update a nested repository's entry, git would run in it and obey its config.
        let gitlinks = self
            .index_entries()?
            .into_iter()
            .filter(|entry| entry.is_gitlink);
        let mut nested = Vec::from_iter(gitlinks.map(|entry| entry.path));
        let excluded = nested
            .iter()
            .map(|name| [b":(exclude,literal)", name.as_os_str().as_bytes()].concat());
        let update = [
            "add",
            "--update",
            "--pathspec-from-file=-",
            "--pathspec-file-nul",
        ];
        self.bytes(&update, joined(excluded))?;

        let untracked = self.bytes(&["ls-files", "-z", "--others", "--exclude-standard"], "")?;
        let (mut hidden, mut added) = (Vec::new(), Vec::new());
        for name in records(&untracked) {
            match name.strip_suffix(b"/") {
                Some(repository) => nested.push(path(repository).to_owned()),
                None if is_hidden(path(name)) => hidden.push(path(name).to_owned()),
                None => added.push(name),
            }
        }
        self.bytes(
            &["update-index", "-z", "--add", "--remove", "--stdin"],
            joined(added),
        )?;

        hidden.extend(self.restore_committed(is_hidden)?);
        Ok(Snapshot {
            tree: self.run(&["write-tree"])?.try_into()?,
            hidden,
            nested,
        })
    }

    /// Gives each matching path of the index the entry that it has in `HEAD`, or none. That undoes
    /// both staged and unstaged changes.
    fn restore_committed(&self, matches: &dyn Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
        let indexed = self.index_entries()?.into_iter().map(|entry| entry.path);
        let paths = Vec::from_iter(indexed.filter(|path| matches(path)));
        if paths.is_empty() {
            return Ok(paths);
        }
        let names = joined(paths.iter().map(|path| path.as_os_str().as_bytes()));
        self.bytes(&["update-index", "-z", "--force-remove", "--stdin"], names)?;
        if let Some(head) = self.resolve("HEAD")? {
            let committed = self.tree_entries(&head)?.into_iter();
            let committed = committed.filter(|entry| matches(&entry.path));
            let records = joined(committed.map(|entry| entry.record));
            self.bytes(&["update-index", "-z", "--index-info"], records)?;
        }
        Ok(paths)
    }
}

/// Each record starts with a mode, and has its path after a tab.
fn entries(listing: &[u8]) -> Result<Vec<Entry>> {
    let entry = |record: &[u8]| {
        let tab = record.iter().position(|&byte| byte == b'\t');
        Ok(Entry {
            path: path(&record[tab.context("git listed no path")? + 1..]).to_owned(),
            is_gitlink: record.starts_with(GITLINK.as_bytes()),
            record: record.to_vec(),
        })
    };
    records(listing).map(entry).collect()
}

/// Reads `:OLD-MODE MODE OLD-OBJECT OBJECT STATUS`, and then a path.
fn change(records: &[&[u8]]) -> Option<Change> {
    let [head, name] = records else { return None };
    let [_, mode, _, object, status] = Vec::from_iter(str::from_utf8(head).ok()?.split(' '))[..]
    else {
        return None;
    };
    Some(Change {
        path: path(name).to_owned(),
        mode: mode.to_owned(),
        object: object.to_owned(),
        is_added: status == "A",
        is_deleted: status == "D",
    })
}
