//! The ledger, `revocation.json`: the token epoch, the revoked agents, and every agent that has
//! enrolled.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::keys::read_optional;
use crate::config::UncheckedConfig;
use crate::host::broker::{audit, lock};
use crate::protocol::{Reason, Refusal, quoted};
use crate::util::{files, text};

pub const LEDGER_FILE: &str = "revocation.json";
/// This empty file shows that a ledger once existed, so that a deleted ledger is noticed.
const CREATED_MARKER: &str = "revocation.made";
/// The prefix of the empty files that record changes when the ledger cannot be written.
const UNSAVED_PREFIX: &str = "unsaved.";
const KEY_FILES: [&str; 3] = ["ca.crt", "ca.key", "broker.key"];
const VERSION: u32 = 1;

pub struct Ledger {
    path: PathBuf,
    data: Mutex<LedgerData>,
    /// Serialises saves, so that `data` is never locked during disk I/O.
    writing: Mutex<()>,
    /// Whether the file lacks changes because a save failed.
    has_unsaved_changes: AtomicBool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct LedgerData {
    #[serde(default)]
    version: u32,
    min_epoch: u64,
    #[serde(deserialize_with = "null_as_empty")]
    revoked: BTreeSet<String>,
    #[serde(default)]
    enrolled: BTreeSet<String>,
}

impl Ledger {
    pub fn open(state: &Path) -> Result<Self> {
        let path = state.join(LEDGER_FILE);
        let mut data: LedgerData = match read_optional(&path)? {
            None => require_never_created(state).map(|()| LedgerData::default())?,
            Some(text) => serde_json::from_str(&text).with_context(|| {
                format!(
                    "{} is damaged; repair it, since without it revoked agents would be let in",
                    path.display()
                )
            })?,
        };
        ensure!(
            data.version <= VERSION,
            "{} was written by a newer Lever; upgrade",
            path.display()
        );
        data.version = VERSION;
        let unsaved = unsaved_changes(state);
        for change in &unsaved {
            data.revoked
                .extend(change.strip_prefix("revoked.").map(str::to_owned));
            let epoch = change
                .strip_prefix("epoch.")
                .and_then(|epoch| epoch.parse().ok());
            data.min_epoch = data.min_epoch.max(epoch.unwrap_or(0));
        }
        Ok(Self {
            path,
            data: Mutex::new(data),
            writing: Mutex::default(),
            has_unsaved_changes: AtomicBool::new(!unsaved.is_empty()),
        })
    }

    pub fn epoch(&self) -> u64 {
        lock(&self.data).min_epoch
    }

    pub fn is_revoked(&self, agent: &str) -> bool {
        lock(&self.data).revoked.contains(agent)
    }

    pub fn refuse_revoked(&self, agent: &str) -> Result<(), Refusal> {
        if self.is_revoked(agent) {
            return Err(
                Reason::Revoked.because(format!("the operator has revoked {agent}; do not retry"))
            );
        }
        Ok(())
    }

    /// Revokes an agent at once, in memory. Like `bump_epoch` and `note_enrolled`, the change
    /// survives a restart only after [`Self::save`].
    pub fn revoke(&self, config: &UncheckedConfig, agent: &str) -> Result<(), Refusal> {
        let mut data = lock(&self.data);
        let declared = Vec::from_iter(config.agents().map(|agent| agent.name.as_str()));
        if !declared.contains(&agent)
            && !data.enrolled.contains(agent)
            && !data.revoked.contains(agent)
        {
            let hint = text::nearest(agent, declared)
                .map(|name| format!("; did you mean {name}?"))
                .unwrap_or_default();
            let message = format!(
                "no agent {} is declared or has ever enrolled{hint}",
                quoted(agent)
            );
            return Err(Reason::UnknownAgent.because(message));
        }
        data.revoked.insert(agent.to_owned());
        Ok(())
    }

    pub fn bump_epoch(&self) {
        let mut data = lock(&self.data);
        data.min_epoch = data.min_epoch.saturating_add(1);
    }

    /// Records that the agent has enrolled. Returns `true` if this is its first enrolment.
    pub fn note_enrolled(&self, agent: &str) -> bool {
        lock(&self.data).enrolled.insert(agent.to_owned())
    }

    /// Writes and syncs the ledger.
    ///
    /// If that fails, records the revocations and the epoch in the names of empty files, which a
    /// full disk usually still accepts. The next broker reads those names.
    pub fn save(&self) -> Result<()> {
        let _writing = lock(&self.writing);
        let (data, state) = (
            lock(&self.data).clone(),
            self.path.parent().unwrap_or(&self.path),
        );
        let saved = files::write_synced(&self.path, &serde_json::to_vec_pretty(&data)?);
        self.has_unsaved_changes
            .store(saved.is_err(), Ordering::Relaxed);
        if saved.is_err() {
            let revoked = data
                .revoked
                .iter()
                .map(|agent| format!("{UNSAVED_PREFIX}revoked.{agent}"));
            for name in revoked.chain([format!("{UNSAVED_PREFIX}epoch.{}", data.min_epoch)]) {
                let _ = std::fs::File::create(state.join(name));
            }
            return saved;
        }
        for change in unsaved_changes(state) {
            std::fs::remove_file(state.join(format!("{UNSAVED_PREFIX}{change}")))?;
        }
        if state.join(CREATED_MARKER).exists() {
            Ok(())
        } else {
            files::write_synced(&state.join(CREATED_MARKER), b"")
        }
    }

    /// Returns `false` after a failed save, and after the ledger's file has been deleted.
    pub fn is_saved(&self) -> bool {
        !self.has_unsaved_changes.load(Ordering::Relaxed)
            && self.path.exists()
            && self.path.with_file_name(CREATED_MARKER).exists()
    }
}

fn unsaved_changes(state: &Path) -> Vec<String> {
    let names = state
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name());
    names
        .filter_map(|name| Some(name.to_str()?.strip_prefix(UNSAVED_PREFIX)?.to_owned()))
        .collect()
}

/// Fails if the keys remain but their ledger was deleted, because the broker would then serve
/// revoked agents again.
fn require_never_created(state: &Path) -> Result<()> {
    let has_keys = KEY_FILES.iter().any(|key| state.join(key).exists());
    ensure!(
        !has_keys || !(state.join(CREATED_MARKER).exists() || log_shows_a_change(state)?),
        "{} is missing, so revoked agents would be let in. Restore it from a backup; or remove {} beside it, \
         which ends every certificate and token, and revoke again",
        state.join(LEDGER_FILE).display(),
        KEY_FILES.join(", ")
    );
    Ok(())
}

/// Whether the audit log shows a change that would have created a ledger. The first release wrote
/// no marker file, and created the ledger only at the first change.
fn log_shows_a_change(state: &Path) -> Result<bool> {
    let mut log = audit::Reader::new(
        state,
        audit::Filter {
            denied: false,
            agent: None,
        },
    );
    while let Some(entry) = log.next_entry()? {
        if entry.outcome == audit::AuditOutcome::Allowed
            && ["/enrol", "/revoke", "/bump-epoch"].contains(&&*entry.route)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

fn null_as_empty<'de, D: serde::Deserializer<'de>>(from: D) -> Result<BTreeSet<String>, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}
