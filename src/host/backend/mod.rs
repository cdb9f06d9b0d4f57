//! Defines the interface to the programs that run a VM: QEMU, Lima and OrbStack.
//!
//! A backend only creates, starts and stops the VM, and opens a root shell.
//! [`crate::host::instance`] does the work inside the guest.

mod arch;
pub mod cache;
mod claim;
pub mod image;
mod lima;
mod machine;
mod orbstack;
pub mod packages;
#[cfg(target_os = "linux")]
mod qemu;
mod version;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Serialize;

pub use self::claim::{refuse_if_another_runs, refuse_to_adopt_a_copy};
pub use self::machine::{BootOptions, Machine, SnapshotScripts};
#[cfg(target_os = "linux")]
pub use self::qemu::accel::try_kvm;
#[cfg(target_os = "linux")]
pub use self::qemu::file_server::FileServerArgs;
#[cfg(target_os = "linux")]
pub use self::qemu::monitor;
use crate::config::BackendKind;
use crate::host::network::host_firewall::HostLayer;
use crate::policy::Aliases;
use crate::protocol::control::ResolverSource;
use crate::util::process::Cmd;

const OLD_SHARE_WARNING: &str = "this machine shares the tree over cached 9p, as an earlier release did, which can overwrite edits made on the host";
const EMULATED: &str = "accel: the running machine is emulated";
pub const RESTART: &str = "run `lever stop`, then `lever apply`";

pub trait Backend {
    fn profile(&self) -> Profile;

    /// Returns the backend's version. If the backend is unusable on this host, the error says how
    /// to fix that.
    fn version(&self) -> Result<String>;

    /// Downloads everything that a first start needs, so that the start can run offline.
    fn fetch(&self) -> Result<()>;

    fn state(&self) -> Result<State>;

    /// Unlike `state`, this never waits for a machine that is starting or stopping.
    fn exists(&self) -> Result<bool> {
        Ok(self.state()? != State::Absent)
    }

    /// Deletes a machine whose creation was interrupted, if it cannot be finished.
    fn discard_if_half_made(&self) -> Result<()> {
        Ok(())
    }

    /// Creates the machine if it is absent, starts it, and returns once the guest accepts commands.
    fn start(&self) -> Result<()>;

    /// Returns the accelerator of the running machine: `kvm`, `vz`, `hvf` or `tcg`.
    fn accel(&self) -> Result<String>;

    /// Returns the config drift: a line for each setting of the machine that exposes more than
    /// Lever intends. Each line starts with the name of the setting.
    fn config_drift(&self) -> Result<Vec<String>>;

    /// Whether the running machine uses Lever's file server and that server has died.
    fn has_lost_file_server(&self) -> Result<bool> {
        Ok(false)
    }

    /// The id of the ready image that the running machine has as a disk.
    fn attached_image(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// The firewall that the running machine has on the host.
    fn host_firewall(&self) -> Result<HostLayer> {
        Ok(HostLayer::Unsupported)
    }

    /// If the backend's global settings forward the guest's ports to the host, returns instructions
    /// for turning that off.
    fn port_forwarding(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Builds a command that runs `script` with `sh` as root in the guest. The command forwards
    /// stdin and returns the script's exit code.
    fn root_shell(&self, script: &str, terminal: bool) -> Result<Cmd>;

    /// Runs `order`, which tells the guest to reboot. The guest may still be down when this returns.
    fn reboot(&self, order: &dyn Fn() -> Result<()>) -> Result<()> {
        order()
    }

    /// Stops the machine and keeps its disk. Does nothing unless the machine is running.
    fn stop(&self, how: Halt) -> Result<()>;

    /// Deletes the machine and its disk. Does nothing if the machine is absent.
    fn destroy(&self) -> Result<()>;
}

/// The facts about a backend's guests that the rest of Lever needs.
pub struct Profile {
    /// The host name that leads from the guest to the host's loopback.
    pub alias: &'static str,
    /// The documented addresses of `alias`. Firewall rules are committed only for the addresses
    /// that a guest reports.
    pub usual_aliases: Aliases,
    /// Whether `alias` resolves only through DNS, which a closed jail cannot reach.
    pub alias_needs_dns: bool,
    /// Whether the guest is the backend's own Debian image, which boots with no firewall.
    pub has_stock_guest: bool,
    /// Whether the ready image is attached as a read-only disk. Otherwise each guest unpacks it.
    pub attaches_ready_image: bool,
    /// A root script that finishes each boot. It must be safe to run more than once.
    pub post_boot_script: String,
    pub resolvers: ResolverSource,
    /// The file that receives the guest's console output.
    pub console: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Absent,
    Stopped,
    Running,
}

crate::util::text::display_as_serialized!(State);

/// How to stop a machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Halt {
    Shutdown,
    PowerCut,
}

pub fn open(kind: BackendKind, machine: Machine) -> Result<Box<dyn Backend>> {
    match kind {
        #[cfg(target_os = "linux")]
        BackendKind::Qemu => Ok(Box::new(qemu::Qemu::new(machine))),
        #[cfg(not(target_os = "linux"))]
        BackendKind::Qemu => anyhow::bail!("the qemu backend is for Linux; use lima or orbstack"),
        BackendKind::Lima => Ok(Box::new(lima::Lima::new(machine))),
        BackendKind::Orbstack => Ok(Box::new(orbstack::Orbstack::new(machine))),
    }
}

/// Returns the backend's installed version, or the reason that it is unusable on this host.
pub fn installed_version(kind: BackendKind) -> Result<String> {
    open(kind, Machine::placeholder())?.version()
}

/// Fails if [`Backend::config_drift`] found any config drift.
pub fn refuse_if_drifted(found: Vec<String>) -> Result<()> {
    ensure!(
        found.is_empty(),
        "Lever refuses the machine, because its settings are not as intended:\n  {}",
        found.join("\n  ")
    );
    Ok(())
}
