//! Runs the cases of one run, prints progress, and collects the result.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;

use super::case::Case;
use super::lab::seal;
use super::scenario::{Sabotage, Scenario, applies_to};
use super::schedule::Schedule;
use super::under_test::JailUnderTest;
use super::verdict::Judgement;
use crate::config::BackendKind;
use crate::policy::Posture;
use crate::results::{CaseResult, Mode, NotRun, Run, SCHEMA, Subject, Verdict};
use crate::util::process::interrupted;
use crate::util::{process, progress, text};

/// After this many failed bring-ups in a row, the remaining cases are not tried.
const MAX_FAILED_BRING_UPS: u32 = 2;
/// The sabotage name of a self-test entry that belongs to no sabotage.
const NO_SABOTAGE: &str = "none";

pub struct Runner<'a> {
    mode: Mode,
    command: &'a str,
    started_at: jiff::Timestamp,
    started: Instant,
    pub subject: Subject,
    /// The entries of each case that has finished, by the case's index in the schedule.
    finished: BTreeMap<usize, Vec<CaseResult>>,
    failed_bring_ups: u32,
}

impl<'a> Runner<'a> {
    pub fn new(mode: Mode, command: &'a str, backend: BackendKind) -> Self {
        let unknown = || "unknown".to_owned();
        let subject = Subject {
            backend: backend.to_string(),
            backend_version: unknown(),
            accel: unknown(),
            sealed: false,
            host_os: std::env::consts::OS.to_owned(),
            arch: std::env::consts::ARCH.to_owned(),
            guest_kernel: unknown(),
            // OrbStack exists only for macOS, so on any other host `orb` must be a test double.
            stand_in: backend == BackendKind::Orbstack && !cfg!(target_os = "macos"),
            prefix: None,
        };
        Self {
            mode,
            command,
            subject,
            started_at: jiff::Timestamp::now(),
            started: Instant::now(),
            finished: BTreeMap::new(),
            failed_bring_ups: 0,
        }
    }

    /// Fills in the fields of the subject that are known only once the jail is running.
    pub fn describe(&mut self, jail: &dyn JailUnderTest) -> Result<()> {
        self.subject.accel = jail.view().accel()?;
        self.subject.sealed = seal::is_sealed();
        self.subject.guest_kernel = jail.guest_kernel().to_owned();
        Ok(())
    }

    /// Returns an error only if the user interrupts the run.
    pub fn run_all(&mut self, jail: &mut dyn JailUnderTest, schedule: Schedule) -> Result<()> {
        let cases = schedule.cases_to_run(self.mode == Mode::SelfTest);
        for (number, &index) in (1..).zip(&cases) {
            let mut print = |line: String| print_progress(number, cases.len(), &line);
            let entries = self.run_one(jail, schedule, index, &mut print)?;
            self.record(schedule, index, entries);
        }
        Ok(())
    }

    /// Runs one case and, in a self-test, its sabotages. It passes a line about each to `report`.
    pub fn run_one(
        &mut self,
        jail: &mut dyn JailUnderTest,
        schedule: Schedule,
        index: usize,
        report: &mut dyn FnMut(String),
    ) -> Result<Vec<CaseResult>> {
        let (scenario, posture) = schedule.chosen[index];
        let case = Case {
            scenario,
            posture,
            sabotage: None,
        };
        let clean = self.run_case(jail, case, report)?;
        if self.mode != Mode::SelfTest {
            return Ok(vec![clean]);
        }
        self.run_sabotages(jail, schedule, index, &clean, report)
    }

    /// Stores a case's entries, and a copy for each other case that this one measures.
    pub fn record(&mut self, schedule: Schedule, index: usize, entries: Vec<CaseResult>) {
        for (other, &(_, posture)) in schedule.chosen.iter().enumerate() {
            if schedule.measured_by(other) != Some(index) || self.mode == Mode::SelfTest {
                continue;
            }
            let copy = |entry: &CaseResult| CaseResult {
                posture,
                measured_in: Some(entry.posture),
                duration_ms: 0,
                ..entry.clone()
            };
            self.finished
                .insert(other, entries.iter().map(copy).collect());
        }
        self.finished.insert(index, entries);
    }

    /// Marks each case that has not finished as inconclusive.
    pub fn mark_unfinished(&mut self, schedule: Schedule, reason: &str) {
        let is_self_test = self.mode == Mode::SelfTest;
        for index in schedule.cases_to_run(is_self_test) {
            if self.finished.contains_key(&index) {
                continue;
            }
            let (scenario, posture) = schedule.chosen[index];
            let result =
                Judgement::without_evidence(Verdict::Inconclusive, text::clip(reason, 800));
            let entry = CaseResult {
                sabotage: is_self_test.then(|| NO_SABOTAGE.to_owned()),
                ..self.case_result(scenario, posture, result)
            };
            self.record(schedule, index, vec![entry]);
        }
    }

