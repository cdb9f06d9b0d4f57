//! Starts, finds and stops a background program that outlives the command that started it.

use std::collections::BTreeSet;
use std::fs::{File, OpenOptions, read_dir};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Cmd, Error, check, wait_until};
use crate::util::text;

/// A daemon is identified by a POSIX record lock on `NAME.lock`, which it takes before `exec`. The
/// kernel reports which process holds the lock, so a stale file or a reused process id is never
/// mistaken for the daemon.
pub struct Daemon {
    lock: PathBuf,
    log: PathBuf,
    /// The length of the log when `start` was last called. Earlier output is from older runs.
    log_start: AtomicU64,
}

impl Daemon {
    pub fn new(dir: &Path, name: &str) -> Self {
        Self {
            lock: dir.join(format!("{name}.lock")),
            log: dir.join(format!("{name}.log")),
            log_start: AtomicU64::new(0),
        }
    }

    /// Starts the daemon in a new session, with its output appended to `NAME.log`. If `tied` is
    /// set, Linux kills the daemon when the calling thread ends.
    pub fn start(&self, mut cmd: Cmd, tied: bool) -> Result<()> {
        let open = |path: &Path| {
            let file = OpenOptions::new()
                .create(true)
                .append(true)
                .mode(0o600)
                .open(path);
            file.with_context(|| format!("cannot open {}", path.display()))
        };
        let log = open(&self.log)?;
        self.log_start
            .store(log.metadata()?.len(), Ordering::Relaxed);
        cmd.command
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log);
        let lock = cmd.inherit(open(&self.lock)?);
        // SAFETY: the closure makes only async-signal-safe system calls, and `cmd` keeps the
        // descriptor `lock` open.
        unsafe {
            cmd.before_exec(move || {
                check(libc::setsid())?;
                #[cfg(target_os = "linux")]
                if tied {
                    check(libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL))?;
                }
                #[cfg(not(target_os = "linux"))]
                let _ = tied;
                check(libc::fcntl(lock, libc::F_SETLK, &whole_file()))
            });
        }
        let mut child = cmd.spawn()?;
        std::thread::spawn(move || child.wait());
        Ok(())
    }

    pub fn is_running(&self) -> bool {
        self.pid().is_some()
    }

    pub fn pid(&self) -> Option<Pid> {
        holder(&self.lock).or_else(|| self.orphan())
    }

    /// Finds a daemon that is still running although its lock file was deleted. This reads `/proc`,
    /// so it finds nothing except on Linux.
    pub fn orphan(&self) -> Option<Pid> {
        let mut deleted = self.lock.clone().into_os_string();
        deleted.push(" (deleted)");
        let locks = std::fs::read_to_string("/proc/locks").ok()?;
        let holders = locks
            .lines()
            .filter(|row| row.contains(" POSIX "))
            .filter_map(|row| row.split_whitespace().nth(4));
        let descriptors = BTreeSet::from_iter(holders)
            .into_iter()
            .filter_map(|pid| read_dir(format!("/proc/{pid}/fd")).ok());
        let mut descriptors = descriptors
            .flatten()
            .flatten()
            .map(|descriptor| descriptor.path());
        holder(&descriptors.find(|path| path.read_link().is_ok_and(|target| target == deleted))?)
    }

    /// Takes the daemon's lock for the calling process, until the returned file is closed.
    pub fn lock_as_daemon(&self) -> Result<File> {
        let file = OpenOptions::new()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(&self.lock);
        let file = file.with_context(|| format!("cannot open {}", self.lock.display()))?;
        fcntl(&file, FcntlArg::F_SETLK(&whole_file()))
            .context("the daemon is already running; stop it first")?;
        Ok(file)
    }

    /// Sends SIGTERM, and SIGKILL after `grace`. If `grace` is zero, sends SIGKILL at once.
    pub fn stop(&self, grace: Duration) -> Result<()> {
        while let Some(pid) = self.pid() {
            let ends_within = |limit| wait_until(limit, || Ok::<_, Error>(self.pid() != Some(pid)));
            if !grace.is_zero() {
                let _ = kill(pid, Signal::SIGTERM);
            }
            if !ends_within(grace)? {
                let _ = kill(pid, Signal::SIGKILL);
                ensure!(
                    ends_within(Duration::from_secs(30))?,
                    "process {pid} did not exit after SIGKILL; kill it as the user who owns it"
                );
            }
            // The kernel releases the lock just before the process's ports and disks, so wait until
            // the process is gone.
            wait_until(Duration::from_millis(500), || {
                Ok::<_, Error>(kill(pid, None).is_err())
            })?;
        }
        Ok(())
    }

    pub fn ends_within(&self, limit: Duration) -> Result<bool, Error> {
        wait_until(limit, || Ok(!self.is_running()))
    }

    /// Returns the last few lines of the daemon's log.
    pub fn log_tail(&self) -> String {
        let log = std::fs::read(&self.log).unwrap_or_default();
        let own = log
            .get(self.log_start.load(Ordering::Relaxed) as usize..)
            .unwrap_or(&log);
        text::tail(&String::from_utf8_lossy(own), 4)
    }
}

fn holder(path: &Path) -> Option<Pid> {
    let mut lock = whole_file();
    fcntl(File::open(path).ok()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
    (lock.l_type != libc::F_UNLCK as libc::c_short && lock.l_pid > 0)
        .then(|| Pid::from_raw(lock.l_pid))
}

fn whole_file() -> libc::flock {
    // SAFETY: all zeroes is a valid `flock`. A start and length of zero cover the whole file.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = libc::F_WRLCK as libc::c_short;
    lock
}
