//! The steps of an instance's life that concern its private copy of the tree.

use anyhow::{Result, ensure};

use super::Instance;
use crate::config::TreeMode;
use crate::host::copy::{PrivateCopy, Record};
use crate::protocol::control::GuestState;
use crate::util::exit::BadInput;
use crate::util::progress;

impl Instance {
    /// Returns `None` if the guest has no complete copy.
    pub fn private_copy(&self) -> Result<Option<PrivateCopy<'_>>> {
        self.require_running()?;
        let has_copy = self.guest_state()?.has_copy;
        has_copy
            .then(|| PrivateCopy::open(&self.config, self))
            .transpose()
    }

    pub(super) fn make_first_copy(&self, guest: &GuestState) -> Result<()> {
        if self.config.tree_mode == TreeMode::Live || guest.has_copy {
            return Ok(());
        }
        ensure!(
            !Record::read(&self.config)?.was_sent(),
            "the guest says that it has lost its copy of the tree; look with `lever exec --root`, or start \
             again with `lever destroy`"
        );
        let copy = PrivateCopy::open(&self.config, self)?;
        progress::step("Copying the repository", || copy.send(true)).map(drop)
    }

    /// A mount at `/lever` would hide the copy, and the work in it. A copy whose machine has been
    /// deleted is forgotten.
    pub(super) fn refuse_to_leave_a_copy(&self) -> Result<()> {
        if Record::exists(&self.config) && !self.backend.exists()? {
            return Record::remove(&self.config);
        }
        ensure!(
            self.config.tree_mode == TreeMode::Copy || !Record::exists(&self.config),
            BadInput::new(
                "this jail has a private copy; to mount the tree instead, restore `tree_mode: copy`, \
                 and run `lever pull` and `lever destroy` first"
            )
        );
        Ok(())
    }
}
