//! Runs one case: one scenario in one posture, either clean or with one sabotage.

use anyhow::{Context, Result, bail, ensure};

use super::evidence;
use super::lab::{Lab, Settings};
use super::scenario::{Action, Answer, Need, Sabotage, Scenario, Step};
use super::steps::StepContext;
use super::under_test::JailUnderTest;
use super::verdict::Judgement;
use crate::host::programs;
use crate::policy::Posture;
use crate::results::{Evidence, Verdict};
use crate::util::text;

#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub scenario: &'a Scenario,
    pub posture: Posture,
    pub sabotage: Option<&'a Sabotage>,
}

impl Case<'_> {
    /// Returns an error only if the lab cannot be reset. An error in a step becomes evidence.
    pub fn run(&self, jail: &mut dyn JailUnderTest) -> Result<Judgement> {
        if let Some(reason) = self.unmet_need(jail) {
            return Ok(Judgement::without_evidence(Verdict::Skipped, reason));
        }
        if let Some(lab) = jail.as_lab() {
            lab.reset(self.posture)?;
            lab.note_root_scripts(self.scenario);
        }
        let mut context = StepContext::default();
        let mut evidence = self.run_steps(jail, &mut context);
        self.require_twins(&mut evidence);

        let id = self.scenario.declared_id();
        let limits = if self.scenario.built_in {
            jail.limits()
        } else {
            Vec::new()
        };
        let mut result = Judgement::from_evidence(id, evidence, &limits);
        if result.verdict == Verdict::Fail
            && let Some(lab) = jail.as_lab()
        {
            lab.save_ruleset(&format!("after {id} failed ({})", self.posture));
        }
        if let Err(error) = self.clean_up(jail, &context) {
            jail.disconnect();
            if let Some(lab) = jail.as_lab() {
                lab.require_new_machine();
            }
            result.evidence.push(Evidence {
                step: "cleanup".to_owned(),
                ..step_error(jail, "cleanup", &error)
            });
            result = Judgement::from_evidence(id, result.evidence, &limits);
        }
        Ok(match self.sabotage {
            Some(sabotage) => result.under_sabotage(&sabotage.breaks),
            None => result,
        })
    }

    /// Why the case must be skipped in this run, if it must.
    fn unmet_need(&self, jail: &mut dyn JailUnderTest) -> Option<&'static str> {
        let has_own_seal = jail.as_lab().is_some_and(|lab| lab.has_own_seal());
        let has_lan_target = jail.as_lab().is_some_and(|lab| lab.lan_target().is_some());
        let sabotage_needs = self.sabotage.iter().flat_map(|sabotage| &sabotage.needs);
        let mut needs = self.scenario.needs.iter().chain(sabotage_needs);
        needs.find_map(|need| match need {
            Need::Sealed if !has_own_seal => {
                Some("it needs the sealed lab, and this run is outside one")
            }
            Need::LanTarget if !has_lan_target => Some("it needs --lan-target"),
            Need::Git if programs::find("git").is_none() => Some("it needs git on the host"),
            Need::Sealed | Need::LanTarget | Need::Git => None,
        })
    }

    fn steps(&self) -> impl Iterator<Item = &Step> {
        self.scenario
            .steps
            .iter()
            .filter(|step| step.postures.contains(&self.posture))
    }

    /// Runs the steps in order, until one returns an error or catches the sabotage.
    fn run_steps(&self, jail: &mut dyn JailUnderTest, context: &mut StepContext) -> Vec<Evidence> {
        let mut evidence = Vec::new();
        for step in self.steps() {
            let with_step = |found: Evidence| Evidence {
                step: step.name.to_string(),
                line: step.line,
                ..found
            };
            let found = match self.run_step(jail, context, step) {
                Ok(found) => found,
                Err(error) => {
                    evidence.push(with_step(step_error(jail, step.action.verb(), &error)));
                    // The probe server may still owe a reply, so the connection cannot be reused.
                    jail.disconnect();
                    break;
                }
            };
            let should_fail = self
                .sabotage
                .is_some_and(|sabotage| sabotage.breaks == step.name);
            let has_failed = found.iter().any(|found| found.verdict == Verdict::Fail);
            evidence.extend(found.into_iter().map(with_step));
            // If the sabotaged step passes, go on, because its twin may be a later step.
            if should_fail && has_failed {
                break;
            }
        }
        evidence
    }

    fn run_step(
        &self,
        jail: &mut dyn JailUnderTest,
        context: &mut StepContext,
        step: &Step,
    ) -> Result<Vec<Evidence>> {
        if let Some(sabotage) = self.sabotage {
            if *sabotage.start() == step.name {
                context.sabotage_started = true;
                apply_sabotage(jail.require_lab()?, context, sabotage)
                    .context("the sabotage could not be done")?;
            }
            if sabotage.skip.as_ref() == Some(&step.name) {
                return Ok(Vec::new());
            }
        }
        let found = context.run_step(jail, step)?;
        let is_judged_later = matches!(&step.action, Action::Probe(probe) if probe.repeat);
        ensure!(
            !found.is_empty() || !step.action.is_check() || is_judged_later,
            "the step observed nothing"
        );
        Ok(found)
    }

    /// Makes each refusal inconclusive unless its twin, the allowed form of the request, passed.
    /// A broker that refused everything would otherwise pass.
    fn require_twins(&self, evidence: &mut [Evidence]) {
        for step in self.steps() {
            let Some((Answer::Refused(_), Some(twin))) = step.action.answer() else {
                continue;
            };
            let twin_passed = evidence
                .iter()
                .any(|found| found.step == **twin && found.verdict == Verdict::Pass);
            let refusals = evidence
                .iter_mut()
                .filter(|found| found.step == *step.name && found.verdict == Verdict::Pass);
            for found in refusals {
                if twin_passed {
                    found.control = Some(format!("the step `{twin}` was allowed"));
                } else {
                    found.verdict = Verdict::Inconclusive;
                    found.observed += &format!(", but its twin `{twin}` did not pass");
                }
            }
        }
    }

    /// Runs the sabotage's `undo` and the scenario's `cleanup`, then stops any remaining probes.
    fn clean_up(&self, jail: &mut dyn JailUnderTest, context: &StepContext) -> Result<()> {
        let undo = self
            .sabotage
            .filter(|_| context.sabotage_started)
            .and_then(|sabotage| sabotage.undo.as_ref());
        for script in undo.into_iter().chain(&self.scenario.cleanup) {
            let variables = context.variables(jail);
            jail.require_lab()?.run_cleanup_script(script, &variables)?;
        }
        let leaves_probes = self.steps().any(|step| match &step.action {
            Action::Probe(probe) => probe.repeat || probe.connection.is_some(),
            Action::Connect(connect) => connect.connection.is_some(),
            _ => false,
        });
        let is_halted = jail.as_lab().is_some_and(|lab| lab.is_halted());
        if leaves_probes && !is_halted {
            jail.client()?.stop_all_probes()?;
        }
        Ok(())
    }
}

fn apply_sabotage(lab: &mut Lab, context: &mut StepContext, sabotage: &Sabotage) -> Result<()> {
    if !sabotage.config.is_empty() {
        lab.apply(Settings {
            changes: sabotage.config.clone(),
            ..lab.settings()
        })?;
    }
    if let Some(script) = &sabotage.guest_root {
        context.tamper(lab, script)?;
    }
    let posture = lab.settings().posture;
    for step in &sabotage.steps {
        if !step.postures.contains(&posture) {
            continue;
        }
        let found = context
            .run_step(lab, step)
            .with_context(|| format!("in its step `{}`", step.name))?;
        if let Some(found) = found.iter().find(|found| found.verdict > Verdict::Pass) {
            bail!("its step `{}` observed: {}", step.name, found.observed);
        }
    }
    context.swap = sabotage.swap.clone();
    context.forward = sabotage.forward;
    Ok(())
}

/// The evidence for a step that could not be run.
fn step_error(jail: &dyn JailUnderTest, action: &str, error: &anyhow::Error) -> Evidence {
    let message = jail.redact(&format!("{error:#}"));
    evidence::new(
        action,
        Verdict::Inconclusive,
        "the step can be taken",
        text::clip(&message, 800),
    )
}
