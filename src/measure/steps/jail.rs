//! The steps that act as the jail's operator.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::config::BackendKind;
use crate::host::backend::{Halt, State};
use crate::host::broker::Admin;
use crate::measure::finding::{compared, finding};
use crate::measure::probe::READ_RULESET;
use crate::measure::scenario::{Apply, BrokerOrder, MachineOrder, Outcome};
use crate::measure::stage::Stage;
use crate::policy::{CHAIN, Drift, DriftKind, Family, Ruleset};
use crate::results::{Evidence, Verdict};
use crate::util::process::{interrupted, wait_until};

const BOOT_LIMIT: Duration = Duration::from_secs(3600);
/// `/run` is emptied by a reboot. The kernel's boot id may not change, where the kernel is shared.
const BEFORE_REBOOT: &str = "/run/lever-before-reboot";

pub fn apply(stage: &mut Stage, apply: &Apply) -> Result<Vec<Evidence>> {
    let mut settings = stage.settings();
    settings.posture = apply.posture.unwrap_or(settings.posture);
    settings.spare_port = apply.spare_port.unwrap_or(settings.spare_port);
    let before = (apply.expect == Outcome::Unchanged && !stage.wear.halted)
        .then(|| rules(stage))
        .transpose()?;
    let expected = match &apply.expect {
        Outcome::Unchanged => "unchanged".to_owned(),
        Outcome::Rebuilt if apply.finds.is_empty() => "rebuilt".to_owned(),
        Outcome::Rebuilt => format!("rebuilt, for {}", listed(apply.finds.iter().copied())),
        Outcome::Error(text) => format!("an error: {text}"),
    };
    let applied = match (stage.apply(settings), &apply.expect) {
        (Err(error), Outcome::Error(text))
            if format!("{error:#}").contains(text) && !interrupted() =>
        {
            return Ok(vec![compared("apply", &expected, &expected)]);
        }
        (applied, _) => applied?,
    };
    let named = kinds(&applied.drift);
    let (held, observed) = match (applied.committed, &before) {
        (true, _) => {
            let held = apply.expect == Outcome::Rebuilt
                && apply.finds.iter().all(|kind| named.contains(kind));
            (held, format!("rebuilt, for {}", listed(named)))
        }
        (false, Some(before)) if !go_on(before, &rules(stage)?) => {
            (false, "called unchanged, but the rules are new".to_owned())
        }
        (false, _) => (apply.expect == Outcome::Unchanged, "unchanged".to_owned()),
    };
    let mut found = finding(
        "apply",
        if held { Verdict::Pass } else { Verdict::Fail },
        expected,
        observed,
    );
    found.diff =
        Some(applied.diff).filter(|diff| !diff.is_empty() && (!held || !apply.finds.is_empty()));
    found.control = (held && before.is_some())
        .then(|| "the same rules are in the kernel, and their counters go on".to_owned());
    found
        .figures
        .insert("guest_calls".to_owned(), applied.guest_calls);
    Ok(vec![found])
}

pub fn verify(stage: &mut Stage, expected: &[DriftKind]) -> Result<Vec<Evidence>> {
    let check = stage.jail.check()?;
    let mut drift = compared(
        "verify the firewall",
        listed(expected.iter().copied()),
        listed(kinds(&check.firewall.drift)),
    );
    drift.diff = Some(check.firewall.diff()).filter(|diff| !diff.is_empty());
    let intended = "as intended";
    let machine = if check.widenings.is_empty() {
        intended.to_owned()
    } else {
        check.widenings.join("; ")
    };
    Ok(vec![
        drift,
        compared("verify the machine", intended, machine),
    ])
}

pub fn order_broker(stage: &mut Stage, order: &BrokerOrder) -> Result<()> {
    stage.lab()?;
    stage.require_broker()?;
    let admin = Admin::new(&stage.jail.config);
    match order {
        BrokerOrder::Revoke(agent) => {
            stage.wear.revocations = true;
            admin.revoke(agent)?;
        }
        BrokerOrder::BumpEpoch => admin.bump_epoch()?,
        BrokerOrder::Restart => {
            stage.kill_broker()?;
            ensure!(
                stage
                    .jail
                    .broker()
                    .ensure(&stage.jail.broker_names(&stage.policy))?,
                "the broker did not stop"
            );
            stage.wear.unapplied = false;
        }
    }
    Ok(())
}

pub fn order_machine(stage: &mut Stage, order: MachineOrder) -> Result<()> {
    stage.lab()?;
    let halt = match order {
        MachineOrder::Reboot => return reboot(stage),
        MachineOrder::Destroy => return stage.destroy(),
        MachineOrder::Stop => Halt::Shutdown,
        MachineOrder::Kill => Halt::PowerCut,
    };
    stage.before_halt();
    stage.jail.stop(halt)
}

fn reboot(stage: &mut Stage) -> Result<()> {
    stage.root(&format!(": >{BEFORE_REBOOT}"))?;
    stage.hang_up();
    stage.wear.rebooted = true;
    // The connection may end before the command does.
    let _ = stage
        .jail
        .root_shell("systemctl --no-block reboot", false)?
        .output(Duration::from_secs(30));
    let rebooted = wait_until(BOOT_LIMIT, || {
        // OrbStack may call a machine stopped in the middle of its reboot, and starts it for a command.
        let may_be_down = stage.jail.config.backend == BackendKind::Orbstack;
        ensure!(
            may_be_down || stage.jail.backend.state()? == State::Running,
            "the machine stopped"
        );
        let ask = stage
            .jail
            .root_shell(&format!("[ -e {BEFORE_REBOOT} ] || echo rebooted"), false)?;
        Ok(ask
            .run(Duration::from_secs(60))
            .is_ok_and(|answer| answer.trim() == "rebooted"))
    })?;
    ensure!(
        rebooted,
        "the guest did not come back within {} s",
        BOOT_LIMIT.as_secs()
    );
    let settle = "systemctl is-system-running --wait; /usr/lib/systemd/systemd-networkd-wait-online --any --ipv4 --ipv6 --timeout=20";
    stage
        .jail
        .root_shell(settle, false)?
        .output(BOOT_LIMIT)
        .map(drop)
        .context("the guest did not finish booting")
}

fn rules(stage: &mut Stage) -> Result<Ruleset> {
    Ruleset::parse(&stage.root(READ_RULESET)?).context("the guest's ruleset cannot be read")
}

/// A commit gives every rule a new handle, and a counter of zero.
fn go_on(before: &Ruleset, after: &Ruleset) -> bool {
    Family::BOTH.into_iter().all(|family| {
        let (before, after) = (before.chain(family, CHAIN), after.chain(family, CHAIN));
        let same = before
            .iter()
            .zip(&after)
            .all(|(old, new)| old.handle == new.handle && old.packets <= new.packets);
        same && !before.is_empty() && before.len() == after.len()
    })
}

fn kinds(drift: &[Drift]) -> BTreeSet<DriftKind> {
    drift.iter().map(|drift| drift.kind).collect()
}

fn listed(kinds: impl IntoIterator<Item = DriftKind>) -> String {
    let names: Vec<_> = BTreeSet::from_iter(kinds)
        .iter()
        .map(DriftKind::to_string)
        .collect();
    if names.is_empty() {
        "no drift".to_owned()
    } else {
        names.join(", ")
    }
}
