//! Builds and caches Lever's own Debian 13 guest image.

mod bootstrap;
pub mod ready;

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

pub use self::bootstrap::{Sudo, require_rootless};
use super::cache::{CacheEntry, Listed};
use super::{arch, cache};
use crate::host::backend::packages;
use crate::host::instance::setup;
use crate::host::programs;
use crate::host::programs::find;
use crate::util::{files, progress};

pub const DISK: &str = "base.qcow2";
pub const KERNEL: &str = "kernel";
pub const INITRD: &str = "initrd";
pub const DISK_MIB: u64 = 2048;

const LABEL: &str = "Building the guest image, once; this downloads Debian and takes a few minutes";

/// The programs that an image build runs, directly or through mmdebstrap.
const TOOLS: [&str; 9] = [
    "mmdebstrap",
    "perl",
    "apt-get",
    "dpkg",
    "tar",
    "mount",
    "fakeroot",
    "mke2fs",
    "qemu-img",
];

const BOOT_PACKAGES: &str = "git openssh-server procps systemd-resolved systemd-sysv udev zstd";
const LIMA_PACKAGES: &str = "cloud-init netplan.io rsync sudo";
const CUSTOMIZATION: [&str; 6] = [
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-exclude=/usr/share/man/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    // The image has its own initramfs, so Debian's need not be built.
    "--dpkgopt=path-exclude=/etc/kernel/postinst.d/initramfs-tools",
    "--customize-hook=upload setup.sh /setup.sh",
    "--customize-hook=chroot \"$1\" sh /setup.sh && rm \"$1/setup.sh\"",
];
/// Turns `root.tar` into an ext4 disk. It runs under fakeroot, so that an ordinary user can keep
/// the archive's owners and modes.
const MAKE_DISK: &str = "set -e; mkdir root; tar --numeric-owner -xpf root.tar -C root; rm root.tar
mv root/boot/lever-kernel kernel; mv root/boot/lever-initrd initrd
mke2fs -q -t ext4 -E lazy_itable_init=0,root_owner=0:0 -d root disk.raw \"$1\"";

/// Turns off kernel features that are slow to emulate, and on which no guarantee depends. Random
/// addresses cost the most, because QEMU translates a program again at each new address.
const SLOW_UNDER_EMULATION: &str = "norandmaps randomize_kstack_offset=off init_on_alloc=0 \
                                    transparent_hugepage=never audit=0 psi=0 nowatchdog";

/// What runs a guest's kernel, as far as the kernel's arguments depend on it.
#[derive(Clone, Copy)]
pub enum KernelHost {
    Hypervisor,
    Emulator,
    /// An emulator, for a machine that is removed when the command ends.
    TemporaryEmulator,
}

/// Returns the kernel arguments that the image needs under any backend.
///
/// `net.ifnames=0`: an interface that is renamed while systemd-networkd starts can stay
/// unconfigured. `lsm` leaves out the security modules for which the image has no policy.
///
/// Under emulation, `mitigations=off`: an emulated CPU does not execute speculatively, so the
/// mitigations would only cost time. Also `panic=1`: on a busy host the emulator occasionally
/// crashes a booting kernel, which then reboots.
///
/// A temporary machine under emulation also goes without [`SLOW_UNDER_EMULATION`].
pub fn kernel_args(host: KernelHost) -> String {
    let emulated = match host {
        KernelHost::Hypervisor => String::new(),
        KernelHost::Emulator => " mitigations=off panic=1".to_owned(),
        KernelHost::TemporaryEmulator => format!(" mitigations=off panic=1 {SLOW_UNDER_EMULATION}"),
    };
    let console = arch::HOST.console;
    // On a busy host a healthy service may exceed systemd's default timeouts.
    let timeouts = "systemd.default_timeout_start_sec=900 systemd.service_watchdogs=0";
    format!(
        "root=/dev/vda rw {console} quiet cryptomgr.notests no_timer_check net.ifnames=0 \
         lsm=landlock,lockdown,yama,apparmor {timeouts}{emulated}"
    )
}

/// Returns the cache entry for the image that this version of Lever builds. The entry may not exist
/// yet.
pub fn entry() -> Result<CacheEntry> {
    let recipe = [
        &packages(),
        &options().join(" "),
        &setup_script(),
        MAKE_DISK,
        &DISK_MIB.to_string(),
    ];
    CacheEntry::image(&recipe.join("\n"))
}

