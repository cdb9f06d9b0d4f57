//! Lever's own Debian 13 guest, built with mmdebstrap.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::cache::{self, Entry, Listed};
use crate::process::{Cmd, require};
use crate::{guest, progress};

pub const DISK: &str = "base.qcow2";
pub const KERNEL: &str = "kernel";
pub const INITRD: &str = "initrd";
pub const DISK_MIB: u64 = 2048;

/// The programs that a build runs, and how to get each.
pub const TOOLS: [(&str, &str); 4] = [
    ("mmdebstrap", "install the packages mmdebstrap and debian-archive-keyring"),
    ("fakeroot", "install the package fakeroot"),
    ("mke2fs", "install the package e2fsprogs"),
    ("qemu-img", "install the package qemu-utils"),
];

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
    let tools = TOOLS.iter().map(|(tool, fix)| require(tool, fix)).collect::<Result<Vec<PathBuf>, _>>()?;
    let [mmdebstrap, fakeroot, _, qemu_img] = &tools[..] else { unreachable!("one path for each tool") };
    let scratch = tempfile::tempdir_in(into)?;
    let work = scratch.path();
    let free = crate::store::free_mib(work)? >> 10;
    ensure!(
        free >= 3,
        "building the image takes 3 GiB, and the disk that holds {} has {free}; free some space",
        into.display()
    );
    fs::write(work.join("setup.sh"), setup())?;

    progress::step("Building the guest image, once; this downloads Debian and takes a few minutes", || {
        let bootstrap = Cmd::new(mmdebstrap).args(OPTIONS).arg(packages()).args(["trixie", "root.tar"]);
        let bootstrap = bootstrap.pass_env(&["http_proxy", "https_proxy", "no_proxy", "TMPDIR"]).dir(work);
        bootstrap.run(Duration::from_secs(3600)).context(
            "cannot build the guest image. It needs Debian's mirror and 3 GiB of space; without root it also \
             needs user namespaces, the package uidmap and a range in /etc/subuid",
        )?;
        let minutes = Duration::from_secs(900);
        let size = format!("{DISK_MIB}M");
        Cmd::new(fakeroot).args(["sh", "-c", MAKE_DISK, "sh", &size]).dir(work).run(minutes)?;
        Cmd::new(qemu_img)
            .args(["convert", "-f", "raw", "-O", "qcow2", "disk.raw", DISK])
            .dir(work)
            .run(minutes)?;
        [DISK, KERNEL, INITRD].iter().try_for_each(|name| Ok(fs::rename(work.join(name), into.join(name))?))
    })
}
