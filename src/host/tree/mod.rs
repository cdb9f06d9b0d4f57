//! Provides the host's only access to the tree.
//!
//! Agents can write to the tree, so the host runs nothing from it. Every path below the tree's root
//! is opened through a directory handle, so a symlink cannot lead outside.

mod paths;
#[cfg(target_os = "linux")]
pub mod server;

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use serde::{Deserialize, Serialize};

pub use self::paths::{Boundary, real_path, route};

/// Identifies a file however its path is spelled, even on a file system that ignores letter case or
/// accents.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileId {
    device: u64,
    inode: u64,
    /// Distinguishes the file from a deleted file that had the same inode number.
    #[serde(rename = "born")]
    created: Option<SystemTime>,
}

impl FileId {
    pub fn of(found: &Metadata) -> Self {
        Self {
            device: found.dev(),
            inode: found.ino(),
            created: found.created().ok(),
        }
    }

    /// Like `==`, but ignores the device number, which can change when the host restarts. Use it
    /// for an id that was saved to disk.
    pub fn matches_saved(self, saved: Self) -> bool {
        (self.inode, self.created) == (saved.inode, saved.created)
    }
}

/// A handle to a directory that a guest can write to.
pub struct Tree {
    dir: Dir,
    pub id: FileId,
}

/// The reason that a path in the tree cannot be mounted in a container.
#[derive(Debug, thiserror::Error)]
#[error("`{}` in the tree {fault}; make it a plain directory", .path.display())]
pub struct NotPlain {
    path: PathBuf,
    fault: String,
}

impl Tree {
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::new(Dir::open_ambient_dir(path, cap_std::ambient_authority())?)
    }

    /// Opens the subdirectory `name`, and fails if it is a symlink.
    pub fn child(&self, name: &Path) -> io::Result<Self> {
        use rustix::fs::{Mode, OFlags};
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Self::new(rustix::fs::openat(&self.dir, name, flags, Mode::empty())?.into())
    }

    /// Returns a descriptor for the directory itself.
    pub fn file(&self) -> io::Result<File> {
        Ok(self.dir.try_clone()?.into_std_file())
    }

    /// Returns the id of each existing directory on the path to `dir`. Fails if a component is a
    /// symlink or is not a directory.
    pub fn descend(&self, dir: &Path) -> Result<Vec<FileId>, NotPlain> {
        let (mut chain, mut path, mut below) = (Vec::new(), PathBuf::new(), None);
        for part in dir.iter().map(Path::new) {
            path.push(part);
            let here: &Self = below.as_ref().unwrap_or(self);
            let fault = match (here.child(part), here.symlink_metadata(part)) {
                (Ok(child), _) => {
                    chain.push(child.id);
                    below = Some(child);
                    continue;
                }
                (Err(error), _) if error.kind() == ErrorKind::NotFound => break,
                (_, Ok(found)) if found.is_symlink() => {
                    "is a symbolic link, which could lead to another agent's files".to_owned()
                }
                (_, Ok(found)) if !found.is_dir() => "is not a directory".to_owned(),
                (Err(error), _) => format!("cannot be opened: {error}"),
            };
            return Err(NotPlain { path, fault });
        }
        Ok(chain)
    }

    /// Returns an entry's metadata, without following a final symlink.
    pub fn symlink_metadata(&self, path: &Path) -> io::Result<cap_std::fs::Metadata> {
        self.dir.symlink_metadata(path)
    }

    /// Returns the names of the immediate subdirectories.
    pub fn subdirectories(&self) -> io::Result<Vec<PathBuf>> {
        let is_dir =
            |entry: &cap_std::fs::DirEntry| entry.file_type().is_ok_and(|kind| kind.is_dir());
        Ok(self
            .dir
            .entries()?
            .flatten()
            .filter(is_dir)
            .map(|entry| entry.file_name().into())
            .collect())
    }

    /// Opens a regular file directly in this directory. Never follows a symlink, and never blocks
    /// on a FIFO.
    pub fn open_file(&self, name: &Path, options: &mut OpenOptions) -> io::Result<File> {
        let file = self
            .dir
            .open_with(
                name,
                options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK),
            )?
            .into_std();
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok(file)
    }

    pub fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.dir.rename(from, &self.dir, to)
    }

    /// Removes everything in the directory.
    pub fn clear(&self) -> io::Result<()> {
        for entry in self.dir.entries()? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                self.dir.remove_dir_all(entry.file_name())?;
            } else {
                entry.remove_file()?;
            }
        }
        Ok(())
    }

    fn new(dir: Dir) -> io::Result<Self> {
        Ok(Self {
            id: FileId::of(&dir.try_clone()?.into_std_file().metadata()?),
            dir,
        })
    }
}
