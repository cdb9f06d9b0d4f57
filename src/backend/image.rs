//! Lever's own Debian 13 guest, built with mmdebstrap.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::cache::{self, Entry, Listed};
use crate::process::{Cmd, Error, require};
use crate::{guest, progress, store};

pub const DISK: &str = "base.qcow2";
pub const KERNEL: &str = "kernel";
pub const INITRD: &str = "initrd";
pub const DISK_MIB: u64 = 2048;

/// The programs that a build runs, and how to get each.
const TOOLS: [(&str, &str); 4] = [
    ("mmdebstrap", "install the packages mmdebstrap and debian-archive-keyring"),
    ("fakeroot", "install the package fakeroot"),
    ("mke2fs", "install the package e2fsprogs"),
    QEMU_IMG,
];
const QEMU_IMG: (&str, &str) = ("qemu-img", "install the package qemu-utils");

const BOOT_PACKAGES: &str = "e2fsprogs initramfs-tools kmod linux-image-amd64 openssh-server procps \
                             systemd-resolved systemd-sysv udev zstd";
const LIMA_PACKAGES: &str = "cloud-init netplan.io rsync sudo";
const OPTIONS: [&str; 8] = [
    "--mode=unshare",
    "--variant=minbase",
    "--architectures=amd64",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-exclude=/usr/share/man/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    "--customize-hook=upload setup.sh /setup.sh",
    "--customize-hook=chroot \"$1\" sh /setup.sh && rm \"$1/setup.sh\"",
];
/// fakeroot lets an ordinary user keep the archive's owners and modes.
const MAKE_DISK: &str = "set -e; mkdir root; tar --numeric-owner -xpf root.tar -C root; rm root.tar
mv root/boot/lever-kernel kernel; mv root/boot/lever-initrd initrd
mke2fs -q -t ext4 -E lazy_itable_init=0,root_owner=0:0 -d root disk.raw \"$1\"";

/// What the image's kernel needs under any backend. An emulated processor does not speculate, so
/// the defences against that would only cost time. A link that is renamed while
/// systemd-networkd starts can stay unconfigured.
pub fn kernel_args(kvm: bool) -> String {
    let mitigations = if kvm { "" } else { " mitigations=off" };
    format!(
        "root=/dev/vda rw console=ttyS0 quiet cryptomgr.notests no_timer_check net.ifnames=0{mitigations}"
    )
}

/// Where the image that this version of Lever would build belongs.
pub fn entry() -> Result<Entry> {
    let recipe = [&packages(), &OPTIONS.join(" "), &setup(), MAKE_DISK, &DISK_MIB.to_string()];
    Entry::image(&recipe.join("\n"))
}

/// The image, built now unless it is in the cache.
pub fn ensure() -> Result<Entry> {
    let entry = entry()?;
    entry.ensure(None, build)?;
    Ok(entry)
}

pub fn rebuild() -> Result<Entry> {
    let entry = entry()?;
    entry.rebuild(build)?;
    Ok(entry)
}

/// Removes the images that this version would not build and the snapshots of those, or everything.
/// Instances hold their own link to the image that they were made from.
pub fn prune(everything: bool) -> Result<Vec<Listed>> {
    let current = entry()?;
    let identity = current.identity().ok();
    let wanted = |one: &Listed| one.path == current.dir() || (identity.is_some() && one.parent == identity);
    let stale: Vec<_> = cache::list()?.into_iter().filter(|one| everything || !wanted(one)).collect();
    stale.iter().try_for_each(|one| one.entry().remove())?;
    Ok(stale)
}

pub fn qemu_img() -> Result<PathBuf> {
    Ok(require(QEMU_IMG.0, QEMU_IMG.1)?)
}

