//! The files in the state directory that let other commands find the broker's process, and tell
//! whether the process needs a restart.

use std::fs::{File, Metadata, TryLockError};
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::config;
use crate::config::{SHARE_RECORD, UncheckedConfig};
use crate::host::tree::FileId;
use crate::util::process::{Daemon, wait_until};
use crate::util::{crypto, files};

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

/// The size and modification time of `lever`. An upgrade changes them, so the next bring-up
/// restarts the broker.
static BUILD: LazyLock<Option<(u64, SystemTime)>> = LazyLock::new(|| {
    let program = std::env::current_exe().ok()?.metadata().ok()?;
    Some((program.len(), program.modified().ok()?))
});

/// What the running broker was started with, apart from its config.
#[derive(PartialEq, Serialize, Deserialize)]
struct StartInfo {
    version: u32,
    /// The extra names in the broker's server certificate.
    names: Vec<String>,
    /// A hash of the API key, the proxy variables and [`BUILD`]. The config hash cannot cover the
    /// key, because `GET /epoch` shows that hash without authentication.
    #[serde(default)]
    inputs: String,
}

impl StartInfo {
    fn now(config: &UncheckedConfig, names: &[String]) -> Self {
        let key = config
            .broker
            .api_key_file
            .as_deref()
            .and_then(|path| config::read_secret(path).ok());
        let proxy = PROXY_VARIABLES.map(|name| std::env::var(name).ok());
        let inputs = json!([key, proxy, *BUILD]);
        Self {
            version: 1,
            names: names.to_vec(),
            inputs: crypto::digest(inputs.to_string().as_bytes()),
        }
    }
}

/// A handle to the broker's process, whether the broker runs in the background or the foreground.
pub fn daemon(state: &Path) -> Daemon {
    Daemon::new(state, "broker-process")
}

pub fn is_serving(state: &Path) -> bool {
    files::is_locked(&state.join(LOCK))
}

/// Whether the running broker has the certificate names, API key and proxy variables that a broker
/// started now would have.
pub fn was_started_with(config: &UncheckedConfig, names: &[String]) -> bool {
    files::read_versioned(&config.state_dir().join(START_INFO_FILE), 1)
        .ok()
        .flatten()
        == Some(StartInfo::now(config, names))
}

/// Records `config` as the applied config, and saves what [`was_started_with`] compares.
pub(super) fn save_start_info(config: &UncheckedConfig, names: &[String]) -> Result<()> {
    // Keep the applied name and backend if a VM exists. Only bringing the instance up may change
    // which VM belongs to the instance.
    let machine = config::applied_in(&config.root)
        .ok()
        .flatten()
        .filter(|_| config.state_dir().join(SHARE_RECORD).exists());
    let (name, backend) = machine.map_or((config.name.clone(), config.backend), |applied| {
        (applied.name, applied.backend)
    });
    config::record_applied(&UncheckedConfig {
        name,
        backend,
        ..config.clone()
    })?;
    files::write_synced(
        &config.state_dir().join(START_INFO_FILE),
        &serde_json::to_vec(&StartInfo::now(config, names))?,
    )
}

/// Whether the file that [`try_lock`] returned is still the lock file in `state`. It is not if the
/// directory was moved or deleted.
pub(super) fn is_lock_in_place(lock: &File, state: &Path) -> bool {
    let id = |found: std::io::Result<Metadata>| found.map(|found| FileId::of(&found)).ok();
    id(lock.metadata()) == id(state.join(LOCK).metadata())
}

/// Takes the broker's lock, or returns `None` if another process still holds the lock after
/// `timeout`. Only the holder may write the ledger and the audit log.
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

/// Changes when `lever` is upgraded.
pub fn build_id() -> String {
    crypto::digest(json!(*BUILD).to_string().as_bytes())
}
