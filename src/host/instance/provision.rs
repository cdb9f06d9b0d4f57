//! Provisioning a guest once in each boot. A stamp in the guest records that it was done.
//!
//! The stamp says nothing about the firewall, which every bring-up verifies.

use std::time::Duration;

use anyhow::{Context, Result};

use super::control::GuestProgram;
use super::{Jail, setup};
use crate::config::{BackendKind, TreeMode, UncheckedConfig};
use crate::host::backend::{BootOptions, Machine, SnapshotScripts};
use crate::host::network::firewall;
use crate::protocol::control::{AS_USER, GuestState};
use crate::util::crypto;

/// Long enough to install packages in a stock guest, under emulation.
const LIMIT: Duration = Duration::from_secs(2400);

/// If Lever is killed, its provisioning goes on in the guest. The next one must wait for it.
const TAKE_LOCK: &str = "exec 9>/run/lever-provisioning.lock; flock 9";

pub struct Provisioning {
    program: &'static GuestProgram,
    scripts: String,
    install_agent: String,
}

impl Provisioning {
    pub fn new(jail: &Jail) -> Result<Self> {
        let (uid, gid) = jail.machine.owner()?;
        let program = GuestProgram::get(jail.config.backend)?;
        let mut scripts = setup::provision() + &setup::run_user(uid, gid);
        if jail.config.tree_mode == TreeMode::Copy {
            scripts =
                setup::with_inputs(&[], setup::INSTALL_GIT) + &scripts + &setup::private_copy();
        }
        if jail.config.uses_ready_image() && jail.backend.profile().attaches_ready_image {
            scripts += &setup::mount_ready_image();
        }
        Ok(Self {
            program,
            scripts,
            install_agent: setup::install_agent(&program.helper_path()),
        })
    }

    pub fn is_done(&self, guest: &GuestState) -> bool {
        guest.stamp.as_str() == self.stamp(guest)
    }

    /// Returns the guest's state afterwards.
    pub fn run(&self, jail: &Jail, guest: &GuestState) -> Result<GuestState> {
        // Provisioning a stock guest closes its firewall, and the alias must still resolve then.
        if guest.aliases.is_some() {
            firewall::pin_alias(jail, guest.aliases)?;
        }
        let has_agent = guest.agent_sha256.as_str() == self.program.sha256;
        let steps: [&str; 4] = [
            &jail.backend.profile().post_boot_script,
            &self.scripts,
            if has_agent { "" } else { &self.install_agent },
            &setup::with_inputs(
                &[("STAMP", &self.stamp(guest))],
                r#"echo "$STAMP" >/run/lever-stamp"#,
            ),
        ];
        let steps = steps.join("\n");
        let script = format!("set -e\n{TAKE_LOCK}\numask 022\n{{\n{steps}\n}} </dev/null >&2");
        let provisioned = jail.ask_after(&script, jail.inspect_request(), LIMIT);
        provisioned.context("cannot provision the guest")
    }

    fn stamp(&self, guest: &GuestState) -> String {
        let version = crypto::digest(format!("{}{}", self.scripts, self.install_agent).as_bytes());
        format!("{version} {}", guest.boot_id)
    }
}

/// A root script that installs `lever-agent` as the helper and for containers, and the script's stdin.
pub fn agent_installation(backend: BackendKind) -> Result<(String, &'static [u8])> {
    let program = GuestProgram::get(backend)?;
    let helper = program.helper_path();
    let script = setup::install_helper(&helper) + &setup::install_agent(&helper);
    Ok((script, &program.bytes))
}

/// The work that new jails of this kind can share, through a boot snapshot.
pub fn snapshot_scripts(config: &UncheckedConfig) -> Result<SnapshotScripts> {
    let (uid, gid) = Machine::new(config, BootOptions::default()).owner()?;
    let (install_agent, agent) = agent_installation(config.backend)?;
    let start_podman = format!("cd /\n{AS_USER} podman unshare true </dev/null\n");
    Ok(SnapshotScripts {
        keyed: setup::run_user(uid, gid) + &start_podman,
        unkeyed: install_agent,
        unkeyed_stdin: agent,
    })
}
