//! The Linux half of the Lima backend, which uses QEMU and Lever's own image.

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use anyhow::{Context, Result};

use crate::host::backend::cache::CacheEntry;
use crate::host::backend::qemu::monitor::{self, Monitor};
use crate::host::backend::qemu::{accel, launch};
use crate::host::backend::{Machine, image};
use crate::protocol::control::ResolverSource;
use crate::util::process::Cmd;
use crate::util::text::shell_word;

pub const CONSOLE: &str = "serial.log";

/// Lima rewrites DNS to ports of the host's that are new at each start.
pub const RESOLVERS: ResolverSource =
    ResolverSource::LimaRedirects(IpAddr::V4(Ipv4Addr::new(192, 168, 5, 2)));

pub fn require_programs() -> Result<()> {
    anyhow::ensure!(
        cfg!(target_arch = "x86_64"),
        "on Linux, Lever uses Lima only on x86_64; use `qemu` here"
    );
    launch::require_programs()
}

pub fn image() -> Result<Option<CacheEntry>> {
    image::ensure().map(Some)
}

/// Decides whether to use KVM. Lima itself would assume that any `/dev/kvm` works.
pub fn use_kvm(machine: &Machine, dir: &Path) -> Result<bool> {
    let own = dir.join("kernel");
    let kernel = if own.exists() {
        own
    } else {
        image::ensure()?.dir().join(image::KERNEL)
    };
    accel::choose(
        machine.resources.accel,
        machine.boot.may_emulate,
        &kernel,
        machine.owner()?,
    )
}

/// Sets QEMU's accelerator, CPU and sandbox through `QEMU_SYSTEM_X86_64`. Lima keeps the options in
/// that variable, and omits its own options of the same name. Without `/dev/kvm`, Lima passes
/// `-accel`, which QEMU refuses together with `-machine accel=`, so both options are set here.
///
/// The emulator gets one thread. With more, it occasionally crashes a kernel that is patching its own
/// code, and a crash in Lima's first boot leaves the guest without SSH keys.
pub fn with_qemu_options(limactl: Cmd, machine: &Machine, kvm: bool) -> Result<Cmd> {
    let cpu = launch::Hardware::new(machine.resources, kvm, machine.owner()?)?.cpu();
    let (program, accel) = (
        shell_word(&launch::program()?.to_string_lossy()),
        if kvm { "kvm" } else { "tcg,thread=single" },
    );
    let qemu = format!(
        "{program} -machine q35 -accel {accel} -cpu {cpu} -sandbox {}",
        launch::SANDBOX
    );
    Ok(limactl.env("QEMU_SYSTEM_X86_64", qemu))
}

pub fn accel(dir: &Path, _vm_type: &str) -> Result<String> {
    let stream = monitor::connect(&dir.join("qmp.sock")).context("cannot reach QEMU's monitor")?;
    Monitor::new(stream)?.accel()
}
