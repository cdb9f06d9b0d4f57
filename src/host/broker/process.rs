//! What the broker's process leaves in the state directory, so that commands can find and judge it.

use std::fs::{File, Metadata, TryLockError};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::config;
use crate::config::{Config, SHARE_RECORD};
use crate::host::tree::FileId;
use crate::util::files;
use crate::util::process::{Daemon, wait_until};

pub const PROXY_VARIABLES: [&str; 6] = [
    "HTTPS_PROXY",
    "https_proxy",
    "HTTP_PROXY",
    "http_proxy",
    "NO_PROXY",
    "no_proxy",
];
const LOCK: &str = "broker.lock";
const START_INFO_FILE: &str = "broker-process.json";

#[derive(PartialEq, Serialize, Deserialize)]
struct StartInfo {
    version: u32,
    /// The names in its certificate.
    names: Vec<String>,
    /// A hash of what it uses besides the config. The config's own hash is public, so it cannot cover the key.
    #[serde(default)]
    inputs: String,
}

impl StartInfo {
    fn now(config: &Config, names: &[String]) -> Self {
        let key = config
            .broker
            .api_key_file
            .as_deref()
            .and_then(|path| config::read_secret(path).ok());
        let inputs = json!([key, PROXY_VARIABLES.map(|name| std::env::var(name).ok())]);
        Self {
            version: 1,
            names: names.to_vec(),
            inputs: files::digest(inputs.to_string().as_bytes()),
        }
    }
}

/// Whether it runs in the background or in the foreground.
pub fn daemon(state: &Path) -> Daemon {
    Daemon::new(state, "broker-process")
}

pub fn is_serving(state: &Path) -> bool {
    files::is_locked(&state.join(LOCK))
}

/// Whether a broker that started now would have the running one's names, key and proxy.
pub fn was_started_with(config: &Config, names: &[String]) -> bool {
    files::read_versioned(&config.state_dir().join(START_INFO_FILE), 1)
        .ok()
        .flatten()
        == Some(StartInfo::now(config, names))
}

pub(super) fn save_start_info(config: &Config, names: &[String]) -> Result<()> {
    // Only a bring-up can change which machine is the instance's.
    let machine = config::applied_in(&config.root)
        .ok()
        .flatten()
        .filter(|_| config.state_dir().join(SHARE_RECORD).exists());
    let (name, backend) = machine.map_or((config.name.clone(), config.backend), |applied| {
        (applied.name, applied.backend)
    });
    config::record_applied(&Config {
        name,
        backend,
        ..config.clone()
    })?;
    files::write_synced(
        &config.state_dir().join(START_INFO_FILE),
        &serde_json::to_vec(&StartInfo::now(config, names))?,
    )
}

/// Whether the lock that [`try_lock`] gave is still the one in this directory.
pub(super) fn is_lock_in_place(lock: &File, state: &Path) -> bool {
    let id = |found: std::io::Result<Metadata>| found.map(|found| FileId::of(&found)).ok();
    id(lock.metadata()) == id(state.join(LOCK).metadata())
}

/// Whoever holds the returned file owns the revocations and the audit log. `None` if a broker still does.
pub(super) fn try_lock(state: &Path, timeout: Duration) -> Result<Option<File>> {
    files::private_dir(state)?;
    let path = state.join(LOCK);
    let file = File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
    let taken = wait_until(timeout, || match file.try_lock() {
        Err(TryLockError::WouldBlock) => Ok(false),
        locked => locked
            .map(|()| true)
            .with_context(|| format!("cannot lock {}", path.display())),
    })?;
    Ok(taken.then_some(file))
}
