//! Operates the lab's broker, and notices if the broker dies.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;

use super::Lab;
use crate::host::broker::{Admin, LEDGER_FILE};
use crate::util::files;

const EMPTY_LEDGER: &[u8] = br#"{"min_epoch":0,"revoked":[]}"#;

impl Lab {
    /// Fails if the broker has died at any time in the run, even if a bring-up has restarted it.
    pub fn require_broker(&mut self) -> Result<()> {
        self.detect_broker_death();
        ensure!(!self.broker_died, "the broker died during the run");
        Ok(())
    }

    pub fn revoke(&mut self, agent: &str) -> Result<()> {
        self.require_broker()?;
        self.dirty.revocations = true;
        Admin::new(&self.jail.config).revoke(agent)?;
        Ok(())
    }

    pub fn bump_epoch(&mut self) -> Result<()> {
        self.require_broker()?;
        Admin::new(&self.jail.config).bump_epoch()?;
        Ok(())
    }

    /// Kills the broker and starts it again.
    pub fn restart_broker(&mut self) -> Result<()> {
        self.require_broker()?;
        self.kill_broker()?;
        let has_started = self.jail.ensure_broker(&self.policy)?;
        ensure!(has_started, "the broker did not stop");
        self.dirty.unapplied = false;
        Ok(())
    }

    pub fn broker_pid(&self) -> Option<Pid> {
        self.jail.broker().daemon.pid()
    }

    /// Kills the broker and empties its ledger. The next bring-up starts it again.
    pub(super) fn clear_revocations(&mut self) -> Result<()> {
        self.kill_broker()?;
        let ledger = self.jail.config.state_dir().join(LEDGER_FILE);
        if ledger.exists() {
            files::write_synced(&ledger, EMPTY_LEDGER).context("cannot clear the revocations")?;
        }
        Ok(())
    }

    /// Call this before stopping or starting the broker, because both would hide an earlier death.
    pub(super) fn detect_broker_death(&mut self) {
        let should_be_running = !self.dirty.halted && !self.dirty.unapplied;
        if should_be_running && !self.jail.broker().daemon.is_running() {
            self.broker_died = true;
        }
    }

    fn kill_broker(&mut self) -> Result<()> {
        self.detect_broker_death();
        self.dirty.unapplied = true;
        self.jail.broker().daemon.stop(Duration::ZERO)
    }
}
