//! Maps the guest's FUSE node numbers to host files.
//!
//! A node is stored as a name under its parent, so it needs a descriptor only while the guest has
//! it open. Each use walks down from the root without following symlinks, and checks that it
//! reached the same file. Otherwise the guest gets `ESTALE`, which makes its kernel look the path
//! up again.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use virtiofsd::filesystem::ROOT_ID;

use crate::host::tree::FileId;

/// Limits a walk. Renames on the host can leave a cycle of parents in the table.
const MAX_DEPTH: usize = 2048;

/// A single path component, which cannot lead out of its directory.
#[derive(Clone, Copy)]
pub struct Name<'a>(&'a CStr);

impl<'a> Name<'a> {
    pub fn new(name: &'a CStr) -> io::Result<Self> {
        match name.to_bytes() {
            b"" | b"." | b".." => Err(Errno::INVAL.into()),
            bytes if bytes.contains(&b'/') => Err(Errno::INVAL.into()),
            _ => Ok(Self(name)),
        }
    }

    pub fn get(self) -> &'a CStr {
        self.0
    }

    /// Opens the entry with `O_PATH`, without following a symlink. The descriptor cannot read or
    /// write.
    pub fn find_in(self, dir: &File) -> io::Result<File> {
        Ok(rustix::fs::openat(
            dir,
            self.0,
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )?
        .into())
    }
}

/// A file's size and ctime. The ctime changes with the file's content, name or attributes.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Version(u64, i64, i64);

impl Version {
    fn of(found: &Metadata) -> Self {
        Self(found.len(), found.ctime(), found.ctime_nsec())
    }
}

struct Node {
    id: FileId,
    /// The parent node and the name. `None` for the root, and for a file that the guest has
    /// deleted.
    location: Option<(u64, CString)>,
    /// How many references the guest holds.
    lookups: u64,
    /// The version that was last reported to the guest, which the guest may have cached.
    reported: Option<Version>,
    handles: HashMap<u64, Arc<File>>,
    deleted: Option<Arc<File>>,
}

impl Node {
    fn new(id: FileId) -> Self {
        Self {
            id,
            location: None,
            lookups: 0,
            reported: None,
            handles: HashMap::new(),
            deleted: None,
        }
    }
}

pub struct Nodes {
    root: Arc<File>,
    nodes: HashMap<u64, Node>,
    numbers: HashMap<FileId, u64>,
    /// The last node or handle number that was issued. Numbers are never reused.
    last_number: u64,
}

impl Nodes {
    pub fn new(root: Arc<File>) -> io::Result<Self> {
        let id = FileId::of(&root.metadata()?);
        let node = Node::new(id);
        Ok(Self {
            root,
            nodes: [(ROOT_ID, node)].into(),
            numbers: HashMap::new(),
            last_number: ROOT_ID,
        })
    }

    /// Forgets every node except the root. Called when the guest mounts the tree.
    pub fn reset(&mut self) -> io::Result<()> {
        *self = Self::new(self.root.clone())?;
        Ok(())
    }

    /// Counts one more guest reference to the file `name` in `parent`, and returns its node number.
    pub fn remember(&mut self, parent: u64, name: Name, found: &Metadata) -> u64 {
        let id = FileId::of(found);
        let number = *self.numbers.entry(id).or_insert_with(|| {
            self.last_number += 1;
            self.last_number
        });
        let node = self.nodes.entry(number).or_insert_with(|| Node::new(id));
        node.location = Some((parent, name.0.to_owned()));
        node.lookups += 1;
        number
    }

    pub fn forget(&mut self, number: u64, count: u64) {
        let Some(node) = self.nodes.get_mut(&number).filter(|_| number != ROOT_ID) else {
            return;
        };
        node.lookups = node.lookups.saturating_sub(count);
        if node.lookups == 0 {
            let id = node.id;
            self.nodes.remove(&number);
            if self.numbers.get(&id) == Some(&number) {
                self.numbers.remove(&id);
            }
        }
    }