    pub fn finish(self, guest_calls: u64, not_run: Vec<NotRun>) -> Run {
        Run {
            schema: SCHEMA,
            lever_version: env!("CARGO_PKG_VERSION").to_owned(),
            started_at: self.started_at,
            subject: self.subject,
            tested: None,
            mode: self.mode,
            duration_ms: self.started.elapsed().as_millis() as u64,
            guest_calls,
            not_run,
            results: self.finished.into_values().flatten().collect(),
            access: None,
        }
    }

    /// Returns an entry for each sabotage that applies in the posture of the `clean` run, and that
    /// the same scenario's case in another posture does not already stand for.
    fn run_sabotages(
        &mut self,
        jail: &mut dyn JailUnderTest,
        schedule: Schedule,
        index: usize,
        clean: &CaseResult,
        report: &mut dyn FnMut(String),
    ) -> Result<Vec<CaseResult>> {
        let (scenario, posture) = schedule.chosen[index];
        let mut entries = Vec::new();
        let backend = jail.config().backend;
        let sabotages_in = |posture: Posture| -> Vec<&Sabotage> {
            let applies = |sabotage: &&Sabotage| {
                sabotage.postures.contains(&posture) && applies_to(&sabotage.backends, backend)
            };
            scenario.sabotage.iter().filter(applies).collect()
        };
        let untested = |name: &str, verdict, reason: &str| CaseResult {
            sabotage: Some(name.to_owned()),
            verdict,
            reason: Some(reason.to_owned()),
            evidence: Vec::new(),
            ..clean.clone()
        };
        let clean_reason = clean.reason.as_deref().unwrap_or_default();
        let clean_failure = format!("the clean run said {}: {clean_reason}", clean.verdict);

        let has_no_sabotage = schedule
            .chosen
            .iter()
            .filter(|(other, _)| other.id == scenario.id)
            .all(|&(_, posture)| sabotages_in(posture).is_empty());
        if clean.verdict <= Verdict::Limit && has_no_sabotage {
            let reason = "it names no sabotage for this backend and posture, so nothing shows that it can fail";
            entries.push(untested(NO_SABOTAGE, Verdict::Inconclusive, reason));
        }
        let mut sabotages = sabotages_in(posture);
        if let Some(earlier) = schedule.measured_by(index) {
            sabotages.retain(|sabotage| !sabotage.postures.contains(&schedule.chosen[earlier].1));
        }
        for &sabotage in &sabotages {
            let case = Case {
                scenario,
                posture,
                sabotage: Some(sabotage),
            };
            let entry = match clean.verdict {
                Verdict::Pass | Verdict::Limit => self.run_case(jail, case, report)?,
                Verdict::Skipped => untested(&sabotage.name, Verdict::Skipped, clean_reason),
                Verdict::Inconclusive | Verdict::Fail => {
                    untested(&sabotage.name, Verdict::Inconclusive, &clean_failure)
                }
            };
            entries.push(entry);
        }
        // Report a clean run that did not pass, even if no sabotage applies in this posture.
        if clean.verdict > Verdict::Limit && sabotages.is_empty() {
            entries.push(untested(NO_SABOTAGE, Verdict::Inconclusive, &clean_failure));
        }
        Ok(entries)
    }

    fn run_case(
        &mut self,
        jail: &mut dyn JailUnderTest,
        case: Case,
        report: &mut dyn FnMut(String),
    ) -> Result<CaseResult> {
        let sabotage = case.sabotage.map(|sabotage| sabotage.name.to_string());
        let mut label = format!("{} ({})", case.scenario.id, case.posture);
        if let Some(name) = &sabotage {
            label += &format!(" with {name}");
        }
        let started = Instant::now();
        let result = progress::with_spinner(&label, || self.try_case(jail, case));
        if interrupted() {
            return Err(process::Error::Interrupted.into());
        }
        let status = match (result.verdict, &sabotage) {
            (Verdict::Fail, Some(_)) => "caught".to_owned(),
            (Verdict::Pass | Verdict::Limit, Some(_)) => "NOT CAUGHT".to_owned(),
            (verdict, _) => verdict.to_string(),
        };
        report(format!(
            "{status:<7} {label}, {:.1} s",
            started.elapsed().as_secs_f32()
        ));
        Ok(CaseResult {
            duration_ms: started.elapsed().as_millis() as u64,
            sabotage,
            ..self.case_result(case.scenario, case.posture, result)
        })
    }

