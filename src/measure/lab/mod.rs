//! The throwaway jail that `lever acceptance` measures, and resets between scenarios.
//!
//! Only a [`Lab`] can open the firewall, tamper with the guest, apply a config or halt the VM. Each
//! method that changes the jail also records the change, so that [`Lab::reset`] can undo it.

mod agents;
pub mod apparmor;
mod artifacts;
mod broker;
mod copy;
mod external_tools;
#[cfg_attr(not(target_os = "linux"), path = "far_side_unsupported.rs")]
mod far_side;
mod firewall;
mod host_network;
mod machine;
mod model_api;
mod named_hosts;
mod overrides;
mod project;
pub(super) mod recording_server;
#[cfg_attr(not(target_os = "linux"), path = "seal_unsupported.rs")]
pub mod seal;
pub(super) mod stand_in_tool;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use anyhow::Result;

pub(super) use self::far_side::FarSide;
use self::host_network::HostChanges;
pub(super) use self::project::{Project, Settings};
use super::limits::{self, Limit};
use super::probe::canaries::Canaries;
use super::probe::client::{LazyClient, ProbeClient};
use super::scenario::{ConfigChange, Scenario};
use super::under_test::{JailUnderTest, JailView};
use super::{Logs, redact};
use crate::config::{Accel, BackendKind, TreeMode};
use crate::guest::container::identity::Identity;
use crate::host::backend::State;
use crate::host::instance::{Applied, Jail};
use crate::host::network::proxy_process;
use crate::policy::{self, Endpoint, Family, Policy, Posture, Rule};

pub(super) struct Lab {
    // Fields drop in order. `client` is first and `instance` is last, so that the probe server ends
    // before the VM and its directory are removed.
    client: LazyClient,
    jail: Jail,
    canaries: Canaries,
    policy: Policy,
    guest_kernel: String,
    lan_target: Option<SocketAddr>,
    /// The certificate and key of each agent that a step has enrolled, by the agent's name.
    pub identities: BTreeMap<String, Identity>,
    settings: Settings,
    dirty: DirtyState,
    host_changes: HostChanges,
    named_hosts: named_hosts::NamedHosts,
    /// What [`Project::count_processes`] returned just before the last halt.
    processes_before_halt: Option<usize>,
    /// The broker exited although the runner had not stopped it. This is never cleared.
    broker_died: bool,
    /// The guest calls of the `Jail` values that [`Self::apply`] has replaced.
    earlier_guest_calls: u64,
    /// The files for `--out`, or `None` if they are not wanted.
    artifacts: Option<Logs>,
    /// The postures whose clean ruleset is already among the artifacts.
    saved_postures: BTreeSet<Posture>,
    project: Project,
}

/// Gives a guest with no IPv6 a default route that ends inside the guest, so that IPv6 probes reach
/// the firewall, from containers too. The address is site-local and the metric is high, so the
/// kernel still prefers any real route.
const PLACEHOLDER_IPV6: &str = "ip -batch - <<END
link add lever-ipv6 up type veth peer name lever-ipv6-end
link set lever-ipv6-end up
address add fec0:0:0:1e6::1/64 dev lever-ipv6 nodad
neighbour add fe80::1 lladdr 02:6c:76:00:00:03 dev lever-ipv6
route add ::/0 via fe80::1 dev lever-ipv6 metric 65535
END";

/// What has been changed since the last reset, and must not affect the next scenario.
#[derive(Default, Clone, Copy)]
struct DirtyState {
    /// The firewall's rules may have been edited.
    firewall: bool,
    /// An agent has been revoked.
    revocations: bool,
    /// A script ran as guest root, so the firewall must be verified again.
    unverified: bool,
    /// An agent may have been started.
    agents: bool,
    /// The guest has rebooted, so it has the boot-time guard rules in place of the policy's.
    rebooted: bool,
    /// The runner has stopped the VM and the broker.
    halted: bool,
    /// A bring-up did not finish, or the runner has killed the broker.
    unapplied: bool,
    /// The guest's state is unknown, so the VM must be replaced.
    needs_new_machine: bool,
}

impl DirtyState {
    fn needs_apply(self) -> bool {
        self.firewall
            || self.revocations
            || self.rebooted
            || self.halted
            || self.unapplied
            || self.unverified
    }
}

