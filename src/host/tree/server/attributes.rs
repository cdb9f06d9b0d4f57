//! Translates file attributes between the host and the guest.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, CWD, Mode, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};
use rustix::io::Errno;
use virtiofsd::filesystem::SetattrValid;
use virtiofsd::fuse::{Attr, SetattrIn};

/// The run user's ids in the guest. The uid equals that of the tree's owner on the host.
#[derive(Clone, Copy)]
pub struct RunUser {
    pub uid: u32,
    pub gid: u32,
}

/// Returns the attributes that the guest sees. Files of the tree's owner appear in the run user's
/// group, because root in a container has no privileges over files of an unmapped group.
///
/// The tree may span several host devices, but the guest sees one. To keep inode numbers unique,
/// each device's index in `devices` is mixed into their high bits.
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

/// Drops the setuid and setgid bits, which would let another host user run a file as its owner. A
/// directory keeps its setgid bit.
pub fn permitted_mode(mode: u32, is_dir: bool) -> Mode {
    Mode::from_raw_mode(mode & if is_dir { 0o3777 } else { 0o1777 })
}

/// Sets the mode and the timestamps. A change of owner succeeds but has no effect.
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
            let tv_nsec = if valid.contains(now) {
                UTIME_NOW
            } else if valid.contains(given) {
                nanoseconds.into()
            } else {
                UTIME_OMIT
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

/// Returns a path to exactly the file that is open. If that file is a symlink, the kernel does not
/// follow it.
pub fn proc_fd_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
