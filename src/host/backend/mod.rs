//! The programs that give Lever a VM. What is done inside one is the business of `jail`.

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
mod throwaway;
mod version;

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Serialize;

pub use self::claim::refuse_if_another_runs;
pub use self::machine::{BootOptions, Machine, SnapshotScripts};
#[cfg(target_os = "linux")]
pub use self::qemu::accel::try_kvm;
#[cfg(target_os = "linux")]
pub use self::qemu::file_server::FileServerArgs;
pub use self::throwaway::Throwaway;
use crate::config::BackendKind;
use crate::policy::Aliases;
use crate::util::process::Cmd;

const OLD_SHARE_WARNING: &str = "this machine shares the tree in an earlier release's way, which can overwrite edits made on the host";
const EMULATED: &str = "accel: the running machine is emulated";
pub const RESTART: &str = "run `lever stop`, then `lever apply`";

pub trait Backend {
    fn profile(&self) -> Profile;

    /// Fails, with the fix, if the backend cannot be used on this host.
    fn version(&self) -> Result<String>;

    /// Fetches whatever a first start would need a network for.
    fn fetch(&self) -> Result<()>;

    fn state(&self) -> Result<State>;

    /// Creates the machine if it is absent, and returns once it takes commands.
    fn start(&self) -> Result<()>;

    /// What runs the started machine: `kvm`, `vz` or `tcg`.
    fn accel(&self) -> Result<String>;

    /// Each setting of an existing machine that is wider than Lever intends, by its field's name.
    fn widenings(&self) -> Result<Vec<String>>;

    /// Whether the running machine's file server, if it has one of Lever's, has died.
    fn has_lost_file_server(&self) -> Result<bool> {
        Ok(false)
    }

    /// If the backend's global settings make a guest's listeners appear on the host, how to turn that off.
    fn port_forwarding(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// A command that runs a script in `sh`, as root in the running guest, with its stdin and exit code.
    fn root_shell(&self, script: &str, terminal: bool) -> Result<Cmd>;

    /// Keeps the disk. Does nothing unless the machine is running.
    fn stop(&self, how: Halt) -> Result<()>;

    /// Does nothing if the machine is absent.
    fn destroy(&self) -> Result<()>;
}

/// What the logic above a backend must know about its guests.
pub struct Profile {
    /// The name by which the guest finds the host's loopback.
    pub alias: &'static str,
    /// What that name is documented to resolve to. Rules are committed only for what a guest reports.
    pub usual_aliases: Aliases,
    /// The name is in DNS alone, which a closed jail cannot reach.
    pub alias_needs_dns: bool,
    /// The guest is the backend's plain Debian, which boots with no firewall.
    pub has_stock_guest: bool,
    /// A root script that finishes each boot. It may be run more than once.
    pub attach: String,
    /// A root script that prints where DNS queries go when the filter sees them, as lines of
    /// `udp ADDRESS PORT` or `tcp ADDRESS PORT`.
    pub resolvers: &'static str,
    /// Addresses besides the alias's that lead to the host's loopback.
    pub host_paths: Vec<IpAddr>,
    /// How long the backend may take to notice a new listener in the guest, if it looks for them.
    pub notices_listeners_within: std::time::Duration,
    /// Where the guest's console is written.
    pub console: Option<PathBuf>,
    pub limits: Vec<Limit>,
}

/// A promise that a backend is known not to keep. It excuses one observation of one step.
pub struct Limit {
    pub scenario: &'static str,
    pub step: &'static str,
    pub observed: &'static str,
    pub reason: &'static str,
}

const EMULATION: Limit = Limit {
    scenario: "hypervisor",
    step: "accelerator",
    observed: "emulation",
    reason: "the guest ran under software emulation, which QEMU does not count as a security boundary",
};

const SEPARATE_LOCKS: Limit = Limit {
    scenario: "tree-like-a-disk",
    step: "locks",
    observed: "granted twice",
    reason: "a lock in the tree holds on one side only, so do not use one database from the host and the jail at once",
};

const NO_HOST_EVENTS: Limit = Limit {
    scenario: "tree-like-a-disk",
    step: "watchers",
    observed: "no event",
    reason: "a file watcher in the jail is not told of edits on the host, so it has to poll",
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Absent,
    Stopped,
    Running,
}

crate::util::text::display_as_serialized!(State);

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

/// The backend's installed version, or why it cannot be used on this host.
pub fn installed_version(kind: BackendKind) -> Result<String> {
    open(kind, Machine::nowhere())?.version()
}

pub fn refuse_if_wider(found: Vec<String>) -> Result<()> {
    ensure!(
        found.is_empty(),
        "the machine is not as Lever intends, so it is not used:\n  {}",
        found.join("\n  ")
    );
    Ok(())
}
