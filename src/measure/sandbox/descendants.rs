//! Finds, reaps and ends the processes that the sandbox's command has started.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use crate::measure::procfs::Process;

/// How long processes have to end after each signal.
const GRACE: Duration = Duration::from_secs(5);

/// Makes each orphan a child of this process, so that a daemon remains a descendant.
pub fn adopt_orphans() -> Result<()> {
    Ok(nix::sys::prctl::set_child_subreaper(true)?)
}

pub fn all() -> Result<Vec<Process>> {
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
        let own = children.remove(&parent.0).unwrap_or_default();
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

/// Nothing may stay behind in the lab, where it would have no network.
pub fn end_all() -> Result<()> {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let (started, mut signalled) = (Instant::now(), Vec::new());
        while started.elapsed() < GRACE {
            let left = all()?;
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
