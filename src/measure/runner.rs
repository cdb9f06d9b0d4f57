//! Running trials in order, with progress, and writing down what each found.

use std::time::Instant;

use anyhow::Result;

use super::lab::seal;
use super::stage::Stage;
use super::trial::{Ruling, Trial};
use crate::config::BackendKind;
use crate::measure::scenario::{Sabotage, Scenario, applies_to};
use crate::policy::Posture;
use crate::results::{Entry, Mode, NotRun, Run, SCHEMA, Subject, Verdict};
use crate::util::process::interrupted;
use crate::util::{process, progress};

/// A jail that has failed to come up this many times in a row is not tried again.
const BRING_UP_TRIES: u32 = 2;

pub struct Session<'a> {
    mode: Mode,
    command: &'a str,
    started: (jiff::Timestamp, Instant),
    pub subject: Subject,
    entries: Vec<Entry>,
    /// How many of the chosen scenarios have all their entries.
    finished: usize,
    failed_bring_ups: u32,
}

impl<'a> Session<'a> {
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
            // OrbStack exists only for macOS.
            stand_in: backend == BackendKind::Orbstack && !cfg!(target_os = "macos"),
        };
        let started = (jiff::Timestamp::now(), Instant::now());
        Self {
            mode,
            command,
            subject,
            started,
            entries: Vec::new(),
            finished: 0,
            failed_bring_ups: 0,
        }
    }

    /// Fills in what only a running jail can tell.
    pub fn describe(&mut self, stage: &Stage) -> Result<()> {
        self.subject.accel = stage.jail.backend.accel()?;
        self.subject.sealed = seal::is_sealed();
        self.subject.guest_kernel.clone_from(&stage.guest_kernel);
        Ok(())
    }

    /// Marks each chosen scenario that has not finished as inconclusive.
    pub fn abandon(&mut self, chosen: &[(&Scenario, Posture)], why: &str) {
        for &(scenario, posture) in chosen.iter().skip(self.finished) {
            let ruling =
                Ruling::without_evidence(Verdict::Inconclusive, crate::util::text::clip(why, 800));
            let sabotage = (self.mode == Mode::SelfTest).then(|| "none".to_owned());
            self.entries.push(Entry {
                sabotage,
                ..self.entry(scenario, posture, ruling)
            });
        }
    }

    pub fn run_all(&mut self, stage: &mut Stage, chosen: &[(&Scenario, Posture)]) -> Result<()> {
        for (number, &(scenario, posture)) in (1..).zip(chosen) {
            let place = format!("[{number:>2}/{}]", chosen.len());
            let clean = self.run(
                stage,
                &place,
                &Trial {
                    scenario,
                    posture,
                    sabotage: None,
                },
            )?;
            if self.mode == Mode::SelfTest {
                let postures = chosen
                    .iter()
                    .filter(|(other, _)| other.id == scenario.id)
                    .map(|(_, posture)| *posture);
                self.sabotage(stage, &place, scenario, &Vec::from_iter(postures), clean)?;
            } else {
                self.entries.push(clean);
            }
            self.finished += 1;
        }
        Ok(())
    }

    pub fn finish(self, guest_calls: u64, not_run: Vec<NotRun>) -> Run {
        Run {
            schema: SCHEMA,
            lever_version: env!("CARGO_PKG_VERSION").to_owned(),
            started_at: self.started.0,
            subject: self.subject,
            mode: self.mode,
            duration_ms: self.started.1.elapsed().as_millis() as u64,
            guest_calls,
            not_run,
            results: self.entries,
        }
    }

    fn sabotage(
        &mut self,
        stage: &mut Stage,
        place: &str,
        scenario: &Scenario,
        chosen: &[Posture],
        clean: Entry,
    ) -> Result<()> {
        let (posture, backend) = (clean.posture, stage.jail.config.backend);
        let untested = |name: &str, verdict, reason: String| Entry {
            sabotage: Some(name.to_owned()),
            verdict,
            reason: Some(reason),
            evidence: Vec::new(),
            ..clean.clone()
        };
        let ever_applies = |sabotage: &Sabotage| {
            applies_to(&sabotage.backends, backend)
                && chosen
                    .iter()
                    .any(|posture| sabotage.postures.contains(posture))
        };
        if clean.verdict <= Verdict::Limit && !scenario.sabotage.iter().any(ever_applies) {
            let reason =
                "it names no sabotage for this backend and posture, so nothing shows that it can fail"
                    .to_owned();
            self.entries
                .push(untested("none", Verdict::Inconclusive, reason));
        }
        let applies = |sabotage: &&Sabotage| {
            sabotage.postures.contains(&posture) && applies_to(&sabotage.backends, backend)
        };
        for sabotage in scenario.sabotage.iter().filter(applies) {
            let why = clean.reason.as_deref().unwrap_or_default();
            let entry = match clean.verdict {
                Verdict::Pass | Verdict::Limit => self.run(
                    stage,
                    place,
                    &Trial {
                        scenario,
                        posture,
                        sabotage: Some(sabotage),
                    },
                )?,
                Verdict::Skipped => untested(&sabotage.name, Verdict::Skipped, why.to_owned()),
                verdict => untested(
                    &sabotage.name,
                    Verdict::Inconclusive,
                    format!("the clean run said {verdict}: {why}"),
                ),
            };
            self.entries.push(entry);
        }
        // A clean run that fails is news even where no sabotage follows it.
        if clean.verdict > Verdict::Limit
            && !scenario.sabotage.iter().any(|sabotage| applies(&sabotage))
        {
            let reason = format!(
                "the clean run said {}: {}",
                clean.verdict,
                clean.reason.as_deref().unwrap_or_default()
            );
            self.entries
                .push(untested("none", Verdict::Inconclusive, reason));
        }
        Ok(())
    }

    fn run(&mut self, stage: &mut Stage, place: &str, trial: &Trial) -> Result<Entry> {
        let Trial {
            scenario,
            posture,
            sabotage,
        } = *trial;
        let sabotage = sabotage.map(|sabotage| sabotage.name.to_string());
        let label = format!(
            "{} ({posture}){}",
            scenario.id,
            sabotage
                .as_ref()
                .map(|name| format!(" with {name}"))
                .unwrap_or_default()
        );
        let started = Instant::now();
        let ruling = progress::ticking(&label, || self.rule(stage, trial));
        if interrupted() {
            return Err(process::Error::Interrupted.into());
        }
        let word = match (ruling.verdict, &sabotage) {
            (Verdict::Fail, Some(_)) => "caught".to_owned(),
            (Verdict::Pass | Verdict::Limit, Some(_)) => "NOT CAUGHT".to_owned(),
            (verdict, _) => verdict.to_string(),
        };
        progress::say(format_args!(
            "{place} {word:<7} {label}, {:.1} s",
            started.elapsed().as_secs_f32()
        ));
        let duration_ms = started.elapsed().as_millis() as u64;
        Ok(Entry {
            duration_ms,
            sabotage,
            ..self.entry(scenario, posture, ruling)
        })
    }

    fn entry(
        &self,
        scenario: &Scenario,
        posture: Posture,
        Ruling {
            verdict,
            reason,
            evidence,
        }: Ruling,
    ) -> Entry {
        let rerun = match self.mode {
            Mode::Verify => self.command.to_owned(),
            _ => format!(
                "{} --only {} --posture {posture}",
                self.command, scenario.id
            ),
        };
        Entry {
            scenario: scenario.id.to_string(),
            guarantee: scenario.guarantee,
            posture,
            verdict,
            reason,
            duration_ms: 0,
            evidence,
            title: scenario.title.clone(),
            file: scenario.file.clone(),
            rerun,
            sabotage: None,
        }
    }

    fn rule(&mut self, stage: &mut Stage, trial: &Trial) -> Ruling {
        if self.failed_bring_ups >= BRING_UP_TRIES {
            return Ruling::without_evidence(Verdict::Inconclusive, "the jail no longer comes up");
        }
        match trial.run(stage) {
            Ok(ruling) => {
                self.failed_bring_ups = 0;
                ruling
            }
            Err(error) => {
                self.failed_bring_ups += 1;
                stage.hang_up();
                stage.wear.beyond_repair = true;
                Ruling::without_evidence(
                    Verdict::Inconclusive,
                    stage.scrub(&format!("the jail did not come up: {error:#}")),
                )
            }
        }
    }
}
