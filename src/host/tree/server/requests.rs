//! Handles the guest's FUSE requests. Guest root can forge any request, so none is trusted.
//!
//! Writes go straight to the host's file, and the guest caches no content from one `open` to the
//! next.

use std::collections::HashSet;
use std::ffi::CStr;
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::fs::{self as at, AtFlags, CWD, FallocateFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use virtiofsd::filesystem::{
    Context, DirEntry, DirectoryIterator, Entry, Extensions, FileSystem, FsOptions, OpenOptions,
    SerializableFileSystem, SetattrValid, ZeroCopyReader, ZeroCopyWriter,
};
use virtiofsd::fuse::{Attr, SetattrIn};
use virtiofsd::oslib::WritevFlags;
use virtiofsd::read_dir::ReadDir;
use virtiofsd::soft_idmap::Id;

use super::attributes;
use super::attributes::{RunUser, permitted_mode, proc_fd_path};
use super::nodes::{Name, Nodes};

/// How long the guest may cache a name or a file's attributes. The server has no way to notify the
/// guest of a change.
const CACHE_TIME: Duration = Duration::from_secs(1);
const PASSED_FLAGS: OFlags = OFlags::ACCMODE.union(OFlags::TRUNC).union(OFlags::SYNC);
const MAX_RETRYING: usize = 4096;

pub struct SharedTree {
    state: Mutex<State>,
    /// Set while the entries of a directory are being looked up for its listing.
    is_listing: Arc<AtomicBool>,
}

struct State {
    nodes: Nodes,
    user: RunUser,
    /// The host devices that the tree spans. The root's device is first.
    devices: Vec<u64>,
    /// The guest threads whose last `open` got `ESTALE`. The guest's kernel retries only once, so
    /// the retry must not get `ESTALE` for the same reason.
    retrying: HashSet<libc::pid_t>,
}

pub struct Listing {
    entries: ReadDir<Vec<u8>>,
    is_listing: Arc<AtomicBool>,
}

impl SharedTree {
    pub fn new(root: File, (uid, gid): (u32, u32)) -> io::Result<Self> {
        let state = State {
            devices: vec![root.metadata()?.dev()],
            nodes: Nodes::new(root.into())?,
            user: RunUser { uid, gid },
            retrying: HashSet::new(),
        };
        Ok(Self {
            state: Mutex::new(state),
            is_listing: Arc::default(),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Calls `make` with the parent directory and the name, and returns the entry that was created.
    fn make<T>(
        &self,
        caller: Context,
        parent: u64,
        name: &CStr,
        make: impl FnOnce(&File, &CStr) -> rustix::io::Result<T>,
    ) -> io::Result<Entry> {
        let (mut state, name) = (self.state(), Name::new(name)?);
        let dir = state.nodes.locate(parent)?;
        make(&dir, name.get())?;
        state.note_group(caller);
        Ok(state.entry(parent, name, &name.find_in(&dir)?.metadata()?))
    }

    fn remove(&self, parent: u64, name: &CStr, flags: AtFlags) -> io::Result<()> {
        let (nodes, name) = (&mut self.state().nodes, Name::new(name)?);
        let dir = nodes.locate(parent)?;
        let file = name.find_in(&dir)?;
        let found = file.metadata()?;
        at::unlinkat(&dir, name.get(), flags)?;
        nodes.note_unlinked(file, &found);
        Ok(())
    }
}

impl State {
    fn entry(&mut self, parent: u64, name: Name, found: &Metadata) -> Entry {
        let inode = self.nodes.remember(parent, name, found);
        let (attr, attr_timeout) = self.report(inode, found);
        Entry {
            inode,
            generation: 0,
            attr,
            attr_timeout,
            entry_timeout: CACHE_TIME,
        }
    }

    fn report(&mut self, node: u64, found: &Metadata) -> (Attr, Duration) {
        self.nodes.note_reported(node, Some(found));
        (
            attributes::for_guest(found, self.user, &mut self.devices),
            CACHE_TIME,
        )
    }

    /// Returns `ESTALE` if the host has changed or replaced the file since the guest's last lookup,
    /// which makes the guest look it up again. So an `open` never sees an old size, and never
    /// writes to a replaced file.
    fn require_unchanged(&mut self, caller: Context, node: u64) -> io::Result<()> {
        if self.retrying.remove(&caller.pid) || !self.nodes.has_changed(node) {
            return Ok(());
        }
        if self.retrying.len() >= MAX_RETRYING {
            self.retrying.clear();
        }
        self.retrying.insert(caller.pid);
        Err(Errno::STALE.into())
    }

    /// Learns the run user's gid from a request. That gid differs from the owner's if the guest
    /// already had a group with the owner's gid.
    fn note_group(&mut self, caller: Context) {
        if caller.uid == self.user.uid.into() {
            self.user.gid = caller.gid.into_inner();
        }
    }
}

impl FileSystem for SharedTree {
    type Inode = u64;
    type Handle = u64;
    type DirIter = Listing;

    fn init(&self, _: FsOptions) -> io::Result<FsOptions> {
        self.state().nodes.reset()?;
        Ok(FsOptions::DO_READDIRPLUS | FsOptions::READDIRPLUS_AUTO)
    }

    fn lookup(&self, _: Context, parent: u64, name: &CStr) -> io::Result<Entry> {
        let (mut state, name) = (self.state(), Name::new(name)?);
        match state
            .nodes
            .locate(parent)
            .and_then(|dir| name.find_in(&dir)?.metadata())
        {
            Ok(found) => Ok(state.entry(parent, name, &found)),
            // An error would truncate the listing. Node 0 lists the name without attributes.
            Err(_) if self.is_listing.load(Ordering::Relaxed) => Ok(Entry {
                inode: 0,
                generation: 0,
                attr: Attr::default(),
                attr_timeout: Duration::ZERO,
                entry_timeout: Duration::ZERO,
            }),
            // After any lookup error except `ENOMEM`, the guest's kernel drops a cached name and
            // unmounts whatever is mounted there. An agent could cause such an error with `chmod`,
            // and so remove a read-only mount.
            Err(error) if !is_gone(&error) && state.nodes.has_node_at(parent, name) => {
                Err(Errno::NOMEM.into())
            }
            Err(error) => Err(error),
        }
    }

    fn forget(&self, _: Context, node: u64, count: u64) {
        self.state().nodes.forget(node, count);
    }

    fn getattr(&self, _: Context, node: u64, _: Option<u64>) -> io::Result<(Attr, Duration)> {
        let mut state = self.state();
        let found = state.nodes.locate(node)?.metadata()?;
        Ok(state.report(node, &found))
    }

    fn setattr(
        &self,
        caller: Context,
        node: u64,
        wanted: SetattrIn,
        handle: Option<u64>,
        valid: SetattrValid,
    ) -> io::Result<(Attr, Duration)> {
        let mut state = self.state();
        let file = state.nodes.locate(node)?;
        if valid.contains(SetattrValid::SIZE) {
            match handle {
                Some(handle) => state.nodes.handle(node, handle)?.set_len(wanted.size)?,
                None => {
                    state.require_unchanged(caller, node)?;
                    reopen(&file, OFlags::WRONLY)?.set_len(wanted.size)?;
                }
            }
        }
        attributes::change(&file, &wanted, valid)?;
        Ok(state.report(node, &file.metadata()?))
    }

    fn readlink(&self, _: Context, node: u64) -> io::Result<Vec<u8>> {
        Ok(at::readlinkat(self.state().nodes.locate(node)?, c"", Vec::new())?.into_bytes())
    }

    fn symlink(
        &self,
        caller: Context,
        target: &CStr,
        parent: u64,
        name: &CStr,
        _: Extensions,
    ) -> io::Result<Entry> {
        self.make(caller, parent, name, |dir, name| {
            at::symlinkat(target, dir, name)
        })
    }

    fn mknod(
        &self,
        caller: Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        _device: u32,
        _umask: u32,
        _: Extensions,
    ) -> io::Result<Entry> {
        let kind = FileType::from_raw_mode(mode);
        if !matches!(
            kind,
            FileType::RegularFile | FileType::Fifo | FileType::Socket
        ) {
            return Err(Errno::PERM.into());
        }
        self.make(caller, parent, name, |dir, name| {
            at::mknodat(dir, name, kind, permitted_mode(mode, false), 0)
        })
    }

    fn mkdir(
        &self,
        caller: Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        _: u32,
        _: Extensions,
    ) -> io::Result<Entry> {
        self.make(caller, parent, name, |dir, name| {
            at::mkdirat(dir, name, permitted_mode(mode, true))
        })
    }

    fn link(&self, caller: Context, node: u64, parent: u64, name: &CStr) -> io::Result<Entry> {
        let file = self.state().nodes.locate(node)?;
        self.make(caller, parent, name, |dir, name| {
            at::linkat(CWD, proc_fd_path(&file), dir, name, AtFlags::SYMLINK_FOLLOW)
        })
    }

    fn unlink(&self, _: Context, parent: u64, name: &CStr) -> io::Result<()> {
        self.remove(parent, name, AtFlags::empty())
    }

    fn rmdir(&self, _: Context, parent: u64, name: &CStr) -> io::Result<()> {
        self.remove(parent, name, AtFlags::REMOVEDIR)
    }

    fn rename(
        &self,
        _: Context,
        old_parent: u64,
        old_name: &CStr,
        new_parent: u64,
        new_name: &CStr,
        flags: u32,
    ) -> io::Result<()> {
        let (nodes, flags) = (
            &mut self.state().nodes,
            RenameFlags::from_bits_retain(flags),
        );
        // Refuse the only other flag, `WHITEOUT`, because it creates a device.
        if !(RenameFlags::EXCHANGE | RenameFlags::NOREPLACE).contains(flags) {
            return Err(Errno::INVAL.into());
        }
        let (old_name, new_name) = (Name::new(old_name)?, Name::new(new_name)?);
        let (old_dir, new_dir) = (nodes.locate(old_parent)?, nodes.locate(new_parent)?);
        let moved = old_name.find_in(&old_dir)?.metadata()?;
        let displaced = new_name
            .find_in(&new_dir)
            .and_then(|file| Ok((file.metadata()?, file)));
        at::renameat_with(&old_dir, old_name.get(), &new_dir, new_name.get(), flags)?;
        match displaced {
            Ok((other, _)) if flags.contains(RenameFlags::EXCHANGE) => {
                nodes.note_moved(&other, old_parent, old_name)
            }
            Ok((other, file)) => nodes.note_unlinked(file, &other),
            Err(_) => {}
        }
        nodes.note_moved(&moved, new_parent, new_name);
        Ok(())
    }

    fn open(
        &self,
        caller: Context,
        node: u64,
        _: bool,
        flags: u32,
    ) -> io::Result<(Option<u64>, OpenOptions)> {
        let mut state = self.state();
        state.require_unchanged(caller, node)?;
        let file = state.nodes.locate(node)?;
        let opened = reopen(&file, OFlags::from_bits_retain(flags))?;
        Ok((
            Some(state.nodes.add_handle(node, opened)?),
            OpenOptions::empty(),
        ))
    }

    fn create(
        &self,
        caller: Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        _: bool,
        flags: u32,
        _umask: u32,
        _: Extensions,
    ) -> io::Result<(Entry, Option<u64>, OpenOptions)> {
        let (mut state, name, asked) = (
            self.state(),
            Name::new(name)?,
            OFlags::from_bits_retain(flags),
        );
        let flags = asked & PASSED_FLAGS | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = match at::openat(
            state.nodes.locate(parent)?,
            name.get(),
            flags,
            permitted_mode(mode, false),
        ) {
            // The host created the file after the guest's lookup. Make the guest look again.
            Err(Errno::EXIST) if !asked.contains(OFlags::EXCL) => {
                state.retrying.insert(caller.pid);
                return Err(Errno::STALE.into());
            }
            created => File::from(created?),
        };
        state.retrying.remove(&caller.pid);
        state.note_group(caller);
        let entry = state.entry(parent, name, &file.metadata()?);
        let handle = state.nodes.add_handle(entry.inode, file)?;
        Ok((entry, Some(handle), OpenOptions::empty()))
    }

    fn read<W: ZeroCopyWriter>(
        &self,
        _: Context,
        node: u64,
        handle: u64,
        mut reply: W,
        size: u32,
        offset: u64,
        _: Option<u64>,
        _: u32,
    ) -> io::Result<usize> {
        reply.read_from_file_at(
            &*self.state().nodes.handle(node, handle)?,
            size as usize,
            offset,
            None,
        )
    }

    /// Appends with `RWF_APPEND`, because the guest's offset is wrong if the host has changed the
    /// file's length.
    fn write<R: ZeroCopyReader>(
        &self,
        _: Context,
        node: u64,
        handle: u64,
        mut data: R,
        size: u32,
        offset: u64,
        _: Option<u64>,
        is_from_mmap: bool,
        _: bool,
        flags: u32,
    ) -> io::Result<usize> {
        let nodes = &mut self.state().nodes;
        nodes.note_reported(node, None);
        let appends = !is_from_mmap && OFlags::from_bits_retain(flags).contains(OFlags::APPEND);
        let file = nodes.handle(node, handle)?;
        data.write_to_file_at(
            &file,
            size as usize,
            offset,
            appends.then_some(WritevFlags::RWF_APPEND),
        )
    }

    fn fsync(&self, _: Context, node: u64, data_only: bool, handle: u64) -> io::Result<()> {
        let file = self.state().nodes.handle(node, handle)?;
        if data_only {
            file.sync_data()
        } else {
            file.sync_all()
        }
    }

    fn fallocate(
        &self,
        _: Context,
        node: u64,
        handle: u64,
        mode: u32,
        offset: u64,
        length: u64,
    ) -> io::Result<()> {
        let file = self.state().nodes.handle(node, handle)?;
        Ok(at::fallocate(
            file,
            FallocateFlags::from_bits_retain(mode),
            offset,
            length,
        )?)
    }

    fn release(
        &self,
        _: Context,
        node: u64,
        _: u32,
        handle: u64,
        _: bool,
        _: bool,
        _: Option<u64>,
    ) -> io::Result<()> {
        self.state().nodes.remove_handle(node, handle);
        Ok(())
    }

    fn statfs(&self, _: Context, node: u64) -> io::Result<libc::statvfs64> {
        let file = self.state().nodes.locate(node)?;
        // SAFETY: all zeroes is a valid `statvfs64`, which the call fills in.
        unsafe {
            let mut found = std::mem::zeroed();
            crate::util::process::check(libc::fstatvfs64(file.as_raw_fd(), &mut found))
                .map(|()| found)
        }
    }

    fn opendir(&self, _: Context, node: u64, _: u32) -> io::Result<(Option<u64>, OpenOptions)> {
        let nodes = &mut self.state().nodes;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let dir = at::openat(nodes.locate(node)?, c".", flags, Mode::empty())?;
        Ok((
            Some(nodes.add_handle(node, dir.into())?),
            OpenOptions::empty(),
        ))
    }

    fn readdir(
        &self,
        _: Context,
        node: u64,
        handle: u64,
        size: u32,
        offset: u64,
    ) -> io::Result<Listing> {
        let entries = ReadDir::new(
            &*self.state().nodes.handle(node, handle)?,
            offset,
            vec![0; size as usize],
        )?;
        self.is_listing.store(true, Ordering::Relaxed);
        Ok(Listing {
            entries,
            is_listing: self.is_listing.clone(),
        })
    }

    fn fsyncdir(&self, caller: Context, node: u64, data_only: bool, handle: u64) -> io::Result<()> {
        self.fsync(caller, node, data_only, handle)
    }

    fn releasedir(&self, _: Context, node: u64, _: u32, handle: u64) -> io::Result<()> {
        self.state().nodes.remove_handle(node, handle);
        Ok(())
    }
}

/// The default methods suffice, because a VM is never snapshotted with the tree attached.
impl SerializableFileSystem for SharedTree {}

impl DirectoryIterator for Listing {
    fn next(&mut self) -> Option<DirEntry<'_>> {
        self.entries.next()
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.is_listing.store(false, Ordering::Relaxed);
    }
}

fn is_gone(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle
    )
}

/// Reopens an `O_PATH` descriptor for I/O. Accepts only regular files, because the guest's own
/// kernel handles FIFOs and sockets.
fn reopen(file: &File, flags: OFlags) -> io::Result<File> {
    if !file.metadata()?.is_file() {
        return Err(Errno::PERM.into());
    }
    Ok(at::open(
        proc_fd_path(file),
        flags & PASSED_FLAGS | OFlags::CLOEXEC,
        Mode::empty(),
    )?
    .into())
}