    /// Updates a node after a rename. `found` is the file's metadata from before the rename.
    pub fn note_moved(&mut self, found: &Metadata, parent: u64, name: Name) {
        if let Some(node) = self
            .numbers
            .get(&FileId::of(found))
            .and_then(|number| self.nodes.get_mut(number))
        {
            node.location = Some((parent, name.0.to_owned()));
        }
    }

    /// Updates a node after an unlink. `found` is the file's metadata from before the unlink. If
    /// that was the last link, the id is dropped, because the host may reuse the inode for a new
    /// file.
    ///
    /// The guest can use a FIFO, socket or directory without a handle, so those stay open until the
    /// guest forgets the node.
    pub fn note_unlinked(&mut self, file: File, found: &Metadata) {
        if found.is_dir() || found.nlink() == 1 {
            let number = self.numbers.remove(&FileId::of(found));
            if let Some(node) = number.and_then(|number| self.nodes.get_mut(&number)) {
                node.location = None;
                node.deleted = (!found.is_file() && !found.is_symlink()).then(|| file.into());
            }
        }
    }

    /// Whether the guest has a node for `name` in `parent`. This scans every node, so use it only
    /// on rare error paths.
    pub fn has_node_at(&self, parent: u64, name: Name) -> bool {
        self.nodes
            .values()
            .filter_map(|node| node.location.as_ref())
            .any(|location| location.0 == parent && *location.1 == *name.0)
    }

    /// Records the attributes that were sent to the guest. `None` means that the guest has
    /// discarded its cached attributes.
    pub fn note_reported(&mut self, number: u64, found: Option<&Metadata>) {
        if let Some(node) = self.nodes.get_mut(&number) {
            node.reported = found.map(Version::of);
        }
    }

    /// Whether the file has moved or changed since its attributes were last sent to the guest.
    pub fn has_changed(&self, number: u64) -> bool {
        let reported = self.nodes.get(&number).and_then(|node| node.reported);
        let found = self.walk(number, |_| None).and_then(|file| file.metadata());
        !found.is_ok_and(|found| reported.is_none_or(|reported| reported == Version::of(&found)))
    }

    pub fn add_handle(&mut self, number: u64, file: File) -> io::Result<u64> {
        self.last_number += 1;
        self.nodes
            .get_mut(&number)
            .ok_or(Errno::STALE)?
            .handles
            .insert(self.last_number, file.into());
        Ok(self.last_number)
    }

    pub fn handle(&self, number: u64, handle: u64) -> io::Result<Arc<File>> {
        Ok(self
            .nodes
            .get(&number)
            .and_then(|node| node.handles.get(&handle))
            .ok_or(Errno::BADF)?
            .clone())
    }

    pub fn remove_handle(&mut self, number: u64, handle: u64) {
        if let Some(node) = self.nodes.get_mut(&number) {
            node.handles.remove(&handle);
        }
    }

    /// Returns the node's file. An open file is found even after it has been renamed or deleted.
    pub fn locate(&self, number: u64) -> io::Result<Arc<File>> {
        self.walk(number, |node| {
            node.handles.values().next().or(node.deleted.as_ref())
        })
    }

    /// Walks down to a node from the root, or from the nearest ancestor for which `held` returns a
    /// descriptor.
    fn walk(
        &self,
        number: u64,
        held: impl Fn(&Node) -> Option<&Arc<File>>,
    ) -> io::Result<Arc<File>> {
        let node = |number| self.nodes.get(&number).ok_or(Errno::STALE);
        let (mut names, mut at) = (Vec::new(), number);
        let mut file = loop {
            if at == ROOT_ID {
                break self.root.clone();
            }
            if let Some(open) = held(node(at)?) {
                break open.clone();
            }
            let (parent, name) = node(at)?
                .location
                .as_ref()
                .filter(|_| names.len() < MAX_DEPTH)
                .ok_or(Errno::STALE)?;
            names.push(Name(name));
            at = *parent;
        };
        for name in names.iter().rev() {
            file = name.find_in(&file).map_err(stale_if_gone)?.into();
        }
        if !names.is_empty() && FileId::of(&file.metadata()?) != node(number)?.id {
            return Err(Errno::STALE.into());
        }
        Ok(file)
    }
}

fn stale_if_gone(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Errno::STALE.into(),
        _ => error,
    }
}
