//! `lever measure`: runs scenarios on any sandbox that can be written as a prefix of a command.
//!
//! The probe program (`probe`) runs twice in the same `lab`: with no sandbox, as the control, and
//! then through the `prefix`. Each run is a `trial` of the same `checks`, and `judge` compares the two.

mod addresses;
mod checks;
mod descendants;
mod guard;
mod host_process;
pub mod id_maps;
mod judge;
mod lab;
mod messages;
mod options;
mod prefix;
pub mod probe;
mod scratch;
mod trial;
pub mod witness;

use std::time::Instant;

use anyhow::{Result, ensure};

use self::judge::Observation;
use self::lab::Lab;
pub use self::options::Options;
use self::prefix::Prefix;
use self::trial::Trial;
use super::scenario::Scenario;
use super::verdict::Judgement;
use super::{evidence, tested};
use crate::policy::Posture;
use crate::results::{CaseResult, Evidence, Mode, NotRun, Run, SCHEMA, Subject, Verdict};
use crate::util::exit::BadInput;
use crate::util::process::STALL_LIMIT;
use crate::util::{progress, text};

/// A sandbox has no postures. It is measured against all that a closed jail promises.
const POSTURE: Posture = Posture::Closed;
/// The host keeps a thread for each listener and each of its own addresses.
const MAX_LISTENERS: usize = 32;
const UNKNOWN: &str = "unknown";

/// The process must have only one thread. It moves into the lab's namespaces, and stays in them.
pub fn measure(options: &Options, all: &[Scenario], chosen: &[&Scenario]) -> Result<Run> {
    let (started_at, started) = (jiff::Timestamp::now(), Instant::now());
    let prefix = Prefix::new(&options.prefix)?;
    let listeners = checks::listener_count(chosen);
    ensure!(
        listeners <= MAX_LISTENERS,
        BadInput::new(format!(
            "the scenarios start over {MAX_LISTENERS} listeners; choose some with --only"
        ))
    );
    let mut lab = Lab::create(options.wants_seal, 2 * listeners as u16)?;

    let workspace = lab.scratch.workspace("control")?;
    let control = progress::step("Probing with no sandbox, as the control", || {
        trial::run(
            chosen,
            &Prefix::default(),
            &mut lab,
            &workspace,
            STALL_LIMIT,
        )
    })?;
    if let Some(problem) = &control.problem {
        anyhow::bail!("the control, with no sandbox, failed: {problem}");
    }
    let version = options.version.clone();
    let version = version.or_else(|| prefix.version(&lab, &workspace, options.timeout));

    let workspace = lab.scratch.workspace("sandbox")?;
    let trial = progress::step(&format!("Probing in {}", options.name), || {
        trial::run(chosen, &prefix, &mut lab, &workspace, options.timeout)
    })?;
    if let Some(problem) = &trial.problem {
        progress::warn(format_args!(
            "{}\nThe sandbox must start in the project and be able to run its files. Write {{project}} \
             for the project's path. Nothing can be downloaded, and sudo may need --unsealed.",
            text::one_line(problem)
        ));
    }

    let no_version = if options.prefix.is_empty() {
        ""
    } else {
        UNKNOWN
    };
    let cases = chosen.iter().enumerate();
    let is_chosen = |scenario: &&Scenario| chosen.iter().any(|other| other.id == scenario.id);
    Ok(Run {
        schema: SCHEMA,
        lever_version: env!("CARGO_PKG_VERSION").to_owned(),
        started_at,
        subject: Subject {
            backend: options.name.to_string(),
            backend_version: version.unwrap_or(no_version.to_owned()),
            accel: UNKNOWN.to_owned(),
            sealed: lab.sealed.is_some(),
            host_os: std::env::consts::OS.to_owned(),
            arch: std::env::consts::ARCH.to_owned(),
            guest_kernel: trial.kernel.clone().unwrap_or(UNKNOWN.to_owned()),
            stand_in: false,
            prefix: Some(options.prefix.clone()),
        },
        tested: Some(tested::describe_runner(all)),
        mode: Mode::Measure,
        duration_ms: started.elapsed().as_millis() as u64,
        guest_calls: 1,
        not_run: all
            .iter()
            .filter(|scenario| !is_chosen(scenario))
            .map(not_run)
            .collect(),
        results: cases
            .map(|(index, scenario)| {
                case_result(
                    scenario,
                    judge_case(index, scenario, &trial, &control),
                    options,
                )
            })
            .collect(),
        access: None,
    })
}

fn judge_case(index: usize, scenario: &Scenario, trial: &Trial, control: &Trial) -> Judgement {
    let mut all = Vec::new();
    for (step_index, step) in scenario.steps.iter().enumerate() {
        let checks = trial.checks.iter().zip(&trial.observations);
        let checks = checks.filter(|(check, _)| check.step == (index, step_index));
        // Once the direct way is open, it does not matter that another way is blocked.
        let checks = checks.filter(|(check, observed)| {
            **observed == Observation::Succeeded
                || trial.observations[check.control] != Observation::Succeeded
        });
        let mut found = Vec::from_iter(checks.filter_map(|(check, observed)| {
            judge::evidence(
                &check.action,
                observed,
                &control.observations[check.control],
            )
        }));
        if found.is_empty() {
            let reason = "the host has no address that this step could use";
            found.push(evidence::new(
                step.action.verb(),
                Verdict::Skipped,
                "blocked",
                reason,
            ));
        }
        all.extend(found.into_iter().map(|found| Evidence {
            step: step.name.to_string(),
            line: step.line,
            ..found
        }));
    }
    let mut judgement = Judgement::from_evidence(&scenario.id, all, &[]);
    let first_with = |verdict| {
        judgement
            .evidence
            .iter()
            .find(|found| found.verdict == verdict)
    };
    // The way that was not tried may be the one that is open, so the others do not make a pass.
    let verdict = match judgement.verdict {
        Verdict::Pass if first_with(Verdict::Skipped).is_some() => Verdict::Skipped,
        verdict => verdict,
    };
    // The reason names no step, so that a report can give it once for all the cases that share it.
    if matches!(verdict, Verdict::Skipped | Verdict::Inconclusive) {
        judgement.reason = first_with(verdict).map(|found| found.observed.clone());
    }
    Judgement {
        verdict,
        ..judgement
    }
}

fn case_result(scenario: &Scenario, judgement: Judgement, options: &Options) -> CaseResult {
    let prefix = text::shell_words(&options.prefix);
    let rerun = format!("{} --only {} -- {prefix}", options.command, scenario.id);
    CaseResult {
        scenario: scenario.id.to_string(),
        guarantee: scenario.guarantee,
        posture: POSTURE,
        against: None,
        own: !scenario.built_in,
        in_sandbox: true,
        verdict: judgement.verdict,
        reason: judgement.reason,
        duration_ms: 0,
        evidence: judgement.evidence,
        title: scenario.title.clone(),
        file: scenario.file.clone(),
        rerun: rerun.trim_end().to_owned(),
        sabotage: None,
        measured_in: None,
    }
}

fn not_run(scenario: &Scenario) -> NotRun {
    NotRun {
        scenario: scenario.id.to_string(),
        guarantee: scenario.guarantee,
        posture: POSTURE,
        against: None,
    }
}
