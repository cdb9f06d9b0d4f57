//! The programs that give Lever a VM. What is done inside one is the business of `jail`.

mod arch;
pub mod cache;
mod claim;
pub mod image;
mod lima;
mod orbstack;
pub mod packages;
#[cfg(target_os = "linux")]
mod qemu;

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

#[cfg(target_os = "linux")]
pub use self::qemu::accel::try_kvm;
#[cfg(target_os = "linux")]
pub use self::qemu::file_server::FileServerArgs;
use crate::config::{Accel, BackendKind, Config, Resources};
use crate::policy::Aliases;
use crate::util::process::Cmd;
use crate::util::{files, progress};

const BOOTING: &str = "booting";
const OLD_SHARE: &str = "this machine shares the tree in an earlier release's way, which can overwrite edits made on the host";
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

/// The machine that Lever wants.
#[derive(Debug, Clone)]
pub struct Machine {
    pub name: String,
    pub tree: PathBuf,
    pub state_dir: PathBuf,
    pub resources: Resources,
    pub throwaway: Option<Throwaway>,
}

/// Marks a machine that lasts for one run. It may be emulated unasked, and may share cached files.
#[derive(Debug, Clone, Default)]
pub struct Throwaway {
    /// A root script with no secret in it, whose work a boot snapshot may hold.
    pub warm_up: String,
    /// Another, with its stdin, whose work a bring-up checks and may do again. A snapshot outlives changes to it.
    pub head_start: (String, &'static [u8]),
    /// It is left running for the user to look at.
    pub kept: bool,
}

impl Machine {
    pub fn new(config: &Config, throwaway: Option<Throwaway>) -> Self {
        Self {
            name: config.machine_name(),
            tree: config.tree.clone(),
            state_dir: config.state_dir(),
            resources: config.resources,
            throwaway,
        }
    }

    /// For asking a backend about itself.
    pub fn nowhere() -> Self {
        let (tree, state_dir) = (PathBuf::from("/nonexistent"), PathBuf::from("/nonexistent"));
        Self {
            name: "lever-none".to_owned(),
            tree,
            state_dir,
            resources: Resources::default(),
            throwaway: None,
        }
    }

    pub fn dies_with_lever(&self) -> bool {
        self.throwaway
            .as_ref()
            .is_some_and(|throwaway| !throwaway.kept)
    }

    /// Under KVM a throwaway guest leaves a processor to QEMU's own threads and the runner. On a host
    /// that is itself a VM, a guest whose processors wait for each other's turn can lock up.
    fn resources_under(&self, kvm: bool) -> Resources {
        let host = std::thread::available_parallelism().map_or(1, |count| count.get() as u32);
        let most = if kvm && self.throwaway.is_some() {
            (host - 1).max(1)
        } else {
            u32::MAX
        };
        Resources {
            cpus: self.resources.cpus.min(most),
            ..self.resources
        }
    }

    /// The widening, if the running machine is emulated and nobody has accepted that.
    fn unwanted_emulation(
        &self,
        is_emulated: impl FnOnce() -> Result<bool>,
    ) -> Result<Option<String>> {
        let unwanted =
            self.throwaway.is_none() && self.resources.accel != Accel::Tcg && is_emulated()?;
        Ok(unwanted.then(|| format!("accel: the running machine is emulated; {RESTART}")))
    }

    /// Does `boot`, and leaves a mark that stays until [`Self::finish_booting`].
    fn booting(&self, boot: impl FnOnce() -> Result<()>) -> Result<()> {
        files::write_synced(&self.state_dir.join(BOOTING), b"")?;
        progress::step("Booting the guest", boot)
    }

    /// Call it once the guest has its firewall.
    pub fn finish_booting(&self) -> Result<()> {
        if self.was_left_booting() {
            std::fs::remove_file(self.state_dir.join(BOOTING))?;
        }
        Ok(())
    }

    pub fn was_left_booting(&self) -> bool {
        self.state_dir.join(BOOTING).exists()
    }

