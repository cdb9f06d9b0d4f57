//! `revocation.json`: the epoch, who is revoked, and who has ever enrolled.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::keys::read_optional;
use super::lock;
use crate::store;
use crate::wire::{Reason, Refusal};

pub const LEDGER_FILE: &str = "revocation.json";
const VERSION: u32 = 1;

pub struct Ledger {
    path: PathBuf,
    record: Mutex<Record>,
    /// Orders the writes, so that `record` is never held while the disk works.
    writing: Mutex<()>,
}

#[derive(Default, Serialize, Deserialize)]
struct Record {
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
        let mut record: Record = match read_optional(&path)? {
            None => Record::default(),
            Some(text) => serde_json::from_str(&text).with_context(|| {
                format!(
                    "{} is damaged; repair it, since without it revoked agents would be let in",
                    path.display()
                )
            })?,
        };
        ensure!(record.version <= VERSION, "{} was written by a newer Lever; upgrade", path.display());
        record.version = VERSION;
        Ok(Self { path, record: Mutex::new(record), writing: Mutex::default() })
    }

    pub fn epoch(&self) -> u64 {
        lock(&self.record).min_epoch
    }

    pub fn is_revoked(&self, agent: &str) -> bool {
        lock(&self.record).revoked.contains(agent)
    }

    pub fn refuse_revoked(&self, agent: &str) -> Result<(), Refusal> {
        if self.is_revoked(agent) {
            return Err(Reason::Revoked.because(format!("the operator has revoked {agent}; do not retry")));
        }
        Ok(())
    }

    pub fn has_enrolled(&self, agent: &str) -> bool {
        lock(&self.record).enrolled.contains(agent)
    }

    /// Takes effect at once. Like the two changes below, it lasts only after [`Self::save`].
    pub fn revoke(&self, agent: &str) {
        lock(&self.record).revoked.insert(agent.to_owned());
    }

    pub fn bump_epoch(&self) {
        let mut record = lock(&self.record);
        record.min_epoch = record.min_epoch.saturating_add(1);
    }

    /// Says whether the name is new.
    pub fn note_enrolled(&self, agent: &str) -> bool {
        lock(&self.record).enrolled.insert(agent.to_owned())
    }

    pub fn save(&self) -> Result<()> {
        let _writing = lock(&self.writing);
        let bytes = serde_json::to_vec_pretty(&*lock(&self.record))?;
        store::write_synced(&self.path, &bytes)
    }
}

fn null_as_empty<'de, D: serde::Deserializer<'de>>(from: D) -> Result<BTreeSet<String>, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}
