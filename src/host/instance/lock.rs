//! The lock that lets one command at a time change an instance.

use std::fs::File;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use anyhow::{Context, Result};

use super::{Instance, broker_process};
use crate::config;
use crate::host::backend;
use crate::util::files;

const FILE: &str = "instance.lock";

/// Dropping this releases the lock.
pub struct InstanceLock {
    _file: File,
}

impl Instance {
    /// Takes the lock, and fails unless the VM is running.
    pub fn lock_running(&self) -> Result<InstanceLock> {
        // Check first too, or taking the lock would create a state directory where there is none.
        self.require_running()?;
        let lock = self.lock()?;
        self.require_running()?;
        Ok(lock)
    }

    pub(super) fn lock_to_apply(&self) -> Result<InstanceLock> {
        let lock = self.lock()?;
        self.require_own_machine()?;
        self.close_state_dir()?;
        Ok(lock)
    }

    /// The user may have created the state directory, with a mode that lets other users in.
    fn close_state_dir(&self) -> Result<()> {
        let dir = self.config.state_dir();
        if dir.metadata()?.mode() & 0o077 == 0 {
            return Ok(());
        }
        std::fs::set_permissions(&dir, PermissionsExt::from_mode(0o700)).with_context(|| {
            format!(
                "other users can read {}; run `chmod 700` on it",
                dir.display()
            )
        })
    }

    /// The broker holds the lock while it starts a worker, and a guest can make that take very long.
    /// So if the lock is held, the broker is stopped first.
    pub(super) fn lock_to_stop(&self) -> Result<InstanceLock> {
        self.require_own_machine()?;
        if files::is_locked(&self.config.state_dir().join(FILE)) {
            self.broker().daemon.stop(broker_process::GRACE)?;
        }
        self.lock()
    }

    fn require_own_machine(&self) -> Result<()> {
        config::require_own_state(&self.config)?;
        backend::refuse_if_another_runs(self.config.backend, &self.machine)
    }

    fn lock(&self) -> Result<InstanceLock> {
        let path = self.config.state_dir().join(FILE);
        loop {
            files::private_dir(&self.config.state_dir())?;
            let file = files::lock(&path, "another command is working on this instance")?;
            // `destroy` may have deleted the file while this command waited. Then start again.
            if file.metadata()?.nlink() > 0 {
                return Ok(InstanceLock { _file: file });
            }
        }
    }
}
