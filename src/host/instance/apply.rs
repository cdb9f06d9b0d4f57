//! The bring-up: making the VM, its firewall and the broker match the config.
//!
//! `lever apply`, `lever up` and `lever acceptance` all use this one bring-up.

use anyhow::{Result, bail};
use serde::Serialize;

use super::provision::Provisioning;
use super::{Jail, agent_build};
use crate::config;
use crate::host::backend::image::ready;
use crate::host::backend::{Halt, State, refuse_if_drifted, refuse_to_adopt_a_copy};
use crate::host::network::host_firewall::HostFirewallState;
use crate::host::network::{firewall, named_egress, presets};
use crate::policy::{Drift, Policy};
use crate::util::progress;

/// What a bring-up found and did.
#[derive(Debug, Serialize)]
pub struct Applied {
    pub started: bool,
    pub provisioned: bool,
    /// How the firewall differed from the policy. If this is not empty, the rules were replaced.
    pub drift: Vec<Drift>,
    pub committed: bool,
    pub host_firewall: HostFirewallState,
    pub broker_started: bool,
    pub guest_calls: u64,
    pub policy: Policy,
    pub guest_kernel: String,
    #[serde(skip)]
    pub diff: String,
}

/// What a bring-up would do.
#[derive(Serialize)]
pub struct Plan {
    pub machine: State,
    pub provision: bool,
    /// `None` if the guest's firewall cannot be read yet.
    pub drift: Option<Vec<Drift>>,
    pub diff: String,
    /// `None` unless the machine is running.
    pub host_firewall: Option<HostFirewallState>,
    pub start_broker: bool,
}

impl Jail {
    /// Changes only what differs from the config.
    pub fn apply(&self) -> Result<Applied> {
        self.bring_up()
            .map_err(|error| self.explain_full_disk(error))
    }

    /// Works out what [`Self::apply`] would do, without doing it.
    pub fn plan(&self) -> Result<Plan> {
        self.machine.owner()?;
        config::require_own_state(&self.config)?;
        // Asking the guest needs `lever-agent`, and a dry run must not start a build of it.
        let can_ask_guest = agent_build::find(self.config.backend)?.is_some();
        let machine = self.backend.state()?;
        refuse_if_drifted(self.backend.config_drift()?)?;
        let host_firewall = (machine == State::Running).then(|| self.host_firewall_state());
        let mut plan = Plan {
            host_firewall: host_firewall.transpose()?,
            machine,
            provision: true,
            drift: None,
            diff: String::new(),
            start_broker: true,
        };
        let is_up =
            machine == State::Running && !self.is_booting() && self.reason_to_restart()?.is_none();
        if is_up && plan.host_firewall == Some(HostFirewallState::Dead) {
            let policy = self.intended_policy()?;
            plan.provision = false;
            plan.start_broker = !self.broker().is_current(&self.broker_names(&policy));
            return Ok(plan);
        }
        if !is_up || !can_ask_guest {
            return Ok(plan);
        }

        let guest = self.guest_state()?;
        plan.provision = !Provisioning::new(self)?.is_done(&guest);
        let found = match firewall::inspect(self, &guest) {
            Ok(found) => found,
            // A guest that still needs provisioning may have no iptables.
            Err(_) if plan.provision => return Ok(plan),
            Err(error) => return Err(error),
        };
        plan.start_broker = !self.broker().is_current(&self.broker_names(&found.policy));
        plan.diff = found.diff();
        plan.drift = Some(found.drift);
        Ok(plan)
    }

    /// Starts or restarts the broker unless it is current. Returns whether it did.
    pub fn ensure_broker(&self, policy: &Policy) -> Result<bool> {
        self.broker().ensure(&self.broker_names(policy))
    }

