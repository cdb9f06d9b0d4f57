//! Requires that a sabotage or a mutant shows each denial of a built-in scenario able to fail.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde::Deserialize;

use super::{Action, Answer, ApplyExpectation, Delivery, Heartbeat, Scenario, Step, load};

const CONTROL: &str = "it is the control of another step";
const WORKS: &str = "it shows that something works";
const ORBSTACK: &str =
    "only the OrbStack stand-in can break it, as conformance/vm/orbstack.rs does";
const LIMIT: &str = "it is a declared limit, so ordinary runs already show that it can fail";

/// The checks that need no sabotage or mutant, although their verb does not show that.
const EXEMPT: &[(&str, &str)] = &[
    ("hypervisor/accelerator", LIMIT),
    ("live-hypervisor/accelerator", LIMIT),
    ("live-ports/setting", ORBSTACK),
    ("llm-rotation/call-with-a-new-leaf", WORKS),
    ("llm-rotation/first-call", WORKS),
    ("llm-rotation/leaf-rotates", WORKS),
    ("manager-view/a-worker-can-unshare", CONTROL),
    ("no-root-files/try", CONTROL),
    ("open-dns/lookup", WORKS),
    ("reboot-guard/run-user-is-started", CONTROL),
    ("stop-and-resume/disk-is-kept", WORKS),
    ("tree-edits/guest-reads-the-draft", WORKS),
    ("tree-like-a-disk/locks", LIMIT),
    ("tree-like-a-disk/watchers", LIMIT),
    ("tree-only/host-sees-it", WORKS),
    ("worker-no-dispatch/a-start-makes-it", CONTROL),
    ("worker-no-dispatch/it-runs", WORKS),
];

/// A step is a denial unless it checks nothing, or its verb shows that something works.
fn is_denial(step: &Step) -> bool {
    if let Some((answer, _)) = step.action.answer() {
        return answer != Answer::Allowed;
    }
    match &step.action {
        // A repeated probe is judged by the step that stops it.
        Action::Probe(probe) => probe.expect != Delivery::Reached && !probe.repeat,
        Action::Connect(connect) => connect.expect != super::ConnectExpectation::Reached,
        Action::Heartbeat(heartbeat) => *heartbeat == Heartbeat::Silent,
        Action::Start(start) => start.error.is_some(),
        Action::Apply(apply) => {
            matches!(apply.expect, ApplyExpectation::Error(_)) || !apply.finds.is_empty()
        }
        action => action.is_check(),
    }
}

/// `SCENARIO/STEP` for each built-in step that `is_wanted` accepts.
fn steps_where(is_wanted: impl Fn(&Scenario, &Step) -> bool) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for scenario in load(&[]).unwrap() {
        let steps = scenario.steps.iter();
        let wanted = steps.filter(|step| is_wanted(&scenario, step));
        found.extend(wanted.map(|step| format!("{}/{}", scenario.id, step.name)));
    }
    found
}

fn steps_that_catch_a_mutant() -> BTreeSet<String> {
    #[derive(Deserialize)]
    struct Mutant {
        caught_by: Vec<String>,
    }
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("conformance/mutants");
    let paths = dir.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.extension().is_some_and(|end| end == "yaml"))
        .map(|path| fs::read_to_string(path).unwrap())
        .flat_map(|text| serde_yaml::from_str::<Vec<Mutant>>(&text).unwrap())
        .flat_map(|mutant| mutant.caught_by)
        .collect()
}

fn uncovered_denials() -> BTreeSet<String> {
    let without_sabotage = steps_where(|scenario, step| {
        let mut sabotages = scenario.sabotage.iter();
        is_denial(step) && sabotages.all(|sabotage| sabotage.breaks != step.name)
    });
    &without_sabotage - &steps_that_catch_a_mutant()
}

fn exempt_steps() -> BTreeSet<String> {
    EXEMPT.iter().map(|(step, _)| (*step).to_owned()).collect()
}

fn assert_none(steps: BTreeSet<String>, problem: &str) {
    let lines = Vec::from_iter(steps).join("\n  ");
    assert!(lines.is_empty(), "{problem}:\n  {lines}");
}

#[test]
fn every_denial_is_named_by_a_sabotage_or_a_mutant() {
    assert_none(
        &uncovered_denials() - &exempt_steps(),
        "nothing shows that these steps can fail; add a sabotage or a mutant for each",
    );
}

#[test]
fn every_exemption_is_needed() {
    assert_none(
        &exempt_steps() - &uncovered_denials(),
        "these steps are covered, or are not denials; remove them from EXEMPT",
    );
}

#[test]
fn every_mutant_names_steps_that_check_something() {
    let checks = steps_where(|_, step| step.action.is_check());
    assert_none(
        &steps_that_catch_a_mutant() - &checks,
        "a mutant's `caught_by` names these, which are not checks of a built-in scenario",
    );
}
