//! Whether to use KVM. A `/dev/kvm` that opens is no proof that a guest runs under it.

use std::fs::File;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::launch;
use crate::config::Accel;
use crate::process::{Error, interrupted};
use crate::progress;

/// True for KVM. Only a throwaway jail falls back to emulation unasked.
pub fn choose(asked: Accel, throwaway: bool, kernel: &Path, owner: (u32, u32)) -> Result<bool> {
    static TRIED: OnceLock<Result<(), String>> = OnceLock::new();
    if asked == Accel::Tcg {
        return Ok(false);
    }
    let first = TRIED.get().is_none();
    let Err(why) = TRIED.get_or_init(|| try_kvm(kernel, owner).map_err(|error| format!("{error:#}"))) else {
        return Ok(true);
    };
    if interrupted() {
        return Err(Error::Interrupted.into());
    }
    ensure!(asked == Accel::Auto, "KVM was asked for and does not work: {why}");
    ensure!(
        throwaway,
        "KVM does not work: {why}. Emulation is slow and is no security boundary; \
         to accept that, put `accel: tcg` in the config"
    );
    if first {
        progress::warn(format_args!("falling back to software emulation, because KVM does not work: {why}"));
    }
    Ok(false)
}

/// Boots the kernel with no disk. One that gets as far as missing its root has really run.
pub fn try_kvm(kernel: &Path, owner: (u32, u32)) -> Result<()> {
    ensure!(Path::new("/dev/kvm").exists(), "there is no /dev/kvm; enable virtualization on this host");
    let mut qemu = launch::unprivileged(owner, true)?;
    let kernel = format!("/proc/self/fd/{}", qemu.inherit(File::open(kernel)?));
    let options = "-machine q35 -accel kvm -cpu host -m 512 -no-reboot -serial stdio -kernel";
    let qemu = qemu.args(options.split(' ')).args([&kernel, "-append", "console=ttyS0 quiet panic=-1"]);
    match qemu.output(Duration::from_secs(15)) {
        Ok(ran) if ran.stdout.contains("Unable to mount root fs") => Ok(()),
        Ok(ran) if ran.stderr.contains("Permission denied") => {
            bail!(
                "uid {} may not open /dev/kvm; give the device to the kvm group, and join that group",
                owner.0
            )
        }
        Ok(ran) => bail!("a test kernel did not run under it ({})", crate::text::tail(&ran.stderr, 1)),
        Err(Error::TimedOut { .. }) => bail!("a test kernel hung under it"),
        Err(error) => Err(error.into()),
    }
}
