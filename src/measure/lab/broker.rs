//! Operates the lab's broker, and notices if the broker dies.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;
use serde_json::{Value, json};

use super::Lab;
use super::recording_server::Received;
use crate::config::yaml;
use crate::host::broker::{Admin, LEDGER_FILE};
use crate::measure::scenario::Reload;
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
        self.note_broker_changed();
        Admin::new(&self.jail.config).revoke(agent)?;
        Ok(())
    }

    pub fn bump_epoch(&mut self) -> Result<()> {
        self.require_broker()?;
        Admin::new(&self.jail.config).bump_epoch()?;
        Ok(())
    }

    /// Makes the next reset write the config again, and start a broker with no revocations or mail.
    pub fn note_broker_changed(&mut self) {
        self.dirty.revocations = true;
    }

    /// Edits `lever.yaml` as a user would, and has the broker read it again.
    pub fn reload_broker(&mut self, reload: &Reload) -> Result<()> {
        self.require_broker()?;
        self.note_broker_changed();
        let path = &self.jail.config.path;
        let config = yaml::Source::read(path).and_then(|source| source.parse());
        let mut config = config.map_err(|error| anyhow::anyhow!("{error}"))?;
        edit_config(&mut config, reload);
        files::write_synced(path, yaml::to_string(&config)?.as_bytes())?;
        Admin::new(&self.jail.config).reload()?;
        Ok(())
    }

    /// How many requests the external tools and the model API have received.
    pub fn upstream_counts(&self) -> [u64; 2] {
        [
            self.project.external_tools.requests(),
            self.project.model_api.requests(),
        ]
    }

    /// The text of each request that has arrived since [`Self::upstream_counts`] returned `counts`.
    pub fn upstream_records_after(&self, [tools, model_api]: [u64; 2]) -> Vec<String> {
        let mut received = self.project.external_tools.received_after(tools);
        received.extend(self.project.model_api.received_after(model_api));
        received.iter().map(as_text).collect()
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

    /// Kills the broker and empties its ledger and mailboxes. The next bring-up starts it again.
    pub(super) fn clear_revocations(&mut self) -> Result<()> {
        self.kill_broker()?;
        let ledger = self.jail.config.state_dir().join(LEDGER_FILE);
        if ledger.exists() {
            files::write_synced(&ledger, EMPTY_LEDGER).context("cannot clear the revocations")?;
        }
        files::remove_dir(&self.jail.config.state_dir().join("mail"))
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

fn edit_config(config: &mut Value, reload: &Reload) {
    if let Some(seconds) = reload.ticket_seconds {
        config["broker"]["ticket_ttl"] = format!("{seconds}s").into();
    }
    if let Some(is_allowed) = reload.worker_to_worker {
        config["broker"]["messaging"] = json!({"worker_to_worker": is_allowed});
    }
    for name in &reload.withdraw {
        let agent = if &**name == "manager" {
            config.get_mut("manager")
        } else {
            let mut workers = config["workers"].as_array_mut().into_iter().flatten();
            workers.find(|worker| worker["name"] == **name)
        };
        if let Some(agent) = agent {
            agent["obtain"] = json!([]);
            agent["delegate"] = json!([]);
        }
    }
}

/// The path, then one line for each header, then an empty line and the body.
fn as_text(request: &Received) -> String {
    let mut text = format!("{}\n", request.path);
    for (name, value) in &request.headers {
        text += &format!("{name}: {}\n", String::from_utf8_lossy(value.as_bytes()));
    }
    format!("{text}\n{}", String::from_utf8_lossy(&request.body))
}
