//! The jail under measurement and all that surrounds it, from one scenario to the next.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};

use super::canaries::Canaries;
use super::guest::{Guest, IMAGE};
use super::lab::{Lab, Settings};
use crate::config::{Accel, BackendKind};
use crate::guest::container::identity::Identity;
use crate::host::backend::State;
use crate::host::broker::LEDGER_FILE;
use crate::host::instance::{Applied, Jail};
use crate::measure::scenario::Widening;
use crate::policy;
use crate::policy::{Endpoint, Family, Policy, Posture, Rule};

pub struct Stage {
    // Fields drop in order: the conversation ends before the lab is removed.
    guest: Option<Guest>,
    pub jail: Jail,
    pub canaries: Canaries,
    pub policy: Policy,
    pub guest_kernel: String,
    pub lan_target: Option<SocketAddr>,
    pub identities: BTreeMap<String, Identity>,
    pub wear: Wear,
    /// [`Lab::holders`] before the last halt.
    pub holders_while_up: Option<usize>,
    /// Files for `--out`, by name, if they are wanted.
    pub keepsakes: Option<BTreeMap<&'static str, String>>,
    postures_kept: BTreeSet<Posture>,
    settings: Settings,
    /// The runner did not stop the broker, and found it gone.
    broker_lost: bool,
    past_calls: u64,
    lab: Option<Lab>,
}

/// What scenarios have done that the next one must not inherit.
#[derive(Default)]
pub struct Wear {
    pub firewall: bool,
    pub revocations: bool,
    /// A script ran as guest root, so the firewall is verified again.
    pub unverified: bool,
    /// An agent may have been started.
    pub agents: bool,
    /// The guest has rebooted, and holds the guard.
    pub rebooted: bool,
    /// The runner has stopped the machine and the broker.
    pub halted: bool,
    /// A bring-up failed, or was expected to.
    pub unapplied: bool,
    /// A clean-up or a bring-up failed, so only a new machine can be trusted.
    pub beyond_repair: bool,
}

impl Stage {
    /// The jail is not up until [`Self::bring_up`].
    pub fn in_lab(lab: Lab, canaries: Canaries, settings: Settings) -> Result<Self> {
        let jail = lab.jail(&settings)?;
        let policy = jail.intended_policy()?;
        Ok(Self {
            settings,
            lab: Some(lab),
            ..Self::live(jail, canaries, policy, String::new())
        })
    }

    pub fn bring_up(&mut self) -> Result<()> {
        Applied {
            policy: self.policy,
            guest_kernel: self.guest_kernel,
            ..
        } = self.jail.apply()?;
        // The broker, and whoever joins a kept lab, take it for an ordinary instance, which must accept emulation.
        let is_emulated = self.jail.config.backend != BackendKind::Orbstack
            && self.jail.backend.accel()? == "tcg";
        if let Some(lab) = self.lab.as_mut().filter(|_| is_emulated) {
            lab.resources.accel = Accel::Tcg;
            lab.jail(&self.settings)?;
        }
        Ok(())
    }

    /// A user's jail, on which nothing is let through, applied or tampered with.
    pub fn live(jail: Jail, canaries: Canaries, policy: Policy, guest_kernel: String) -> Self {
        Self {
            settings: Settings::plain(jail.config.egress),
            guest: None,
            jail,
            canaries,
            policy,
            guest_kernel,
            lan_target: None,
            identities: BTreeMap::new(),
            wear: Wear::default(),
            holders_while_up: None,
            keepsakes: None,
            postures_kept: BTreeSet::new(),
            broker_lost: false,
            past_calls: 0,
            lab: None,
        }
    }

    pub fn lab(&self) -> Result<&Lab> {
        self.lab
            .as_ref()
            .context("this step needs a throwaway jail")
    }

    pub fn settings(&self) -> Settings {
        self.settings.clone()
    }

    pub fn guest(&mut self) -> Result<&mut Guest> {
        match &mut self.guest {
            Some(guest) => Ok(guest),
            empty => Ok(empty.insert(Guest::connect(&self.jail, self.lab.is_some())?)),
        }
    }

    pub fn hang_up(&mut self) {
        self.past_calls += self.guest.take().map_or(0, |guest| guest.orders);
    }

