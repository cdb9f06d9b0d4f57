//! Keeping the guest's clock right. It stands still while the host sleeps, and certificates depend on it.

use anyhow::{Context, Result};

use super::{CALL_LIMIT, Jail};
use crate::util::progress;

/// A smaller difference may be the time that a busy guest took to answer.
const TOLERANCE_SECONDS: u64 = 60;

impl Jail {
    /// Sets it to the host's.
    pub fn set_clock(&self) -> Result<()> {
        self.require_running()?;
        let set = format!("date -u -s @{}", jiff::Timestamp::now().as_second());
        self.root_shell(&set, false)?
            .run(CALL_LIMIT)
            .map(drop)
            .context("cannot set the guest's clock")
    }

    /// `error_seconds` is how far off a survey found it.
    pub(super) fn correct_clock(&self, error_seconds: u64) {
        if error_seconds > TOLERANCE_SECONDS
            && let Err(error) = self.set_clock()
        {
            progress::warn(format_args!("{error:#}"));
        }
    }
}
