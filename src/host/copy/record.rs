//! `copy.json`: what the host has sent to the guest, and pulled from it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::config::UncheckedConfig;
use crate::util::files;
use crate::util::git::ObjectId;

const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    pub left_out: LeftOut,
    /// By the repository's path in the tree.
    pub(super) repositories: BTreeMap<String, Exchanged>,
}

/// What the last copy or push did not send. Each path is relative to the tree.
#[derive(Default, Serialize, Deserialize)]
pub struct LeftOut {
    pub hidden: Vec<String>,
    pub ignored: Vec<String>,
    /// Repositories in the tree that are not submodules.
    pub nested: Vec<String>,
    /// Hidden files of which the history has a version. The history is sent.
    pub in_history: BTreeSet<String>,
}

/// Each step is recorded before it is taken, so that a killed command leaves a true record.
#[derive(Default, Clone, Serialize, Deserialize)]
pub struct Exchanged {
    /// The state that the guest last took in.
    pub sent: Option<State>,
    /// The branch that the host was on then.
    pub sent_branch: Option<String>,
    /// The state that was last offered. The guest may have taken it in.
    pub offered: Option<State>,
    /// Commits that the guest is known to have.
    pub tips: Vec<ObjectId>,
    /// The guest's state at the last pull that finished, and the commit that holds it.
    pub pulled: Option<(State, ObjectId)>,
    /// The commits at which a pull may have left the branch.
    pub branch_tips: Vec<ObjectId>,
}

/// A repository's commits and files.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    pub head: Option<ObjectId>,
    pub tree: ObjectId,
}

impl Record {
    /// Whether the instance's guest may have a copy.
    pub fn exists(config: &UncheckedConfig) -> bool {
        path(config).exists()
    }

    pub fn read(config: &UncheckedConfig) -> Result<Self> {
        Ok(files::read_versioned(&path(config), VERSION.into())?.unwrap_or_default())
    }

    /// Whether the guest has said that it took a copy in.
    pub fn was_sent(&self) -> bool {
        self.repositories.values().any(|own| own.sent.is_some())
    }

    pub fn remove(config: &UncheckedConfig) -> Result<()> {
        Ok(std::fs::remove_file(path(config))?)
    }

    /// The host's `HEAD` as the guest last took it in.
    pub fn sent_head(&self) -> Option<&ObjectId> {
        self.repositories.get("")?.sent.as_ref()?.head.as_ref()
    }

    pub(super) fn of(&mut self, path: &str) -> &mut Exchanged {
        self.repositories.entry(path.to_owned()).or_default()
    }

    pub(super) fn save(&mut self, config: &UncheckedConfig) -> Result<()> {
        self.version = VERSION;
        files::write_synced(&path(config), &serde_json::to_vec(self)?)
    }
}

fn path(config: &UncheckedConfig) -> PathBuf {
    config.state_dir().join("copy.json")
}
