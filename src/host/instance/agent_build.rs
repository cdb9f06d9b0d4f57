//! Finding the Linux build of `lever-agent`. A Mac cannot compile that, so on a Mac it is built in a
//! temporary VM.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::build_machine;
use crate::config::BackendKind;
use crate::host::backend;
use crate::host::backend::Machine;
use crate::host::backend::cache::CacheEntry;
use crate::util::progress;

/// The source of this build. It is embedded so that `lever` and `lever-agent` are always the same
/// version, even if `lever` has been copied away from its source.
const SOURCE: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/source.rs"));
const SCRIPT: &str = include_str!("../../guest/setup/agent-build.sh");
const PROGRAM: &str = "lever-agent";

/// Returns the program if it is beside `lever` or in the cache. Fails if it is in neither place, and
/// this backend cannot build it.
pub fn find(backend: BackendKind) -> Result<Option<PathBuf>> {
    let name = if cfg!(target_os = "linux") {
        PROGRAM
    } else {
        "lever-agent-linux"
    };
    let beside = crate::host::programs::current_exe()?.with_file_name(name);
    if beside.is_file() {
        return Ok(Some(beside));
    }
    ensure!(
        backend::open(backend, Machine::placeholder())?
            .profile()
            .has_stock_guest,
        "the guest's program {} is missing; install Lever again",
        beside.display()
    );
    let entry = cache_entry()?;
    Ok(entry.matches_manifest().then(|| entry.dir().join(PROGRAM)))
}

/// Returns the program, and builds it first if necessary. A build needs a network.
pub fn ensure(backend: BackendKind) -> Result<PathBuf> {
    if let Some(found) = find(backend)? {
        return Ok(found);
    }
    let entry = cache_entry()?;
    entry.ensure(None, |into| build(backend, into)).with_context(|| {
        format!(
            "cannot build lever-agent for the guest; to try again, run: lever image agent --backend {backend}\n\
             Or copy lever-agent-linux from a release archive of this version to the directory of `lever`"
        )
    })?;
    Ok(entry.dir().join(PROGRAM))
}

pub fn cache_entry() -> Result<CacheEntry> {
    CacheEntry::agent(&json!([std::env::consts::ARCH, SOURCE]).to_string())
}

fn build(backend: BackendKind, into: &Path) -> Result<()> {
    progress::say("Building lever-agent for Linux, once, in a machine that is then removed");
    let job = build_machine::Job {
        label: "Compiling lever-agent; this downloads Rust and takes a few minutes",
        files: SOURCE,
        script: SCRIPT,
        product: PROGRAM,
    };
    job.run(backend, into)
}
