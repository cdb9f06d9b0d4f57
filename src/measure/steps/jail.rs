//! The `apply`, `verify`, `broker` and `machine` steps, which do what the jail's operator does.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Context, Result};

use super::expected_error::ExpectedError;
use crate::host::backend::Halt;
use crate::measure::evidence;
use crate::measure::lab::Lab;
use crate::measure::scenario::{Apply, ApplyExpectation, BrokerAction, MachineAction};
use crate::measure::under_test::JailUnderTest;
use crate::policy::{CHAIN, Drift, DriftKind, Family, Ruleset};
use crate::protocol::control::ListRuleset;
use crate::results::{Evidence, Verdict};

/// The kinds of drift in a firewall.
#[derive(PartialEq, Eq)]
struct DriftKinds(BTreeSet<DriftKind>);

/// A description of each VM setting that is wider than the config allows.
#[derive(Default, PartialEq, Eq)]
struct ConfigDrift(Vec<String>);

/// What a successful bring-up did to the firewall.
enum FirewallChange {
    Unchanged,
    Rebuilt(DriftKinds),
    /// The bring-up reported no commit, but the rules in the kernel are new.
    Unreported,
}

/// A bring-up that fails with an unexpected error makes the step inconclusive.
pub fn apply(lab: &mut Lab, step: &Apply) -> Result<Vec<Evidence>> {
    let mut settings = lab.settings();
    settings.posture = step.posture.unwrap_or(settings.posture);
    settings.spare_port = step.spare_port.unwrap_or(settings.spare_port);
    let rules_before = if step.expect == ApplyExpectation::Unchanged && !lab.is_halted() {
        Some(read_rules(lab)?)
    } else {
        None
    };
    let expected = describe_expectation(step);
    let applied = match (lab.apply(settings), &step.expect) {
        (Ok(applied), _) => applied,
        (Err(error), ApplyExpectation::Error(text)) if ExpectedError(text).matches(&error) => {
            return Ok(vec![evidence::new(
                "apply",
                Verdict::Pass,
                &expected,
                &expected,
            )]);
        }
        (Err(error), _) => return Err(error),
    };
    let change = if applied.committed {
        FirewallChange::Rebuilt(DriftKinds::of(&applied.drift))
    } else if let Some(before) = &rules_before
        && !are_same_rules(before, &read_rules(lab)?)
    {
        FirewallChange::Unreported
    } else {
        FirewallChange::Unchanged
    };
    let passed = match (&change, &step.expect) {
        (FirewallChange::Unchanged, ApplyExpectation::Unchanged) => true,
        (FirewallChange::Rebuilt(named), ApplyExpectation::Rebuilt) => {
            step.finds.iter().all(|kind| named.0.contains(kind))
        }
        _ => false,
    };
    let verdict = if passed { Verdict::Pass } else { Verdict::Fail };
    let mut found = evidence::new("apply", verdict, expected, change);
    if !applied.diff.is_empty() && (!passed || !step.finds.is_empty()) {
        found.diff = Some(applied.diff);
    }
    if passed && rules_before.is_some() {
        found.control =
            Some("the same rules are in the kernel, and their counters go on".to_owned());
    }
    found
        .figures
        .insert("guest_calls".to_owned(), applied.guest_calls);
    Ok(vec![found])
}

pub fn verify(jail: &dyn JailUnderTest, expected: &[DriftKind]) -> Result<Vec<Evidence>> {
    let check = jail.view().check()?;
    let mut firewall = evidence::compare(
        "verify the firewall",
        DriftKinds(expected.iter().copied().collect()),
        DriftKinds::of(&check.firewall.drift),
    );
    firewall.diff = Some(check.firewall.diff()).filter(|diff| !diff.is_empty());
    let machine = evidence::compare(
        "verify the machine",
        ConfigDrift::default(),
        ConfigDrift(check.config_drift),
    );
    Ok(vec![firewall, machine])
}

pub fn operate_broker(lab: &mut Lab, action: &BrokerAction) -> Result<()> {
    match action {
        BrokerAction::Revoke(agent) => lab.revoke(agent),
        BrokerAction::BumpEpoch => lab.bump_epoch(),
        BrokerAction::Restart => lab.restart_broker(),
        BrokerAction::Reload(reload) => lab.reload_broker(reload),
    }
}

pub fn operate_machine(lab: &mut Lab, action: MachineAction) -> Result<()> {
    match action {
        MachineAction::Reboot => lab.reboot(),
        MachineAction::Destroy => lab.destroy(),
        MachineAction::Stop => lab.stop(Halt::Shutdown),
        MachineAction::Kill => lab.stop(Halt::PowerCut),
    }
}

fn describe_expectation(step: &Apply) -> String {
    match &step.expect {
        ApplyExpectation::Unchanged => FirewallChange::Unchanged.to_string(),
        ApplyExpectation::Rebuilt if step.finds.is_empty() => "rebuilt".to_owned(),
        ApplyExpectation::Rebuilt => {
            let kinds = DriftKinds(step.finds.iter().copied().collect());
            FirewallChange::Rebuilt(kinds).to_string()
        }
        ApplyExpectation::Error(text) => ExpectedError(text).to_string(),
    }
}

fn read_rules(lab: &mut Lab) -> Result<Ruleset> {
    Ruleset::parse(&lab.client()?.ask(ListRuleset)?).context("the guest's ruleset cannot be read")
}

/// Whether no commit happened between two readings. A commit gives every rule a new handle and
/// resets its counter.
fn are_same_rules(before: &Ruleset, after: &Ruleset) -> bool {
    Family::BOTH.into_iter().all(|family| {
        let before = before.chain(family, CHAIN);
        let after = after.chain(family, CHAIN);
        let same = before
            .iter()
            .zip(&after)
            .all(|(old, new)| old.handle == new.handle && old.packets <= new.packets);
        same && !before.is_empty() && before.len() == after.len()
    })
}

impl DriftKinds {
    fn of(drift: &[Drift]) -> Self {
        Self(drift.iter().map(|drift| drift.kind).collect())
    }
}

impl fmt::Display for DriftKinds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("no drift");
        }
        let names: Vec<_> = self.0.iter().map(DriftKind::to_string).collect();
        f.write_str(&names.join(", "))
    }
}

impl fmt::Display for ConfigDrift {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("as intended");
        }
        f.write_str(&self.0.join("; "))
    }
}

impl fmt::Display for FirewallChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unchanged => f.write_str("unchanged"),
            Self::Rebuilt(kinds) => write!(f, "rebuilt, for {kinds}"),
            Self::Unreported => f.write_str("called unchanged, but the rules are new"),
        }
    }
}