impl Lab {
    /// Writes the lab's config. The VM does not start until [`Self::bring_up`].
    pub fn new(
        project: Project,
        canaries: Canaries,
        posture: Posture,
        lan_target: Option<SocketAddr>,
        wants_logs: bool,
    ) -> Result<Self> {
        let settings = Settings::plain(posture);
        let jail = project.configure(&settings)?;
        let policy = jail.intended_policy()?;
        Ok(Self {
            client: LazyClient::default(),
            jail,
            canaries,
            policy,
            guest_kernel: String::new(),
            lan_target,
            identities: BTreeMap::new(),
            settings,
            dirty: DirtyState::default(),
            host_changes: HostChanges::default(),
            named_hosts: Default::default(),
            processes_before_halt: None,
            broker_died: false,
            earlier_guest_calls: 0,
            artifacts: wants_logs.then(Logs::new),
            saved_postures: BTreeSet::new(),
            project,
        })
    }

    /// Starts the jail for the first time.
    pub fn bring_up(&mut self) -> Result<()> {
        let applied = self.jail.apply()?;
        self.policy = applied.policy;
        self.guest_kernel = applied.guest_kernel;
        // The broker, and a user who joins a kept lab, open the lab as an ordinary instance. An
        // ordinary instance refuses an emulated VM unless its config says `accel: tcg`.
        let is_emulated = self.jail.config.backend != BackendKind::Orbstack
            && self.jail.backend.accel()? == "tcg";
        if is_emulated {
            self.project.resources.accel = Accel::Tcg;
            let emulated = self.project.configure(&self.settings)?;
            crate::config::record_applied(&emulated.config)?;
        }
        Ok(())
    }

    /// Undoes what earlier scenarios changed, and brings the jail up in `posture`.
    pub fn reset(&mut self, posture: Posture) -> Result<()> {
        self.undo_host_changes()?;
        self.undo_named_hosts()?;
        if self.dirty.agents && !self.dirty.needs_new_machine {
            self.client.forget_agents();
            self.dirty.needs_new_machine = self.jail.discard_agents().is_err();
        }
        self.detect_broker_death();
        // If the guest has the whole project mounted, it could change the project while the host
        // empties it. So destroy the VM first.
        let has_other_tree = self.settings.has(ConfigChange::MountParent)
            || self.settings.tree_mode == TreeMode::Copy;
        if self.dirty.needs_new_machine || has_other_tree {
            self.destroy()?;
            self.project.recreate_project()?;
        }
        self.project.clear_files()?;
        let is_running = self.jail.backend.state()? == State::Running;
        let dirty = self.dirty;
        if dirty.firewall && is_running {
            self.delete_filter_tables()?;
        }
        if dirty.revocations {
            self.clear_revocations()?;
        }
        let settings = Settings::plain(posture);
        if dirty.needs_apply() || !is_running || settings != self.settings {
            self.apply(settings)?;
        }
        self.dirty = DirtyState::default();
        if self.saved_postures.insert(posture) {
            self.save_ruleset(&format!("as committed ({posture})"));
        }
        Ok(())
    }

    /// Rewrites the config, and runs the same bring-up as `lever apply`.
    pub fn apply(&mut self, settings: Settings) -> Result<Applied> {
        self.detect_broker_death();
        if settings.has(ConfigChange::MountParent) != self.settings.has(ConfigChange::MountParent) {
            self.destroy()?;
        }
        self.dirty.unapplied = true;
        let had_resolver = proxy_process::is_needed(&self.jail.config);
        self.reopen(settings)?;
        let applied = self.jail.apply()?;
        // On OrbStack, a container that is older than the guest's resolver does not use it.
        let has_stale_containers = self.jail.config.backend == BackendKind::Orbstack
            && !had_resolver
            && proxy_process::is_needed(&self.jail.config);
        if applied.started || applied.provisioned || has_stale_containers {
            self.disconnect();
        }
        self.policy = applied.policy.clone();
        self.dirty.rebooted = false;
        self.dirty.halted = false;
        self.dirty.unapplied = false;
        Ok(applied)
    }