    /// The uid and gid of the tree's owner, which the guest's run user takes.
    pub fn owner(&self) -> Result<(u32, u32)> {
        let tree = self.tree.display();
        let found = self
            .tree
            .metadata()
            .with_context(|| format!("cannot read the tree {tree}"))?;
        ensure!(
            found.uid() != 0,
            "the tree {tree} belongs to root, so a guest could leave root's files in it; \
             give it to an ordinary user: chown -R USER: {}",
            crate::util::text::shell_word(&tree.to_string())
        );
        let me = nix::unistd::geteuid();
        ensure!(
            me.is_root() || me.as_raw() == found.uid(),
            "the tree {tree} belongs to uid {}, and Lever runs as uid {me}; run Lever as the tree's owner",
            found.uid()
        );
        // Root's group opens as many doors as root's files do.
        Ok((
            found.uid(),
            if found.gid() == 0 {
                found.uid()
            } else {
                found.gid()
            },
        ))
    }
}

pub fn open(kind: BackendKind, machine: Machine) -> Result<Box<dyn Backend>> {
    match kind {
        #[cfg(target_os = "linux")]
        BackendKind::Qemu => Ok(Box::new(qemu::Qemu::new(machine))),
        #[cfg(not(target_os = "linux"))]
        BackendKind::Qemu => bail!("the qemu backend is for Linux; use lima or orbstack"),
        BackendKind::Lima => Ok(Box::new(lima::Lima::new(machine))),
        BackendKind::Orbstack => Ok(Box::new(orbstack::Orbstack::new(machine))),
    }
}

/// The backend's installed version, or why it cannot be used on this host.
pub fn installed_version(kind: BackendKind) -> Result<String> {
    open(kind, Machine::nowhere())?.version()
}

/// After an edit of `backend` or `name`, a machine that is still running would be out of Lever's reach.
pub fn refuse_if_another_runs(kind: BackendKind, machine: &Machine) -> Result<()> {
    let claimed = claim::latest(kind, machine)?.filter(|(other, _)| *other != BackendKind::Qemu);
    for (other, name) in claimed
        .into_iter()
        .chain([(BackendKind::Qemu, machine.name.clone())])
    {
        // A copy of an instance has the original's claim, and another tree.
        let runs_this_tree = || -> Result<bool> {
            let backend = open(
                other,
                Machine {
                    name: name.clone(),
                    ..machine.clone()
                },
            )?;
            Ok(backend.state()? == State::Running
                && (other == BackendKind::Qemu || backend.widenings()?.is_empty()))
        };
        ensure!(
            (other, &name) == (kind, &machine.name) || !runs_this_tree().unwrap_or(false),
            "this instance still has the machine {name} running on {other}; run `lever stop` before \
             you change its `name` or `backend`, with the old ones in the config if it is not found"
        );
    }
    Ok(())
}

pub fn refuse_if_wider(found: Vec<String>) -> Result<()> {
    ensure!(
        found.is_empty(),
        "the machine is not as Lever intends, so it is not used:\n  {}",
        found.join("\n  ")
    );
    Ok(())
}

/// The first dotted number in a program's banner, which must not be below `oldest`.
fn version_in(banner: &str, program: &str, oldest: &[u32]) -> Result<String> {
    let dotted = |word: &&str| word.contains('.') && word.starts_with(|c: char| c.is_ascii_digit());
    let Some(version) = banner
        .split([' ', '\n', '('])
        .map(|word| word.trim_start_matches('v'))
        .find(dotted)
    else {
        bail!(
            "cannot find {program}'s version in: {}",
            crate::util::text::clip(banner, 200)
        );
    };
    let floor = oldest
        .iter()
        .map(u32::to_string)
        .collect::<Vec<_>>()
        .join(".");
    ensure!(
        !is_before(version, oldest),
        "{program} {version} is too old; install {floor} or later"
    );
    Ok(version.to_owned())
}

fn is_before(version: &str, other: &[u32]) -> bool {
    let numbers = version
        .split(|c: char| !c.is_ascii_digit())
        .map_while(|number| number.parse::<u32>().ok());
    numbers.lt(other.iter().copied())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_found_and_compared_as_numbers() {
        assert_eq!(
            version_in(
                "QEMU emulator version 10.0.2 (Debian 1:10.0)",
                "QEMU",
                &[6, 2]
            )
            .unwrap(),
            "10.0.2"
        );
        assert_eq!(
            version_in(
                "Version: 2.2.5 (2020500)\nCommit: 1",
                "OrbStack",
                &[2, 1, 1]
            )
            .unwrap(),
            "2.2.5"
        );
        let old = version_in("limactl version 1.2.1", "Lima", &[2, 0]).unwrap_err();
        assert_eq!(
            old.to_string(),
            "Lima 1.2.1 is too old; install 2.0 or later"
        );
        assert!(version_in("HEAD", "Lima", &[2, 0]).is_err());
    }
}
