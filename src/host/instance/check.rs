//! Comparing a running jail with its config, without changing either.

use anyhow::{Result, bail, ensure};

use super::Instance;
use crate::config;
use crate::host::backend::refuse_if_drifted;
use crate::host::network::firewall::{self, Inspection};
use crate::host::network::host_firewall::HostFirewallState;
use crate::host::network::named_egress;
use crate::policy::Policy;

pub const BOOTING_MESSAGE: &str = "booting, or its last bring-up did not finish; run `lever apply`";

/// How a running jail differs from its config.
pub struct Check {
    pub firewall: Inspection,
    /// The host has changed networks since the rules were committed.
    pub stale_prefixes: bool,
    /// A line for each setting or mount of the VM that is not as the config says.
    pub config_drift: Vec<String>,
    pub guest_kernel: String,
    clock_error_seconds: u64,
}

impl Instance {
    pub fn check(&self) -> Result<Check> {
        self.require_running()?;
        ensure!(
            !self.is_booting(),
            "the jail {} is {BOOTING_MESSAGE}",
            self.config.name
        );
        let mut config_drift = self.backend.config_drift()?;
        let guest = self
            .guest_state()
            .map_err(|error| self.explain_full_disk(error))?;
        if let Some(why) = self.lost_share()? {
            config_drift.push(format!(
                "tree: the machine has lost it, because {why}; run `lever apply`"
            ));
        }
        config_drift.extend(guest.missing_tree_or_extra_mounts(self.config.tree_mode));
        let (firewall, stale_prefixes) = firewall::inspect_as_committed(self, &guest)?;
        // After an edit of the config both firewalls differ, and one report of that is enough.
        let host_firewall = self.host_firewall_state()?;
        if host_firewall == HostFirewallState::Differs && firewall.drift.is_empty() {
            config_drift.push(format!(
                "egress: the network is {}",
                host_firewall.describe()
            ));
        }
        if firewall.drift.is_empty() {
            config_drift.extend(named_egress::drift(self, &guest, &firewall)?);
        }
        Ok(Check {
            firewall,
            stale_prefixes,
            config_drift,
            guest_kernel: guest.kernel.to_string(),
            clock_error_seconds: guest.clock_error_seconds(),
        })
    }

    /// Whether the config's text is the one that was last applied, and its broker is running.
    pub fn is_as_applied(&self) -> Result<bool> {
        let applied = config::applied_in(&self.config.root)?;
        let names = self.broker_names(&self.intended_policy()?);
        Ok(
            applied.is_some_and(|applied| applied.text == self.config.text)
                && self.broker().is_current(&names),
        )
    }

    /// The name and addresses by which the guest reaches the broker. Its certificate must hold them.
    pub(super) fn broker_names(&self, policy: &Policy) -> Vec<String> {
        let mut names = vec![self.backend.profile().alias.to_owned()];
        names.extend(policy.aliases.all().map(|address| address.to_string()));
        names
    }

    /// Whether the VM has started, and no bring-up has finished since.
    pub fn is_booting(&self) -> bool {
        self.machine.was_left_booting()
    }

    /// The policy that a bring-up would commit, as far as that is known without asking the guest.
    pub fn intended_policy(&self) -> Result<Policy> {
        let (aliases, resolvers) = match firewall::load(&self.config)? {
            Some(saved) => (saved.aliases, saved.resolvers),
            None => (self.backend.profile().usual_aliases, Vec::new()),
        };
        firewall::policy_for(&self.config, aliases, resolvers)
    }

    /// Returns the policy in force. Fails unless the VM and its firewall are as the config says.
    /// This comes before every agent or command starts, so it also corrects the guest's clock.
    pub(in crate::host) fn verified_policy(&self) -> Result<Policy> {
        let check = self.check()?;
        refuse_if_drifted(check.config_drift)?;
        if let Some(drift) = check.firewall.drift.first() {
            bail!("the firewall is not as the config says: {drift}; run `lever apply` first");
        }
        self.correct_clock(check.clock_error_seconds);
        Ok(check.firewall.policy)
    }

    /// If the running VM no longer has the tree, returns the reason. Only a restart gives it back.
    pub(super) fn lost_share(&self) -> Result<Option<&'static str>> {
        if self.backend.has_lost_file_server()? {
            return Ok(Some("its file server has died"));
        }
        let is_replaced = self.machine.tree_was_replaced()?;
        Ok(is_replaced.then_some("the directory that it mounts has been moved or replaced"))
    }
}
