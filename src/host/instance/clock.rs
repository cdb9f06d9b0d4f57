//! Keeping the guest's clock right. It stops while the host sleeps, and certificates depend on it.

use anyhow::{Context, Result};

use super::Instance;
use crate::protocol::control::SetClock;
use crate::util::progress;

/// A smaller difference may only be the time that a busy guest took to answer.
const TOLERANCE_SECONDS: u64 = 60;

impl Instance {
    /// Sets the guest's clock to the host's time.
    pub fn set_clock(&self) -> Result<()> {
        self.require_running()?;
        let now = jiff::Timestamp::now().as_second();
        self.ask(SetClock(now))
            .context("cannot set the guest's clock")
    }

    /// Sets the guest's clock if `error_seconds` is past the tolerance. A failure is only a warning.
    pub(super) fn correct_clock(&self, error_seconds: u64) {
        if error_seconds > TOLERANCE_SECONDS
            && let Err(error) = self.set_clock()
        {
            progress::warn(format_args!("{error:#}"));
        }
    }
}