    /// Rewrites the config, and opens the jail from it.
    fn reopen(&mut self, settings: Settings) -> Result<()> {
        let jail = self.project.configure(&settings)?;
        self.earlier_guest_calls += std::mem::replace(&mut self.jail, jail).guest_calls();
        self.settings = settings;
        Ok(())
    }

    /// Records what the next reset must do about this scenario's root scripts, if it has any.
    ///
    /// Built-in scripts undo their own changes, but a user's script may change anything. After a
    /// user's script the next scenario gets a new VM on qemu, where that takes seconds, and a new
    /// firewall on the other backends.
    pub fn note_root_scripts(&mut self, scenario: &Scenario) {
        if !scenario.runs_root_scripts() {
            return;
        }
        self.dirty.unverified = true;
        if !scenario.built_in {
            self.dirty.firewall = true;
            self.dirty.needs_new_machine |= self.jail.config.backend == BackendKind::Qemu;
        }
    }

    /// Runs a scenario's script as guest root. The next reset rebuilds the firewall.
    pub fn tamper(&mut self, script: &str, variables: &BTreeMap<String, String>) -> Result<()> {
        self.dirty.firewall = true;
        self.client()?.run_as_root(script, variables).map(drop)
    }

    /// Runs an `undo` or `cleanup` script as guest root. A halted VM cannot run it, so the next
    /// reset replaces that VM instead.
    pub fn run_cleanup_script(
        &mut self,
        script: &str,
        variables: &BTreeMap<String, String>,
    ) -> Result<()> {
        if self.dirty.halted {
            self.require_new_machine();
            return Ok(());
        }
        self.client()?.run_as_root(script, variables).map(drop)
    }

    /// Makes the next reset replace the VM.
    pub fn require_new_machine(&mut self) {
        self.dirty.needs_new_machine = true;
    }

    /// Returns the error as it is, unless its text holds a secret.
    pub fn redact_error(&self, error: anyhow::Error) -> anyhow::Error {
        let text = format!("{error:#}");
        let redacted = self.redact(&text);
        if redacted == text {
            error
        } else {
            anyhow::Error::msg(redacted)
        }
    }

    pub fn project(&self) -> &Project {
        &self.project
    }

    pub fn settings(&self) -> Settings {
        self.settings.clone()
    }

    /// The device that `--lan-target` named.
    pub fn lan_target(&self) -> Option<SocketAddr> {
        self.lan_target
    }

    /// Whether this run made its own seal, which is the only place where a canary is the resolver.
    pub fn has_own_seal(&self) -> bool {
        self.canaries.is_resolver
    }
}

impl JailUnderTest for Lab {
    fn view(&self) -> JailView<'_> {
        JailView::new(&self.jail)
    }

    fn canaries(&self) -> &Canaries {
        &self.canaries
    }

    fn policy(&self) -> &Policy {
        &self.policy
    }

    fn guest_kernel(&self) -> &str {
        &self.guest_kernel
    }

    /// Also adds an IPv6 route if the guest has none, so that IPv6 probes reach the firewall.
    fn client(&mut self) -> Result<&mut ProbeClient> {
        self.client.get(|| {
            let mut client = ProbeClient::connect(&self.jail)?;
            if !client.facts.has_ipv6_route {
                client.run_as_root(PLACEHOLDER_IPV6, &BTreeMap::new())?;
                client.facts.has_ipv6_route = true;
            }
            Ok(client)
        })
    }

    fn disconnect(&mut self) {
        self.client.disconnect();
    }

    fn guest_calls(&self) -> u64 {
        self.earlier_guest_calls + self.jail.guest_calls() + self.client.requests()
    }

    fn deciding_rule(&self, to: Endpoint) -> Option<Rule> {
        if self.dirty.rebooted {
            // The guard's last rule drops everything.
            return policy::boot_guard(Family::of(to.address)).pop();
        }
        self.policy.decide(to)
    }

    fn limits(&self) -> Vec<Limit> {
        limits::declared_by(self.jail.config.backend)
    }

    fn redact(&self, text: &str) -> String {
        redact::secrets(text, &[&self.project.api_key])
    }

    fn as_lab(&mut self) -> Option<&mut Lab> {
        Some(self)
    }
}
