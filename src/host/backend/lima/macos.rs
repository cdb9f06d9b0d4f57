//! The macOS half of the Lima backend, which uses Apple's hypervisor and Debian's published image.

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use anyhow::{Result, ensure};

use crate::config::Accel;
use crate::host::backend::Machine;
use crate::host::backend::cache::CacheEntry;
use crate::protocol::control::ResolverSource;
use crate::util::process::Cmd;

pub const CONSOLE: &str = "serialv.log";

/// Here Lima's network answers DNS itself, at the alias.
pub const RESOLVERS: ResolverSource =
    ResolverSource::Fixed(IpAddr::V4(Ipv4Addr::new(192, 168, 5, 2)));

pub fn require_programs() -> Result<()> {
    Ok(())
}

pub fn image() -> Result<Option<CacheEntry>> {
    Ok(None)
}

pub fn use_kvm(machine: &Machine, _dir: &Path) -> Result<bool> {
    let accel = machine.resources.accel;
    ensure!(
        accel == Accel::Auto,
        "`accel: {accel}` is for Linux; on macOS, leave it out"
    );
    Ok(false)
}

pub fn with_qemu_options(limactl: Cmd, _machine: &Machine, _kvm: bool) -> Result<Cmd> {
    Ok(limactl)
}

/// Returns the VM type, because vz never falls back to emulation.
pub fn accel(_dir: &Path, vm_type: &str) -> Result<String> {
    Ok(vm_type.to_owned())
}
