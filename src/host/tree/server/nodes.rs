//! The files that the guest knows by number, and the way back from a number to a file.
//!
//! A node is a name under its parent, so it costs no descriptor unless the guest has it open. Each use
//! walks down from the root without following a symlink, and checks that it arrived at the same file. If
//! it did not, the guest gets `ESTALE`, which makes its kernel look the path up again.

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

/// Also ends a loop of parents, which renames on the host can leave in the table.
const MAX_DEPTH: usize = 2048;

/// A name of one component, which cannot lead out of its directory.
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

    /// A descriptor that names the entry itself, even if it is a symlink, and cannot read or write it.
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

/// Changes whenever a file's content, name or attributes do.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Version(u64, i64, i64);

impl Version {
    fn of(found: &Metadata) -> Self {
        Self(found.len(), found.ctime(), found.ctime_nsec())
    }
}

struct Node {
    id: FileId,
    /// Absent for the root, and for a file that the guest has deleted.
    location: Option<(u64, CString)>,
    /// How many references the guest holds.
    lookups: u64,
    /// What the guest may have cached.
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
    /// Numbers of nodes and handles are never used twice.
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

    /// Forgets all but the root, for a guest that mounts the tree anew.
    pub fn reset(&mut self) -> io::Result<()> {
        *self = Self::new(self.root.clone())?;
        Ok(())
    }

    /// Gives the guest one more reference to the file at this place.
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

    /// `found` describes the file before the rename.
    pub fn note_moved(&mut self, found: &Metadata, parent: u64, name: Name) {
        if let Some(node) = self
            .numbers
            .get(&FileId::of(found))
            .and_then(|number| self.nodes.get_mut(number))
        {
            node.location = Some((parent, name.0.to_owned()));
        }
    }

    /// `found` describes the file before it lost a name. The host may give its inode to the next new file.
    ///
    /// The guest can use a FIFO, a socket or a directory without a handle, so those are kept until it forgets them.
    pub fn note_unlinked(&mut self, file: File, found: &Metadata) {
        if found.is_dir() || found.nlink() == 1 {
            let number = self.numbers.remove(&FileId::of(found));
            if let Some(node) = number.and_then(|number| self.nodes.get_mut(&number)) {
                node.location = None;
                node.deleted = (!found.is_file() && !found.is_symlink()).then(|| file.into());
            }
        }
    }

    /// Whether the guest knows a file by this name. It searches every node, so it is for rare errors.
    pub fn has_node_at(&self, parent: u64, name: Name) -> bool {
        self.nodes
            .values()
            .filter_map(|node| node.location.as_ref())
            .any(|location| location.0 == parent && *location.1 == *name.0)
    }

    /// Notes the attributes that the guest was told, or with `None` that it has dropped them.
    pub fn note_reported(&mut self, number: u64, found: Option<&Metadata>) {
        if let Some(node) = self.nodes.get_mut(&number) {
            node.reported = found.map(Version::of);
        }
    }

    /// Whether the file is no longer where, or as, the guest was last told.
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

    /// The node's file. One that is open is found even after it has been renamed or deleted.
    pub fn locate(&self, number: u64) -> io::Result<Arc<File>> {
        self.walk(number, |node| {
            node.handles.values().next().or(node.deleted.as_ref())
        })
    }

    /// Walks down to a node from the root, or from the nearest node for which `held` gives a descriptor.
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
