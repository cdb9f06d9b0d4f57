//! The run user, who owns the tree and every container.
//!
//! The run user can put a symlink anywhere in their own directories. So the helper gives up root
//! before it touches those directories or runs podman.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{User, setgid, setgroups, setuid};

use crate::protocol::control::AS_USER;
use crate::util::process::Cmd;

const NAME: &str = "lever";
const PATH: &str = "/usr/local/bin:/usr/bin:/usr/sbin:/opt/lever/bin";
pub const KVM: &str = "/dev/kvm";

pub struct RunUser(User);

impl RunUser {
    /// `None` until provisioning has finished setting the user up.
    pub fn find() -> Result<Option<Self>> {
        let user = User::from_name(NAME)?;
        Ok(user.filter(|_| Path::new(AS_USER).exists()).map(Self))
    }

    pub fn give_kvm(&self) -> Result<()> {
        if Path::new(KVM).exists() {
            nix::unistd::chown(KVM, Some(self.0.uid), None)?;
        }
        Ok(())
    }

    pub fn drop_privileges(&self) -> Result<()> {
        std::env::set_current_dir("/")?;
        setgroups(&[])?;
        setgid(self.0.gid)?;
        setuid(self.0.uid).context("cannot become the run user")
    }

    /// The environment is the same as that of `lever-as-user`, which `setup/run-user.sh` writes.
    pub fn command(&self, program: &str) -> Cmd {
        let bus = format!("unix:path={}/bus", self.runtime_dir().display());
        Cmd::new(program, PATH.as_ref())
            .env("HOME", &self.0.dir)
            .env("USER", NAME)
            .env("XDG_RUNTIME_DIR", self.runtime_dir())
            .env("DBUS_SESSION_BUS_ADDRESS", bus)
    }

    /// Holds a directory for each agent, with its home, task and log. It is on the guest's disk.
    pub fn agents_dir(&self) -> PathBuf {
        self.0.dir.join("agents-v1")
    }

    /// Holds a directory for each agent, with the ticket and other input for its start. It is on
    /// tmpfs, so it is empty after a restart.
    pub fn inputs_dir(&self) -> PathBuf {
        self.runtime_dir().join("lever")
    }

    /// Whether podman has started the process that holds its namespaces, since the guest started.
    pub fn has_podman_namespace(&self) -> bool {
        self.runtime_dir().join("libpod/tmp/pause.pid").exists()
    }

    fn runtime_dir(&self) -> PathBuf {
        format!("/run/user/{}", self.0.uid).into()
    }
}

/// A request goes on in the guest if Lever is killed, so the host's lock is not enough.
pub fn lock_agents() -> Result<File> {
    let lock = File::create("/run/lever-agents.lock")?;
    lock.lock()?;
    Ok(lock)
}
