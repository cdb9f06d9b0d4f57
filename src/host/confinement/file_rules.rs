//! The Landlock rules of each confined process: which files it may open.
//!
//! Landlock also keeps a process from reading the memory, the environment and the descriptors of
//! other processes through `/proc`, and from Linux 6.12 from signalling them.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use anyhow::Result;
use landlock::{
    ABI, Access, AccessFs, PathBeneath, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr,
    Scope, path_beneath_rules,
};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::stat::fstat;

use crate::util::process::check;

/// The newest version whose rights are used. An older kernel enforces the ones that it knows.
const NEWEST: ABI = ABI::V6;

/// What QEMU and its libraries read about the host. `/proc` is not given whole, because it shows
/// every process's command line.
const HOST_FACTS: [&str; 12] = [
    "/dev/random",
    "/dev/urandom",
    "/etc/crypto-policies",
    "/etc/gnutls",
    "/etc/localtime",
    "/proc/cpuinfo",
    "/proc/sys/crypto",
    "/proc/sys/vm",
    "/sys/devices/system/cpu",
    "/sys/devices/system/node",
    "/sys/kernel/mm",
    "/sys/module/kvm",
];
const DEVICES: [&str; 2] = ["/dev/kvm", "/dev/null"];

/// A finished ruleset, or none if the kernel cannot enforce it.
pub struct FileRules(Option<OwnedFd>);

/// The version of Landlock in the running kernel, if Landlock is built in and enabled.
pub fn landlock_version() -> Option<u32> {
    // SAFETY: with no attributes and the flag 1, this call only returns Landlock's version.
    let version = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, 1) };
    u32::try_from(version).ok()
}

impl FileRules {
    pub fn for_network_process() -> Result<Self> {
        Ok(Self(nothing_allowed()?.into()))
    }

    pub fn for_file_server(tree: &File) -> Result<Self> {
        // Version 1 would refuse every rename between directories.
        if landlock_version() == Some(1) {
            return Ok(Self(None));
        }
        let never =
            AccessFs::Execute | AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev;
        let in_tree = PathBeneath::new(tree, AccessFs::from_all(NEWEST) & !never);
        Ok(Self(nothing_allowed()?.add_rule(in_tree)?.into()))
    }

    /// A path that this host lacks is left out. QEMU may read each inherited file, and write it if
    /// its descriptor is writable.
    pub fn for_qemu(installation: &[PathBuf], inherited: &[OwnedFd]) -> Result<Self> {
        let read = AccessFs::ReadFile | AccessFs::ReadDir;
        let device = AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::Truncate;
        let mut rules = nothing_allowed()?
            .add_rules(path_beneath_rules(installation, read | AccessFs::Execute))?
            .add_rules(path_beneath_rules(HOST_FACTS, read))?
            .add_rules(path_beneath_rules(DEVICES, device | AccessFs::IoctlDev))?;
        for file in inherited {
            // Landlock neither restricts a socket or a memfd, nor accepts a rule for one.
            let status = fstat(file)?;
            if status.st_mode & libc::S_IFMT != libc::S_IFREG || status.st_nlink == 0 {
                continue;
            }
            let flags = OFlag::from_bits_truncate(fcntl(file, FcntlArg::F_GETFL)?);
            let access = if flags.intersects(OFlag::O_WRONLY | OFlag::O_RDWR) {
                AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::Truncate
            } else {
                AccessFs::ReadFile.into()
            };
            rules = rules.add_rule(PathBeneath::new(file, access))?;
        }
        Ok(Self(rules.into()))
    }

    /// Makes only system calls, so a child may call this between `fork` and `exec`.
    pub fn enforce(&self) -> io::Result<()> {
        let Some(ruleset) = &self.0 else {
            return Ok(());
        };
        nix::sys::prctl::set_no_new_privs()?;
        // SAFETY: the call takes an open descriptor and flags, and no memory.
        check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) })
    }
}

fn nothing_allowed() -> Result<RulesetCreated> {
    let ruleset = Ruleset::default().handle_access(AccessFs::from_all(NEWEST))?;
    Ok(ruleset.scope(Scope::from_all(NEWEST))?.create()?)
}
