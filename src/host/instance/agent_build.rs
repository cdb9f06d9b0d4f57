//! Finding the Linux build of `lever-agent`. A Mac cannot compile that, so on a Mac it is built in a
//! temporary VM.

use std::fs;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cap_std::fs::OpenOptions;
use serde_json::json;

use super::cleanup::CleanupProcess;
use super::{Jail, cleanup};
use crate::config;
use crate::config::{BackendKind, yaml};
use crate::host::backend;
use crate::host::backend::cache::CacheEntry;
use crate::host::backend::{BootOptions, Machine};
use crate::host::tree::Tree;
use crate::util::{crypto, files, progress};

/// The source of this build. It is embedded so that `lever` and `lever-agent` are always the same
/// version, even if `lever` has been copied away from its source.
const SOURCE: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/source.rs"));
const SCRIPT: &str = include_str!("../../guest/setup/agent-build.sh");
const PROGRAM: &str = "lever-agent";
const LIMIT: Duration = Duration::from_secs(2 * 3600);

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

/// The VM has no firewall, so it gets nothing from the host except Lever's source.
fn build(backend: BackendKind, into: &Path) -> Result<()> {
    progress::say("Building lever-agent for Linux, once, in a machine that is then removed");
    let dir = cleanup::temporary_dir()?;
    let _cleanup = CleanupProcess::spawn(&dir)?;
    let tree = dir.join("source");
    for (name, text) in SOURCE {
        let path = tree.join(name);
        files::private_dir(path.parent().expect("the path is inside the tree"))?;
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
    }
    config::give_to_unprivileged_owner(&tree)?;
    // With this directory present, Lima uses it as its home, and ignores the user's global config.
    files::private_dir(&dir.join(config::STATE_DIR).join("lima"))?;
    let cpus = std::thread::available_parallelism().map_or(2, |count| count.get().min(4));
    let name = format!("build-{}", crypto::random_hex::<3>());
    let instance =
        json!({"name": name, "backend": backend, "tree": "source", "cpus": cpus, "memory": "4GiB"});
    files::write_synced(
        &dir.join(config::FILE_NAME),
        yaml::to_string(&instance)?.as_bytes(),
    )?;

    let jail = Jail::open(&config::load(Some(&dir))?, BootOptions::temporary())?;
    jail.backend.start()?;
    let label = "Compiling lever-agent; this downloads Rust and takes a few minutes";
    progress::step(label, || {
        Ok::<_, anyhow::Error>(jail.root_shell(SCRIPT, false)?.run(LIMIT)?)
    })?;
    let built = Tree::open(&tree)?.open_file(PROGRAM.as_ref(), OpenOptions::new().read(true));
    let mut saved = fs::File::options()
        .write(true)
        .create_new(true)
        .mode(0o755)
        .open(into.join(PROGRAM))?;
    std::io::copy(&mut built.context("the build left no program")?, &mut saved)
        .context("cannot save the program")?;
    Ok(())
}
