//! Finds, reaps and ends the processes that the sandbox's command has started.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use crate::measure::procfs::Process;
use crate::util::progress;

/// How long processes have to end after each signal.
const GRACE: Duration = Duration::from_secs(5);

/// Ends the processes when it is dropped, because in the lab they would have no network.
pub struct Descendants {
    /// The children that Lever started with, such as the `tee` of `> >(tee log)`. They are the user's.
    inherited: Vec<Process>,
}

impl Descendants {
    /// Makes each orphan a child of this process, so that a daemon remains a descendant.
    pub fn track() -> Result<Self> {
        nix::sys::prctl::set_child_subreaper(true)?;
        Ok(Self {
            inherited: descendants_except(&[])?,
        })
    }

    pub fn list(&self) -> Result<Vec<Process>> {
        descendants_except(&self.inherited)
    }

    fn end(&self) -> Result<()> {
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            let (started, mut signalled) = (Instant::now(), Vec::new());
            while started.elapsed() < GRACE {
                let left = self.list()?;
                if left.is_empty() {
                    return Ok(());
                }
                for process in left.iter().filter(|process| !signalled.contains(*process)) {
                    let _ = kill(Pid::from_raw(process.0), signal);
                }
                signalled.clone_from(&left);
                std::thread::sleep(Duration::from_millis(20));
                reap(left);
            }
        }
        anyhow::bail!("the sandbox has left processes that Lever cannot end")
    }
}

impl Drop for Descendants {
    fn drop(&mut self) {
        self.end()
            .unwrap_or_else(|error| progress::warn(format_args!("{error:#}")));
    }
}

/// Leaves out `excluded` and everything below them.
fn descendants_except(excluded: &[Process]) -> Result<Vec<Process>> {
    let mut children = BTreeMap::<i32, Vec<Process>>::new();
    for process in Process::all()? {
        let parent = process
            .status()
            .ok()
            .and_then(|status| status.field("PPid").ok()?.parse().ok());
        children
            .entry(parent.unwrap_or(0))
            .or_default()
            .push(process);
    }
    let (mut found, mut pending) = (Vec::new(), vec![Process::this()]);
    while let Some(parent) = pending.pop() {
        let mut own = children.remove(&parent.0).unwrap_or_default();
        own.retain(|process| !excluded.contains(process));
        found.extend(&own);
        pending.extend(own);
    }
    Ok(found)
}

/// A sandbox may wait for one of its daemons to disappear, which a zombie never does.
pub fn reap(processes: impl IntoIterator<Item = Process>) {
    for process in processes {
        let _ = waitpid(Pid::from_raw(process.0), Some(WaitPidFlag::WNOHANG));
    }
}
