//! Starting a throwaway jail from the memory and disk of a guest that has already booted.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::launch::{DISK, Hardware, Vm};
use super::ssh;
use crate::backend::cache::Entry;
use crate::config::Resources;
use crate::process::{interrupted, wait_until};
use crate::progress;

const MEMORY: &str = "memory";
const LIMIT: Duration = Duration::from_secs(600);

/// All that a snapshot depends on.
pub struct Recipe<'a> {
    pub image: &'a Entry,
    pub version: String,
    pub resources: Resources,
    pub hardware: Hardware,
    pub warm_up: &'a str,
}

/// Makes the snapshot first if it is missing, or if it does not start.
pub fn start(vm: &Vm, tree: &Path, recipe: &Recipe, new_disk: impl Fn() -> Result<()>) -> Result<()> {
    let Recipe { image, version, resources, hardware, warm_up } = recipe;
    let key = (image.identity()?, version, resources.disk_mib, hardware, hardware.options(), warm_up);
    let entry = Entry::snapshot(&serde_json::to_string(&key)?)?;
    let ensure = || {
        let label = "Booting the guest to take a snapshot, once";
        entry.ensure(Some(image), |into| progress::step(label, || take(vm, tree, recipe, into)))
    };
    let restore = || {
        std::io::copy(&mut File::open(entry.dir().join(DISK))?, &mut File::create(vm.path(DISK))?)
            .context("cannot copy the snapshot's disk")?;
        vm.boot(*hardware, tree, Some(File::open(entry.dir().join(MEMORY))?))
    };
    ensure()?;
    match progress::step("Starting the jail", restore) {
        Err(error) if !interrupted() => {
            progress::warn(format_args!("the boot snapshot is made again: {error:#}"));
            vm.process.stop(Duration::ZERO)?;
            entry.remove()?;
            new_disk()?;
            ensure()?;
            restore()
        }
        restored => restored,
    }
}

/// The keys of this boot are never used again, and the tree is not mounted.
fn take(vm: &Vm, tree: &Path, recipe: &Recipe, into: &Path) -> Result<()> {
    vm.boot(recipe.hardware, tree, None)?;
    let script =
        format!("set -e\nsystemctl is-system-running --wait >/dev/null || true\n{}\nsync", recipe.warm_up);
    ssh::shell(vm.dir(), &script, false)?.run(LIMIT)?;
    ssh::hang_up(vm.dir())?;

    let mut monitor = vm.monitor()?;
    let (mut ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(LIMIT))?;
    monitor.execute("stop", json!({}))?;
    monitor.execute("migrate-set-parameters", json!({"max-bandwidth": 1_u64 << 40}))?;
    monitor.execute_with("getfd", json!({"fdname": MEMORY}), &[theirs.as_raw_fd()])?;
    drop(theirs);
    monitor.execute("migrate", json!({"uri": format!("fd:{MEMORY}")}))?;
    std::io::copy(&mut ours, &mut File::create(into.join(MEMORY))?)
        .context("cannot save the guest's memory")?;
    if !wait_until(LIMIT, || Ok::<_, anyhow::Error>(monitor.status()? == "postmigrate"))? {
        bail!("QEMU did not finish the snapshot: {}", monitor.execute("query-migrate", json!({}))?);
    }
    vm.process.stop(Duration::from_secs(30))?;
    fs::copy(vm.path(DISK), into.join(DISK)).context("cannot save the guest's disk")?;
    Ok(())
}
