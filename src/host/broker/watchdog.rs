//! What the broker looks after between requests.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Broker, process};
use crate::util::progress;

const INTERVAL: Duration = Duration::from_millis(500);
/// A longer gap between two rounds means that the host slept.
const SLEEP_SECONDS: i64 = 10;

/// Returns only when the state directory has been moved or deleted. The broker could then not be controlled.
pub async fn run(broker: &Arc<Broker>, lock: &File) -> Result<()> {
    let mut last = jiff::Timestamp::now();
    loop {
        tokio::time::sleep(INTERVAL).await;
        ensure!(
            process::is_lock_in_place(lock, &broker.rules().config.state_dir()),
            "the state directory has been moved or deleted, so the broker ends"
        );
        if !broker.ledger.is_saved() {
            // The command that made the change has reported the failure.
            let _ = broker.ledger.save();
        }
        let now = jiff::Timestamp::now();
        if now
            .duration_since(std::mem::replace(&mut last, now))
            .as_secs()
            .abs()
            > SLEEP_SECONDS
        {
            let broker = broker.clone();
            tokio::spawn(async move {
                if let Err(refusal) = broker.workers.set_clock().await {
                    progress::warn(format_args!("after the host's sleep: {}", refusal.message));
                }
            });
        }
    }
}