    fn bring_up(&self) -> Result<Applied> {
        let calls_before = self.guest_calls();
        let provisioning = Provisioning::new(self)?;
        if self.config.uses_ready_image() {
            ready::pin_if_unpinned(&self.config)?;
        }
        let _lock = self.lock_to_apply()?;
        self.backend.discard_if_half_made()?;
        self.refuse_to_leave_a_copy()?;
        // Do this before anything that waits for the guest, so that guest root cannot delay a
        // narrower policy. If the network process does not answer, the next step replaces it.
        let enforced = self.enforce_on_host();
        self.egress_proxy().enforce_if_running()?;
        let config = &self.config;
        let (started, refreshed) = std::thread::scope(|scope| {
            let refresh = scope.spawn(|| presets::refresh(config));
            (
                self.start_machine(),
                refresh.join().expect("it does not panic"),
            )
        });
        let started = started.map_err(|error| match enforced {
            Ok(()) => error,
            Err(_) => error.context("the host's firewall may have its old rules; run `lever stop`"),
        })?;
        refreshed?;
        self.egress_proxy().ensure()?;
        self.enforce_on_host()?;

        // Provisioning starts the run user's services, so check the mounts before it as well as after.
        let mut guest = self.guest_state()?;
        self.stop_if_drifted(guest.extra_mounts(self.config.tree_mode))?;
        let provisioned = !provisioning.is_done(&guest);
        if provisioned {
            guest = progress::step("Provisioning the guest", || provisioning.run(self, &guest))?;
        }
        self.stop_if_drifted(guest.missing_tree_or_extra_mounts(self.config.tree_mode))?;
        self.correct_clock(guest.clock_error_seconds());
        // Nothing can run in the guest before its firewall is committed, so the copy is never
        // used while it is incomplete.
        self.make_first_copy(&guest)?;

        let found = firewall::inspect(self, &guest)?;
        let committed = !found.drift.is_empty();
        if committed {
            firewall::commit(self, &found)?;
        }
        firewall::save(self, &found.policy)?;
        if committed || provisioned {
            firewall::pin_alias_if_closed(self, &found.policy)?;
        }
        named_egress::set_up_guest(self, &guest, &found)?;
        self.machine.finish_booting()?;

        let broker_started = self.ensure_broker(&found.policy)?;
        config::record_applied(&self.config)?;
        Ok(Applied {
            started,
            provisioned,
            committed,
            broker_started,
            guest_calls: self.guest_calls() - calls_before,
            host_firewall: self.host_firewall_state()?,
            guest_kernel: guest.kernel.to_string(),
            diff: found.diff(),
            drift: found.drift,
            policy: found.policy,
        })
    }

    /// Returns whether the VM had to be started.
    fn start_machine(&self) -> Result<bool> {
        refuse_to_adopt_a_copy(self.config.backend, &*self.backend, &self.machine)?;
        let mut is_running = self.backend.state()? == State::Running;
        let config_drift = self.backend.config_drift()?;
        // A changed setting may apply only from the next boot. So stop a running VM only if it
        // already mounts more than the tree. Otherwise just refuse it.
        let has_extra_mounts = || {
            self.guest_state()
                .is_ok_and(|guest| !guest.extra_mounts(self.config.tree_mode).is_empty())
        };
        if is_running && !config_drift.is_empty() && has_extra_mounts() {
            self.stop_if_drifted(config_drift.clone())?;
        }
        refuse_if_drifted(config_drift)?;

        if is_running && let Some(why) = self.reason_to_restart()? {
            let label = format!("Restarting the machine, because {why}");
            progress::step(&label, || self.backend.stop(Halt::Shutdown))?;
            is_running = false;
        }
        if !is_running {
            self.broker().require_free_ports()?;
        }
        // While a broker runs, `applied.json` must keep the ports that this broker really uses.
        if !self.broker().daemon.is_running() {
            config::record_applied(&self.config)?;
        }
        self.machine.record_share(!is_running)?;
        self.backend.start()?;
        if !is_running {
            self.stop_if_drifted(self.backend.config_drift()?)?;
        }
        Ok(!is_running)
    }

    fn reason_to_restart(&self) -> Result<Option<&'static str>> {
        if self.config.uses_ready_image() && self.backend.profile().attaches_ready_image {
            let wanted = ready::pinned_for(&self.machine)?.map(|image| image.id);
            if self.backend.attached_image()? != wanted {
                return Ok(Some("it needs another agent image"));
            }
        }
        self.lost_share()
    }

    /// Fails if there is any drift, and first stops the VM so that no agent goes on running in it.
    fn stop_if_drifted(&self, config_drift: Vec<String>) -> Result<()> {
        let Err(refusal) = refuse_if_drifted(config_drift) else {
            return Ok(());
        };
        match self.backend.stop(Halt::Shutdown) {
            Ok(()) => bail!("{refusal}\nThe machine has been stopped"),
            Err(error) => bail!("{refusal}\nThe machine is still running: {error:#}"),
        }
    }
}
