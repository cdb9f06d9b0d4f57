//! The broker's periodic checks: of its state directory, of unsaved revocations, and for a host
//! that has slept.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Broker, process};
use crate::util::progress;

const INTERVAL: Duration = Duration::from_millis(500);
/// If the wall clock moves more than this between two checks, the host has slept.
const SLEEP_SECONDS: i64 = 10;

/// Runs until the state directory is moved or deleted. The broker must then exit, because commands
/// can no longer find its lock or admin token.
pub async fn run(broker: &Arc<Broker>, lock: &File) -> Result<()> {
    let mut last = jiff::Timestamp::now();
    loop {
        tokio::time::sleep(INTERVAL).await;
        ensure!(
            process::is_lock_in_place(lock, &broker.rules().config.state_dir()),
            "the state directory has been moved or deleted, so the broker ends"
        );
        if !broker.ledger.is_saved() {
            // Ignore the error. The command that made the change has already reported the failure.
            let _ = broker.ledger.save();
        }
        let now = jiff::Timestamp::now();
        let elapsed = now.duration_since(last);
        last = now;
        if elapsed.as_secs().abs() > SLEEP_SECONDS {
            let broker = broker.clone();
            tokio::spawn(async move {
                if let Err(refusal) = broker.workers.set_clock().await {
                    progress::warn(format_args!("after the host's sleep: {}", refusal.message));
                }
            });
        }
    }
}
