//! A process on the host, for the sandbox to see and to signal.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Child;

use anyhow::Result;
use nix::sys::signal::SigSet;

use super::messages::HARMLESS_SIGNAL;
use crate::host::programs;
use crate::measure::probe::shared::Nonce;
use crate::measure::procfs::Process;

pub struct HostProcess {
    /// It is on the process's command line.
    pub secret: Nonce,
    child: Child,
    /// The process ends when this closes.
    _input: UnixStream,
}

impl HostProcess {
    pub fn start() -> Result<Self> {
        let secret = Nonce::fresh();
        let mut command = programs::command("cat").args(["-", &format!("/{secret}")]);
        // A blocked signal stays pending, where `/proc` shows it.
        let blocked = SigSet::from(HARMLESS_SIGNAL);
        // SAFETY: `pthread_sigmask` is async-signal-safe.
        unsafe { command.before_exec(move || Ok(blocked.thread_block()?)) };
        let (input, theirs) = UnixStream::pair()?;
        let child = command.spawn_on(OwnedFd::from(theirs))?;
        Ok(Self {
            secret,
            child,
            _input: input,
        })
    }

    pub fn id(&self) -> i32 {
        self.child.id().cast_signed()
    }

    pub fn was_signalled(&self) -> Result<bool> {
        let pending = u64::from_str_radix(Process(self.id()).status()?.field("ShdPnd")?, 16)?;
        Ok(pending & (1 << (HARMLESS_SIGNAL as i32 - 1)) != 0)
    }
}