/// Returns the image, and builds it first if it is not in the cache.
pub fn ensure() -> Result<CacheEntry> {
    ensure_with(Sudo::Never)
}

pub fn ensure_with(sudo: Sudo) -> Result<CacheEntry> {
    let entry = entry()?;
    entry.ensure(None, |into| build(into, sudo))?;
    Ok(entry)
}

pub fn rebuild(sudo: Sudo) -> Result<CacheEntry> {
    let entry = entry()?;
    entry.rebuild(|into| build(into, sudo))?;
    Ok(entry)
}

/// Removes every cache entry except the current images, their snapshots and `agent`, which is this
/// version's build of `lever-agent`. With `everything`, removes those too. Instances are
/// unaffected, because each has its own link to its image.
pub fn prune(everything: bool, agent: &CacheEntry) -> Result<Vec<Listed>> {
    let (current, ready) = (entry()?, ready::entry()?);
    let identity = current.identity().ok();
    let wanted = |listed: &Listed| {
        [current.dir(), ready.dir(), agent.dir()].contains(&&*listed.path)
            || (identity.is_some() && listed.parent == identity)
    };
    let stale: Vec<_> = cache::list()?
        .into_iter()
        .filter(|listed| everything || !wanted(listed))
        .collect();
    stale
        .iter()
        .try_for_each(|listed| listed.entry().remove())?;
    Ok(stale)
}

/// Fails unless the host has the programs that a build runs. The error names the packages to
/// install.
pub fn require_tools() -> Result<()> {
    // apt 3 and later check signatures with sqv. Earlier versions use gpgv.
    let verifier = find("sqv").is_none().then_some("gpgv");
    packages::require_all(&Vec::from_iter(TOOLS.into_iter().chain(verifier)))
}

fn options() -> Vec<String> {
    let base = format!(
        "--mode=unshare --variant=minbase --architectures={}",
        arch::HOST.debian
    );
    base.split(' ')
        .chain(CUSTOMIZATION)
        .map(str::to_owned)
        .collect()
}

fn packages() -> String {
    let kernel = format!(
        "e2fsprogs initramfs-tools kmod linux-image-{}",
        arch::HOST.debian
    );
    format!(
        "--include={} {kernel} {BOOT_PACKAGES} {LIMA_PACKAGES}",
        setup::PACKAGES
    )
}

fn setup_script() -> String {
    format!("set -e\n{}{}", setup::provision(), setup::IMAGE)
}

fn build(into: &Path, sudo: Sudo) -> Result<()> {
    ensure!(
        cfg!(target_os = "linux"),
        "Lever's own image is for Linux; on macOS, Lima and OrbStack bring their own"
    );
    arch::require_supported()?;
    require_tools()?;
    let scratch = tempfile::tempdir_in(into)?;
    let work = scratch.path();
    require_space(into, 3, 1)?;
    // Check for a full disk now, because dropping `scratch` frees the space.
    make_disk(work, sudo).map_err(|error| files::explain_full_disk(work, error))?;
    [DISK, KERNEL, INITRD]
        .iter()
        .try_for_each(|name| Ok(fs::rename(work.join(name), into.join(name))?))
}

fn require_space(into: &Path, gib: u64, temporary_gib: u64) -> Result<()> {
    // mmdebstrap unpacks in the system's temporary directory, so check the space there too.
    for (dir, needed) in [
        (into.to_owned(), gib),
        (std::env::temp_dir(), temporary_gib),
    ] {
        let free = files::free_mib(&dir)? >> 10;
        ensure!(
            free >= needed,
            "building the image takes {needed} GiB in {}, which has {free}; free some space, or set \
             XDG_CACHE_HOME or TMPDIR to another place",
            dir.display()
        );
    }
    Ok(())
}

fn make_disk(work: &Path, sudo: Sudo) -> Result<()> {
    fs::write(work.join("setup.sh"), setup_script())?;
    bootstrap::root_archive(LABEL, work, [options(), vec![packages()]].concat(), sudo)?;
    let (limit, size) = (Duration::from_secs(3600), format!("{DISK_MIB}M"));
    progress::with_spinner("Making the image's disk", || {
        programs::command("fakeroot")
            .args(["sh", "-c", MAKE_DISK, "sh", &size])
            .dir(work)
            .run(limit)?;
        let convert = programs::command("qemu-img")
            .args(["convert", "-f", "raw", "-O", "qcow2", "disk.raw", DISK]);
        Ok(convert.dir(work).run(limit).map(drop)?)
    })
}
