//! Ending the command of a `lever exec` that was interrupted, with everything that it started.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, getpgid};

use crate::protocol::control::EndCommand;
use crate::util::process::{Error, wait_until};

/// The time between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);

pub fn end_command(EndCommand { marker }: EndCommand) -> Result<()> {
    let mut groups = BTreeSet::new();
    for entry in fs::read_dir("/proc")?.flatten() {
        let Ok(pid) = entry.file_name().to_string_lossy().parse() else {
            continue;
        };
        let environment = fs::read(entry.path().join("environ")).unwrap_or_default();
        let mut variables = environment.split(|&byte| byte == 0);
        if variables.any(|variable| variable == marker.as_bytes()) {
            groups.extend(getpgid(Some(Pid::from_raw(pid))));
        }
    }
    // To `killpg`, group 0 is the caller's own and group 1 is every process.
    groups.retain(|&group| group.as_raw() > 1 && killpg(group, Signal::SIGTERM).is_ok());
    wait_until(GRACE, || {
        groups.retain(|&group| killpg(group, None).is_ok());
        Ok::<_, Error>(groups.is_empty())
    })?;
    for group in groups {
        let _ = killpg(group, Signal::SIGKILL);
    }
    Ok(())
}
