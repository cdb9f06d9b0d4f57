//! Noticing that a running machine has lost the tree, which only a restart gives back.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Jail;
use crate::config::SHARE_RECORD;
use crate::host::tree::{FileId, Tree};
use crate::util::files;

/// The directory that the machine was started with.
#[derive(Serialize, Deserialize)]
struct Shared {
    version: u32,
    path: PathBuf,
    id: FileId,
}

impl Jail {
    /// Why the running machine no longer has the tree, if it does not.
    pub(super) fn lost_share(&self) -> Result<Option<&'static str>> {
        if self.backend.has_lost_file_server()? {
            return Ok(Some("its file server has died"));
        }
        let shared = files::read_versioned::<Shared>(&self.share_record(), 1)?;
        let is_replaced = |shared: Shared| {
            shared.path == self.config.tree
                && !Tree::open(&shared.path).is_ok_and(|tree| tree.id.matches_saved(shared.id))
        };
        Ok(shared
            .is_some_and(is_replaced)
            .then_some("the directory that it mounts has been moved or replaced"))
    }

    /// A machine that an earlier release started has no record, and is taken to have today's tree.
    pub(super) fn record_share(&self, is_starting: bool) -> Result<()> {
        if !is_starting && self.share_record().exists() {
            return Ok(());
        }
        let shared = Shared {
            version: 1,
            path: self.config.tree.clone(),
            id: Tree::open(&self.config.tree)?.id,
        };
        files::write_synced(&self.share_record(), &serde_json::to_vec(&shared)?)
    }

    fn share_record(&self) -> PathBuf {
        self.config.state_dir().join(SHARE_RECORD)
    }
}
