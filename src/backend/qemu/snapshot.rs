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
use crate::backend::Throwaway;
use crate::backend::cache::Entry;
use crate::config::Resources;
use crate::process::{interrupted, wait_until};
use crate::{progress, store};

const MEMORY: &str = "memory";
const LIMIT: Duration = Duration::from_secs(600);

/// An emulator translates a program anew at each new address. Fixed addresses make a throwaway
/// guest a quarter quicker, and no guarantee rests on their being random.
const SETTLE: &str = r#"
systemctl is-system-running --wait >/dev/null || true
[ "$(systemd-detect-virt)" != qemu ] || echo 0 >/proc/sys/kernel/randomize_va_space"#;

/// All that a snapshot depends on.
pub struct Recipe<'a> {
    pub image: &'a Entry,
    pub version: String,
    pub resources: Resources,
    pub hardware: Hardware,
    pub throwaway: &'a Throwaway,
}

/// Makes the snapshot first if it is missing, or if it does not start.
pub fn start(vm: &Vm, tree: &Path, recipe: &Recipe, new_disk: impl Fn() -> Result<()>) -> Result<()> {
    let Recipe { image, version, resources, hardware, throwaway } = recipe;
    let scripts = (env!("CARGO_PKG_VERSION"), SETTLE, &throwaway.warm_up);
    let key = (image.identity()?, version, resources.disk_mib, hardware, hardware.options(), scripts);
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
        Err(error) if !interrupted() && !store::is_full(vm.dir()) => {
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
    let Throwaway { warm_up, head_start: (head_start, input), .. } = recipe.throwaway;
    ssh::shell(vm.dir(), &format!("set -e\n{SETTLE}\n{warm_up}"), false)?.run(LIMIT)?;
    ssh::shell(vm.dir(), &format!("set -e\n{head_start}\nsync"), false)?.input(*input).run(LIMIT)?;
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