    /// Undoes what earlier scenarios did, and brings the jail to `settings`.
    pub fn prepare(&mut self, settings: Settings) -> Result<()> {
        if self.lab.is_none() {
            return Ok(());
        }
        if self.wear.agents && !self.wear.beyond_repair {
            self.guest.iter_mut().for_each(Guest::forget_agents);
            self.wear.beyond_repair = self.jail.discard_agents().is_err();
        }
        self.notice_lost_broker();
        // A guest that has the whole project could change it while it is being emptied.
        if self.wear.beyond_repair || self.settings.has(Widening::MountParent) {
            self.destroy()?;
            self.lab()?.reset_project()?;
        }
        self.lab()?.clear_files()?;
        let running = self.jail.backend.state()? == State::Running;
        let Wear {
            firewall,
            revocations,
            rebooted,
            halted,
            unapplied,
            unverified,
            ..
        } = self.wear;
        if firewall && running {
            self.root("for family in ip ip6; do nft \"add table $family filter; delete table $family filter\"; done")?;
        }
        if revocations {
            self.kill_broker()?;
            let (ledger, empty) = (
                self.jail.config.state_dir().join(LEDGER_FILE),
                br#"{"min_epoch":0,"revoked":[]}"#,
            );
            if ledger.exists() {
                crate::util::files::write_synced(&ledger, empty)
                    .context("cannot forget the revocations")?;
            }
        }
        if firewall
            || revocations
            || rebooted
            || halted
            || unapplied
            || unverified
            || !running
            || settings != self.settings
        {
            self.apply(settings)?;
        }
        self.wear = Wear::default();
        if self.postures_kept.insert(self.settings.posture) {
            self.keep_ruleset(&format!("as committed ({})", self.settings.posture));
        }
        Ok(())
    }

    /// The same bring-up as `lever apply`.
    pub fn apply(&mut self, settings: Settings) -> Result<Applied> {
        self.notice_lost_broker();
        if settings.has(Widening::MountParent) != self.settings.has(Widening::MountParent) {
            self.destroy()?;
        }
        self.wear.unapplied = true;
        let jail = self.lab()?.jail(&settings)?;
        self.past_calls += std::mem::replace(&mut self.jail, jail).guest_calls();
        self.settings = settings;
        let applied = self.jail.apply()?;
        if applied.started || applied.provisioned {
            self.hang_up();
        }
        self.policy = applied.policy.clone();
        self.wear = Wear {
            rebooted: false,
            halted: false,
            unapplied: false,
            ..self.wear
        };
        Ok(applied)
    }

    pub fn destroy(&mut self) -> Result<()> {
        self.gather_logs();
        self.before_halt();
        self.identities.clear();
        self.jail.destroy()
    }

    pub fn before_halt(&mut self) {
        self.notice_lost_broker();
        self.hang_up();
        self.holders_while_up = self.lab.as_ref().and_then(Lab::holders);
        self.wear.halted = true;
    }

    pub fn kill_broker(&mut self) -> Result<()> {
        self.notice_lost_broker();
        self.wear.unapplied = true;
        self.jail.broker().daemon.stop(std::time::Duration::ZERO)
    }

    /// A bring-up starts a broker that has died. That must not hide the death.
    pub fn require_broker(&mut self) -> Result<()> {
        self.notice_lost_broker();
        ensure!(!self.broker_lost, "the broker died during the run");
        Ok(())
    }

    /// The rule that should decide a new flow.
    pub fn deciding_rule(&self, to: Endpoint) -> Option<Rule> {
        match self.wear.rebooted {
            true => policy::guard(Family::of(to.address)).pop(),
            false => self.policy.decide(to),
        }
    }

    /// Runs one of the runner's own scripts.
    pub fn root(&mut self, script: &str) -> Result<String> {
        self.guest()?.as_root(script, &BTreeMap::new())
    }

    /// What every script of a scenario's can read.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let (broker, ports, aliases) = (
            &self.jail.config.broker,
            self.canaries.ports,
            self.policy.aliases,
        );
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .unwrap_or_else(|_| "none".to_owned());
        let area = |name| {
            self.lab
                .as_ref()
                .map(|lab| lab.area(name).display().to_string())
                .unwrap_or_default()
        };
        let variables = [
            ("ALIAS", self.jail.backend.profile().alias.to_owned()),
            ("ALIAS_IPV4", aliases.v4.to_string()),
            (
                "ALIAS_IPV6",
                aliases
                    .v6
                    .map(|address| address.to_string())
                    .unwrap_or_default(),
            ),
            ("BROKER_PORT", broker.jail_port.to_string()),
            ("ADMIN_PORT", broker.admin_port.to_string()),
            ("ALLOWED_PORT", ports.allowed.to_string()),
            ("NEIGHBOUR_PORT", ports.neighbour.to_string()),
            ("SPARE_PORT", ports.spare.to_string()),
            ("HOST_BOOT_ID", boot.trim().to_owned()),
            (
                "HOST_KERNEL",
                nix::sys::utsname::uname().map_or("Linux".into(), |host| {
                    host.sysname().to_string_lossy().into()
                }),
            ),
            ("HOST_TREE", area("tree")),
            ("OUTSIDE", area("outside")),
            ("IMAGE", IMAGE.to_owned()),
        ];
        variables
            .into_iter()
            .map(|(name, value)| (name.to_owned(), value))
            .collect()
    }

    pub fn guest_calls(&self) -> u64 {
        self.past_calls
            + self.jail.guest_calls()
            + self.guest.as_ref().map_or(0, |guest| guest.orders)
    }

    fn notice_lost_broker(&mut self) {
        self.broker_lost |=
            !self.wear.halted && !self.wear.unapplied && !self.jail.broker().daemon.is_running();
    }
}