/// Fails, with each fix, unless this user has what a build runs.
pub fn require_tools() -> Result<()> {
    let me = nix::unistd::geteuid();
    let tools = TOOLS.iter().chain((!me.is_root()).then_some(&("newuidmap", "install the package uidmap")));
    let mut faults: Vec<_> =
        tools.filter_map(|(tool, fix)| Some(require(tool, fix).err()?.to_string())).collect();
    let name = nix::unistd::User::from_uid(me).ok().flatten().map_or(me.to_string(), |user| user.name);
    let has_range = |file| {
        let owners = [name.clone(), me.to_string()];
        let is_own = |line: &str| owners.iter().any(|owner| line.split(':').next() == Some(owner));
        fs::read_to_string(file).is_ok_and(|ranges| ranges.lines().any(is_own))
    };
    if !me.is_root() && !["/etc/subuid", "/etc/subgid"].into_iter().all(has_range) {
        faults.push(format!(
            "{name} has no range in /etc/subuid and /etc/subgid; as root, give a free one: \
             usermod --add-subuids 1000000-1065535 --add-subgids 1000000-1065535 {name}"
        ));
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

fn packages() -> String {
    format!("--include={} {BOOT_PACKAGES} {LIMA_PACKAGES}", guest::PACKAGES)
}

fn setup() -> String {
    format!("set -e\n{}{}", guest::provision(), guest::IMAGE)
}

fn build(into: &Path) -> Result<()> {
    ensure!(
        cfg!(all(target_os = "linux", target_arch = "x86_64")),
        "Lever's own image is for Linux on x86_64; on macOS, Lima and OrbStack bring their own"
    );
    require_tools()?;
    let scratch = tempfile::tempdir_in(into)?;
    let work = scratch.path();
    // mmdebstrap unpacks in the temporary directory.
    for (dir, needed) in [(into.to_owned(), 3), (std::env::temp_dir(), 1)] {
        let free = store::free_mib(&dir)? >> 10;
        ensure!(
            free >= needed,
            "building the image takes {needed} GiB in {}, which has {free}; free some space, or set \
             XDG_CACHE_HOME or TMPDIR to another place",
            dir.display()
        );
    }
    let label = "Building the guest image, once; this downloads Debian and takes a few minutes";
    // Asked now, since removing `scratch` frees the space.
    progress::step(label, || make(work)).map_err(|error| store::blame_full_disk(work, error))?;
    [DISK, KERNEL, INITRD].iter().try_for_each(|name| Ok(fs::rename(work.join(name), into.join(name))?))
}

fn make(work: &Path) -> Result<()> {
    fs::write(work.join("setup.sh"), setup())?;
    let bootstrap = Cmd::new("mmdebstrap").args(OPTIONS).arg(packages()).args(["trixie", "root.tar"]);
    // Without root, mmdebstrap works there under other uids.
    let temporary = tempfile::Builder::new().prefix("lever-image-").tempdir()?.keep();
    fs::set_permissions(&temporary, fs::Permissions::from_mode(0o1777))?;
    let bootstrap = bootstrap.env("TMPDIR", &temporary).pass_env(&["http_proxy", "https_proxy", "no_proxy"]);
    let built = bootstrap.dir(work).run(Duration::from_secs(3600));
    tidy(&temporary);
    match built {
        Err(error @ Error::Interrupted) => return Err(error.into()),
        built => built.context(
            "cannot build the guest image. It needs Debian's mirror, and without root also user namespaces",
        )?,
    };
    let (minutes, size) = (Duration::from_secs(900), format!("{DISK_MIB}M"));
    Cmd::new("fakeroot").args(["sh", "-c", MAKE_DISK, "sh", &size]).dir(work).run(minutes)?;
    let convert = Cmd::new(qemu_img()?).args(["convert", "-f", "raw", "-O", "qcow2", "disk.raw", DISK]);
    Ok(convert.dir(work).run(minutes).map(drop)?)
}

/// An interrupted mmdebstrap leaves its keyring. A root that it leaves may have the host's `/dev` and
/// `/sys` mounted in it, so that is not removed here.
fn tidy(temporary: &Path) {
    for entry in fs::read_dir(temporary).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with("mmdebstrap.gpghome") {
            let _ = store::remove_dir(&entry.path());
        }
    }
    if fs::remove_dir(temporary).is_err() {
        let dir = crate::text::shell_word(&temporary.to_string_lossy());
        progress::warn(format_args!(
            "mmdebstrap left files behind; as root, run: rm -r --one-file-system {dir}"
        ));
    }
}
