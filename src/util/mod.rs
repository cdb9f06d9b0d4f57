//! General helpers that know nothing about jails. Code on the host and in the guest uses them.

pub mod ci_log;
pub mod crypto;
pub mod dirs;
pub mod exit;
pub mod files;
pub mod git;
pub mod path_patterns;
pub mod process;
pub mod progress;
pub mod relay;
pub mod text;

use anyhow::{Context, Result};

/// Runs `work` to completion on a new single-threaded tokio runtime.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    runtime.context("cannot start a runtime")?.block_on(work)
}
