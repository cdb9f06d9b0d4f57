//! The tool shim: a small process between the broker and a tool, which kills the tool when the
//! broker exits.
//!
//! The shim leads the tool's process group, and its stdin is a pipe that only the broker holds. The
//! pipe closes however the broker exits. The shim then kills the group, which contains the tool and
//! the tool's children.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{getpgrp, getpid};

use crate::util::progress;

/// How long a tool has between SIGTERM and SIGKILL.
pub const GRACE: Duration = Duration::from_millis(500);

pub fn run(program: OsString, arguments: Vec<OsString>) -> Result<()> {
    let group = getpgrp();
    ensure!(group == getpid(), "only the broker runs this command");
    // Catch SIGTERM, because the shim is in the group that it signals.
    signal_hook::flag::register(libc::SIGTERM, Arc::default())?;
    let mut command = Command::new(&program);
    command.args(arguments).stdin(Stdio::null());
    #[cfg(target_os = "linux")]
    // SAFETY: the closure calls only prctl, which is async-signal-safe. The death signal stops the
    // tool even if the shim is killed together with the broker.
    unsafe {
        use std::os::unix::process::CommandExt;
        command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?));
    }
    let mut tool = command
        .spawn()
        .with_context(|| format!("cannot run {}", program.display()))?;
    std::thread::spawn(move || {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        let _ = killpg(group, Signal::SIGTERM);
        std::thread::sleep(GRACE);
        let _ = killpg(group, Signal::SIGKILL);
    });
    if let Ok(status) = tool.wait()
        && status.signal() != Some(libc::SIGTERM)
    {
        progress::say(format_args!("{} ended with {status}", program.display()));
    }
    Ok(killpg(group, Signal::SIGKILL)?)
}
