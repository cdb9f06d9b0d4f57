//! Starts a QEMU that has no guest and no confinement, for controls and sabotages.

use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use tempfile::TempDir;

use super::qemu::MONITOR;
use crate::host::programs;
use crate::util::process::{Daemon, check};

/// Dropping this ends the process.
pub struct UnconfinedQemu {
    process: Daemon,
    dir: TempDir,
}

impl UnconfinedQemu {
    /// Runs as the given uid and gid if Lever is root, and otherwise as Lever's user.
    pub fn start((uid, gid): (u32, u32)) -> Result<Self> {
        // The path of a socket must be short, and `$TMPDIR` may not be.
        let dir = tempfile::tempdir_in("/tmp")?;
        let mut qemu = programs::command(format!("qemu-system-{}", std::env::consts::ARCH));
        let monitor = qemu.inherit(UnixListener::bind(dir.path().join(MONITOR))?);
        if nix::unistd::geteuid().is_root() {
            // SAFETY: the closure makes only async-signal-safe system calls.
            unsafe {
                qemu.before_exec(move || {
                    check(libc::setgroups(0, std::ptr::null()))?;
                    check(libc::setgid(gid))?;
                    check(libc::setuid(uid))
                });
            }
        }
        let options = format!(
            "-nodefaults -no-user-config -display none -machine none -mon monitor,mode=control \
             -chardev socket,id=monitor,fd={monitor},server=on,wait=off"
        );
        let process = Daemon::new(dir.path(), "qemu");
        process.start(qemu.args(options.split(' ')).dir(Path::new("/")), true)?;
        Ok(Self { process, dir })
    }

    /// The directory that holds the monitor's socket.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }
}

impl Drop for UnconfinedQemu {
    fn drop(&mut self) {
        let _ = self.process.stop(Duration::ZERO);
    }
}
