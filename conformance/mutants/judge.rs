//! Decides whether a run caught a mutant. This module does no I/O.

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::mutant::StepId;

/// The parts of a result that decide a catch.
#[derive(Deserialize)]
pub struct Run {
    /// The exit code of `lever acceptance`.
    #[serde(skip)]
    pub code: i32,
    pub results: Vec<Case>,
}

#[derive(Deserialize)]
pub struct Case {
    pub scenario: String,
    reason: Option<String>,
    evidence: Vec<Evidence>,
}

#[derive(Deserialize)]
struct Evidence {
    step: String,
    verdict: String,
    observed: String,
}

/// Fails unless the run exited with 1, and the step failed with `observed` in what it observed.
pub fn require_catch(run: &Run, step: &StepId, observed: Option<&str>) -> Result<()> {
    let wanted = observed.unwrap_or_default();
    let is_catch = |found: &Evidence| found.verdict == "fail" && found.observed.contains(wanted);
    let with = observed.map_or(String::new(), |text| format!(" with `{text}`"));
    ensure!(
        evidence_of(&run.results, step).any(is_catch),
        "{step} did not fail{with}:{}",
        describe(&run.results, step)
    );
    ensure!(
        run.code == 1,
        "{step} failed, but lever exited with {} in place of 1",
        run.code
    );
    Ok(())
}

/// Fails unless the step measured something, and all that it measured passed.
pub fn require_pass(cases: &[Case], step: &StepId) -> Result<()> {
    let mut measured = evidence_of(cases, step)
        .filter(|found| found.verdict != "skipped")
        .peekable();
    ensure!(
        measured.peek().is_some() && measured.all(|found| found.verdict == "pass"),
        "{step} does not pass without the mutant either:{}",
        describe(cases, step)
    );
    Ok(())
}

fn evidence_of<'a>(cases: &'a [Case], step: &'a StepId) -> impl Iterator<Item = &'a Evidence> {
    cases
        .iter()
        .filter(|case| case.scenario == step.scenario)
        .flat_map(|case| &case.evidence)
        .filter(|found| found.step == step.step)
}

/// A line for each distinct observation of the step, and for each reason that its scenario gave.
fn describe(cases: &[Case], step: &StepId) -> String {
    let observations = evidence_of(cases, step)
        .map(|found| format!("\n  {}: {:?}", found.verdict, found.observed));
    let reasons = cases
        .iter()
        .filter(|case| case.scenario == step.scenario)
        .filter_map(|case| case.reason.as_ref())
        .map(|reason| format!("\n  the scenario's reason: {reason:?}"));
    let lines = std::collections::BTreeSet::from_iter(observations.chain(reasons));
    lines.into_iter().collect()
}

/// Tests the two rules above on results that must not count.
pub fn check_rules() -> Result<()> {
    let run = |code, verdicts: &[&str]| {
        let evidence = verdicts.iter().map(|verdict| Evidence {
            step: "lan".to_owned(),
            verdict: (*verdict).to_owned(),
            observed: "reached".to_owned(),
        });
        let case = Case {
            scenario: "egress".to_owned(),
            reason: None,
            evidence: evidence.collect(),
        };
        Run {
            code,
            results: vec![case],
        }
    };
    let id = |text: &str| StepId::try_from(text.to_owned()).unwrap();
    let step = id("egress/lan");

    let failed = run(1, &["pass", "fail"]);
    require_catch(&failed, &step, None)?;
    require_catch(&failed, &step, Some("reached"))?;
    ensure!(require_catch(&failed, &step, Some("dropped")).is_err());
    ensure!(require_catch(&failed, &id("egress/host"), None).is_err());
    ensure!(require_catch(&failed, &id("ingress/lan"), None).is_err());
    ensure!(require_catch(&run(0, &["fail"]), &step, None).is_err());
    ensure!(require_catch(&run(3, &["fail"]), &step, None).is_err());
    let others = run(1, &["skipped", "pass", "limit", "inconclusive"]);
    ensure!(require_catch(&others, &step, None).is_err());

    require_pass(&run(0, &["pass", "skipped"]).results, &step)?;
    for verdicts in [
        &[][..],
        &["skipped"],
        &["pass", "limit"],
        &["pass", "inconclusive"],
        &["pass", "fail"],
    ] {
        let passes = require_pass(&run(0, verdicts).results, &step).is_ok();
        ensure!(!passes, "{verdicts:?} counts as a control");
    }
    Ok(())
}
