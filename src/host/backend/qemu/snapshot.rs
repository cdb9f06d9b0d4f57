//! Starts a VM from a boot snapshot: the saved memory and disk of a guest that has already booted.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::launch::{Attached, DISK, Hardware, Vm};
use super::ssh;
use crate::config::Resources;
use crate::host::backend::SnapshotScripts;
use crate::host::backend::cache::CacheEntry;
use crate::util::process::{STALL_LIMIT, interrupted, wait_until};
use crate::util::{files, progress};

const MEMORY: &str = "memory";
/// The marker file for a snapshot that failed to restore even when it was new.
const UNUSABLE: &str = "unusable";
const LIMIT: Duration = Duration::from_secs(3600);

/// Runs in the guest before the snapshot.
const PREPARE_GUEST: &str = "systemctl is-system-running --wait >/dev/null || true";

/// Everything that determines a snapshot's contents.
pub struct Recipe<'a> {
    pub image: &'a CacheEntry,
    pub version: String,
    pub resources: Resources,
    pub hardware: Hardware,
    pub scripts: &'a SnapshotScripts,
}

/// Restores the snapshot for `recipe`, and takes it first if it is missing or no longer restores.
/// If a new snapshot does not restore either, boots the guest normally.
pub fn start(
    vm: &Vm,
    attached: Attached,
    recipe: &Recipe,
    new_disk: impl Fn() -> Result<()>,
) -> Result<()> {
    let Recipe {
        image,
        version,
        resources,
        hardware,
        scripts,
    } = recipe;
    let scripts = (env!("CARGO_PKG_VERSION"), PREPARE_GUEST, &scripts.keyed);
    let host = (
        version,
        cpu_identity(&fs::read_to_string("/proc/cpuinfo").unwrap_or_default()),
    );
    let key = (
        image.identity()?,
        host,
        resources.disk_mib,
        hardware,
        hardware.options(),
        scripts,
        attached.ready_image.map(|image| &image.id),
    );
    let entry = CacheEntry::snapshot(&serde_json::to_string(&key)?)?;
    let unusable = entry.dir().join(UNUSABLE);

    let restore = || {
        let label = "Booting the guest to take a snapshot, once";
        entry.ensure(Some(image), |into| {
            progress::step(label, || take_snapshot(vm, attached, recipe, into))
        })?;
        std::io::copy(
            &mut File::open(entry.dir().join(DISK))?,
            &mut File::create(vm.path(DISK))?,
        )
        .context("cannot copy the snapshot's disk")?;
        let memory = File::open(entry.dir().join(MEMORY))?;
        progress::step("Starting the jail", || {
            vm.boot(*hardware, attached, Some(memory))
        })
    };
    let mut may_be_stale = entry.matches_manifest();
    while !unusable.exists() {
        let error = match restore() {
            Err(error) if !interrupted() && !files::is_full(vm.dir()) => error,
            restored => return restored,
        };
        vm.process.stop(Duration::ZERO)?;
        new_disk()?;
        if !std::mem::take(&mut may_be_stale) {
            progress::warn(format_args!(
                "a boot snapshot does not work here, so Lever boots without one: {error:#}"
            ));
            break;
        }
        progress::warn(format_args!("the boot snapshot is made again: {error:#}"));
        entry.remove()?;
    }
    progress::step("Booting the guest", || vm.boot(*hardware, attached, None))?;
    if entry.matches_manifest() {
        files::write_synced(&unusable, b"")?;
    }
    Ok(())
}

/// Returns the lines of `/proc/cpuinfo` that identify the CPU's model and features. They are part
/// of the cache key, because a cache can move between hosts, and a guest crashes if it is restored
/// on a CPU that lacks an instruction it has detected.
fn cpu_identity(cpuinfo: &str) -> BTreeSet<String> {
    let x86 = ["vendor_id", "cpu family", "model", "stepping", "flags"];
    let arm = [
        "CPU implementer",
        "CPU variant",
        "CPU part",
        "CPU revision",
        "Features",
    ];
    let identifies_model = |line: &&str| {
        line.split_once(':')
            .is_some_and(|(key, _)| x86.contains(&key.trim()) || arm.contains(&key.trim()))
    };
    cpuinfo
        .lines()
        .filter(identifies_model)
        .map(str::to_owned)
        .collect()
}

/// Boots a guest and saves its memory and disk in `into`. The snapshot holds nothing private: this
/// boot's SSH keys are never used again, and the tree is not mounted.
fn take_snapshot(vm: &Vm, attached: Attached, recipe: &Recipe, into: &Path) -> Result<()> {
    vm.boot(recipe.hardware, attached, None)?;
    let SnapshotScripts {
        keyed,
        unkeyed,
        unkeyed_stdin,
    } = recipe.scripts;
    ssh::shell(
        vm.dir(),
        &format!("set -e\n{PREPARE_GUEST}\n{keyed}"),
        false,
    )?
    .run(LIMIT)?;
    ssh::shell(vm.dir(), &format!("set -e\n{unkeyed}\nsync"), false)?
        .input(*unkeyed_stdin)
        .run(LIMIT)?;
    ssh::close_connection(vm.dir())?;

    let mut monitor = vm.monitor()?;
    let (mut ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(LIMIT))?;
    monitor.execute("stop", json!({}))?;
    monitor.execute(
        "migrate-set-parameters",
        json!({"max-bandwidth": 1_u64 << 40}),
    )?;
    monitor.execute_with("getfd", json!({"fdname": MEMORY}), &[theirs.as_raw_fd()])?;
    drop(theirs);
    monitor.execute("migrate", json!({"uri": format!("fd:{MEMORY}")}))?;
    std::io::copy(&mut ours, &mut File::create(into.join(MEMORY))?)
        .context("cannot save the guest's memory")?;
    if !wait_until(LIMIT, || {
        Ok::<_, anyhow::Error>(monitor.status()? == "postmigrate")
    })? {
        bail!(
            "QEMU did not finish the snapshot: {}",
            monitor.execute("query-migrate", json!({}))?
        );
    }
    vm.process.stop(STALL_LIMIT)?;
    fs::copy(vm.path(DISK), into.join(DISK)).context("cannot save the guest's disk")?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::cpu_identity;

    #[test]
    fn a_processor_is_known_by_its_model_and_features_and_not_by_its_speed() {
        let x86 = "processor\t: 0\nmodel\t\t: 85\ncpu MHz\t\t: 1995.3\nflags\t\t: fpu avx2\n";
        assert_eq!(
            cpu_identity(x86),
            cpu_identity(&(x86.replace("1995.3", "800.0") + &x86.replace(": 0", ": 1")))
        );
        assert_ne!(cpu_identity(x86), cpu_identity(&x86.replace("85", "106")));
        assert_ne!(cpu_identity(x86), cpu_identity(&x86.replace(" avx2", "")));
        assert_ne!(
            cpu_identity("CPU part\t: 0xd0c"),
            cpu_identity("CPU part\t: 0xd40")
        );
    }
}