    /// Runs the case. If the jail does not come up, the case is inconclusive.
    fn try_case(&mut self, jail: &mut dyn JailUnderTest, case: Case) -> Judgement {
        if self.failed_bring_ups >= MAX_FAILED_BRING_UPS {
            return Judgement::without_evidence(
                Verdict::Inconclusive,
                "the jail no longer comes up",
            );
        }
        match case.run(jail) {
            Ok(result) => {
                self.failed_bring_ups = 0;
                result
            }
            Err(error) => {
                self.failed_bring_ups += 1;
                jail.disconnect();
                if let Some(lab) = jail.as_lab() {
                    lab.require_new_machine();
                }
                let reason = jail.redact(&format!("the jail did not come up: {error:#}"));
                Judgement::without_evidence(Verdict::Inconclusive, reason)
            }
        }
    }

    fn case_result(&self, scenario: &Scenario, posture: Posture, result: Judgement) -> CaseResult {
        let rerun = match self.mode {
            Mode::Verify | Mode::Policy | Mode::Measure => self.command.to_owned(),
            Mode::Acceptance | Mode::SelfTest => format!(
                "{} --only {} --posture {posture}",
                self.command, scenario.id
            ),
        };
        CaseResult {
            scenario: scenario.id.to_string(),
            guarantee: scenario.guarantee,
            posture,
            against: scenario.attacker(),
            own: !scenario.built_in,
            in_sandbox: false,
            verdict: result.verdict,
            reason: result.reason,
            duration_ms: 0,
            evidence: result.evidence,
            title: scenario.title.clone(),
            file: scenario.file.clone(),
            rerun,
            sabotage: None,
            measured_in: None,
        }
    }
}

pub fn print_progress(number: usize, total: usize, line: &str) {
    progress::say(format_args!("[{number:>2}/{total}] {line}"));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measure::scenario::{self, Selection};
    use crate::results::{Attacker, Guarantee};

    /// The result of a run in which every scenario of the backend passes.
    fn all_passing(scenarios: &[Scenario], backend: BackendKind) -> Run {
        let mut chosen = Selection::default().apply(scenarios).unwrap();
        chosen.retain(|(scenario, _)| applies_to(&scenario.backends, backend));
        let schedule = Schedule {
            chosen: &chosen,
            each_posture: false,
        };
        let mut runner = Runner::new(Mode::Acceptance, "lever acceptance", backend);
        for index in schedule.cases_to_run(false) {
            let (scenario, posture) = chosen[index];
            let passed = Judgement::without_evidence(Verdict::Pass, "");
            let entry = runner.case_result(scenario, posture, passed);
            runner.record(schedule, index, vec![entry]);
        }
        runner.finish(0, Vec::new())
    }

    /// This fails if a guarantee's strongest scenarios leave out a posture.
    #[test]
    fn a_full_run_can_show_the_strongest_attacker_of_each_guarantee() {
        let scenarios = scenario::load(&[]).unwrap();
        for backend in [BackendKind::Qemu, BackendKind::Lima, BackendKind::Orbstack] {
            let run = all_passing(&scenarios, backend);
            for guarantee in Guarantee::ALL {
                let cases = run
                    .results
                    .iter()
                    .filter(|case| case.guarantee == guarantee);
                let strongest = cases.filter_map(|case| case.against).max();
                assert!(
                    strongest >= guarantee.attacker(),
                    "{guarantee} on {backend}"
                );
                let held = run.holding(guarantee).unwrap().attacker;
                assert_eq!(held, strongest, "{guarantee} on {backend}");
            }
        }
    }

    #[test]
    fn a_users_scenario_sets_the_attacker_only_of_the_users_guarantee() {
        let dir = tempfile::tempdir().unwrap();
        for (id, guarantee) in [("a", "lan-unreachable"), ("b", "mine")] {
            let text = format!(
                "{{ id: {id}, guarantee: {guarantee}, against: guest-root, title: T, \
                 steps: [{{ name: s, verify: [] }}] }}"
            );
            std::fs::write(dir.path().join(format!("{id}.yaml")), text).unwrap();
        }
        let scenarios = scenario::load(&[dir.path().to_owned()]).unwrap();
        let run = all_passing(&scenarios, BackendKind::Lima);
        let held = |name: &str| run.holding(name.to_owned().try_into().unwrap())?.attacker;
        assert_eq!(held("lan-unreachable"), Some(Attacker::RunUser));
        assert_eq!(held("mine"), Some(Attacker::GuestRoot));
    }
}
