//! A file's attributes as the guest sees and changes them.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, CWD, Mode, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};
use rustix::io::Errno;
use virtiofsd::filesystem::SetattrValid;
use virtiofsd::fuse::{Attr, SetattrIn};

/// The run user's ids in the guest. The uid is the same as the tree's owner's on the host.
#[derive(Clone, Copy)]
pub struct RunUser {
    pub uid: u32,
    pub gid: u32,
}

/// The owner's files are shown in the run user's group. Root in a container has no power over a file
/// of any other group.
///
/// The guest sees one device, so the inode numbers of each further one in `devices` get other high bits.
pub fn for_guest(found: &Metadata, user: RunUser, devices: &mut Vec<u64>) -> Attr {
    let device = devices
        .iter()
        .position(|&device| device == found.dev())
        .unwrap_or_else(|| {
            devices.push(found.dev());
            devices.len() - 1
        });
    Attr {
        ino: found.ino() ^ (device as u64).reverse_bits(),
        size: found.size(),
        blocks: found.blocks(),
        atime: found.atime() as u64,
        mtime: found.mtime() as u64,
        ctime: found.ctime() as u64,
        atimensec: found.atime_nsec() as u32,
        mtimensec: found.mtime_nsec() as u32,
        ctimensec: found.ctime_nsec() as u32,
        mode: found.mode(),
        nlink: found.nlink() as u32,
        uid: found.uid().into(),
        gid: if found.uid() == user.uid {
            user.gid
        } else {
            found.gid()
        }
        .into(),
        rdev: found.rdev() as u32,
        blksize: found.blksize() as u32,
        flags: 0,
    }
}

/// Drops the bits that would let another user of the host run a file as its owner.
pub fn permitted_mode(mode: u32, is_dir: bool) -> Mode {
    Mode::from_raw_mode(mode & if is_dir { 0o3777 } else { 0o1777 })
}

/// Sets the mode and the times. A change of owner is accepted and has no effect.
pub fn change(file: &File, wanted: &SetattrIn, valid: SetattrValid) -> io::Result<()> {
    if valid.contains(SetattrValid::MODE) {
        let kind = file.metadata()?.file_type();
        if kind.is_symlink() {
            return Err(Errno::OPNOTSUPP.into());
        }
        rustix::fs::chmod(
            proc_fd_path(file),
            permitted_mode(wanted.mode, kind.is_dir()),
        )?;
    }
    if valid.intersects(SetattrValid::ATIME | SetattrValid::MTIME) {
        let time = |given, now, seconds: u64, nanoseconds: u32| {
            let tv_nsec = match (valid.contains(now), valid.contains(given)) {
                (true, _) => UTIME_NOW,
                (false, true) => nanoseconds.into(),
                (false, false) => UTIME_OMIT,
            };
            Timespec {
                tv_sec: seconds as i64,
                tv_nsec,
            }
        };
        let times = Timestamps {
            last_access: time(
                SetattrValid::ATIME,
                SetattrValid::ATIME_NOW,
                wanted.atime,
                wanted.atimensec,
            ),
            last_modification: time(
                SetattrValid::MTIME,
                SetattrValid::MTIME_NOW,
                wanted.mtime,
                wanted.mtimensec,
            ),
        };
        rustix::fs::utimensat(CWD, proc_fd_path(file), &times, AtFlags::empty())?;
    }
    Ok(())
}

/// A path to the very file that is open. If that is a symlink, the kernel does not go on to its target.
pub fn proc_fd_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
