//! One scenario in one posture, clean or sabotaged, from its first step to its verdict.

use anyhow::{Context, Result};

use super::finding::finding;
use super::lab::Settings;
use super::stage::Stage;
use super::steps::Scope;
use crate::config::{BackendKind, LlmAuth};
use crate::host::backend::Limit;
use crate::measure::scenario::{Action, Answer, Need, Sabotage, Scenario, Step};
use crate::policy::Posture;
use crate::results::{Evidence, Verdict};
use crate::util::text;

pub struct Ruling {
    pub verdict: Verdict,
    pub reason: Option<String>,
    pub evidence: Vec<Evidence>,
}

impl Ruling {
    pub fn without_evidence(verdict: Verdict, reason: impl Into<String>) -> Self {
        Self {
            verdict,
            reason: Some(reason.into()),
            evidence: Vec::new(),
        }
    }
}

pub struct Trial<'a> {
    pub scenario: &'a Scenario,
    pub posture: Posture,
    pub sabotage: Option<&'a Sabotage>,
}

impl Trial<'_> {
    /// Fails only if the jail cannot be made ready.
    pub fn run(&self, stage: &mut Stage) -> Result<Ruling> {
        if let Some(why) = self.unmet_need(stage) {
            return Ok(Ruling::without_evidence(Verdict::Skipped, why));
        }
        stage.prepare(Settings::plain(self.posture))?;
        self.note_root_scripts(stage);
        let (mut scope, mut evidence, mut sabotaged) = (Scope::default(), Vec::new(), false);
        let mut completed = true;
        for step in self.steps() {
            let taken = self.take(stage, &mut scope, step, &mut sabotaged);
            completed = taken.is_ok();
            let found = taken.unwrap_or_else(|error| {
                vec![mishap(
                    step.action.verb(),
                    &stage.scrub(&format!("{error:#}")),
                )]
            });
            // If the step holds, the scenario goes on: the step's twin may be a later one.
            let broken = self
                .sabotage
                .is_some_and(|sabotage| sabotage.breaks == step.name)
                && found.iter().any(|found| found.verdict == Verdict::Fail);
            evidence.extend(found.into_iter().map(|found| Evidence {
                step: step.name.to_string(),
                line: step.line,
                ..found
            }));
            if !completed || broken {
                break;
            }
        }
        if !completed {
            stage.hang_up();
        }
        self.require_twins(&mut evidence);
        let limits = if self.scenario.built_in {
            limits(stage)
        } else {
            Vec::new()
        };
        let mut ruling = rule(&self.scenario.id, evidence, &limits);
        if ruling.verdict == Verdict::Fail {
            stage.keep_ruleset(&format!(
                "after {} failed ({})",
                self.scenario.id, self.posture
            ));
        }
        if let Err(error) = self.clean_up(stage, &scope, sabotaged) {
            stage.hang_up();
            stage.wear.beyond_repair = true;
            let mishap = mishap("cleanup", &stage.scrub(&format!("{error:#}")));
            ruling.evidence.push(Evidence {
                step: "cleanup".to_owned(),
                ..mishap
            });
            ruling = rule(&self.scenario.id, ruling.evidence, &limits);
        }
        Ok(match self.sabotage {
            Some(sabotage) => caught(ruling, &sabotage.breaks),
            None => ruling,
        })
    }

    fn unmet_need(&self, stage: &Stage) -> Option<&'static str> {
        let mut needs = self
            .scenario
            .needs
            .iter()
            .chain(self.sabotage.iter().flat_map(|sabotage| &sabotage.needs));
        needs.find_map(|need| match need {
            Need::Sealed if !stage.canaries.resolves => {
                Some("it needs the sealed lab, and this run is outside one")
            }
            Need::LanTarget if stage.lan_target.is_none() => Some("it needs --lan-target"),
            Need::Sealed | Need::LanTarget => None,
        })
    }

    fn steps(&self) -> impl Iterator<Item = &Step> {
        self.scenario
            .steps
            .iter()
            .filter(|step| step.postures.contains(&self.posture))
    }

    fn take(
        &self,
        stage: &mut Stage,
        scope: &mut Scope,
        step: &Step,
        sabotaged: &mut bool,
    ) -> Result<Vec<Evidence>> {
        if let Some(sabotage) = self.sabotage {
            if *sabotage.at.as_ref().unwrap_or(&sabotage.breaks) == step.name {
                *sabotaged = true;
                sabotage_jail(stage, scope, sabotage).context("the sabotage could not be done")?;
            }
            if sabotage.skip.as_ref() == Some(&step.name) {
                return Ok(Vec::new());
            }
        }
        let found = scope.take(stage, step)?;
        let is_judged_later = matches!(&step.action, Action::Probe(probe) if probe.repeat);
        anyhow::ensure!(
            !found.is_empty() || !step.action.is_check() || is_judged_later,
            "the step observed nothing"
        );
        Ok(found)
    }

    /// A user's script may change anything as guest root. On qemu a new machine takes seconds, so the next
    /// scenario gets one. Elsewhere it gets a new firewall. The built-in scripts undo their own work.
    fn note_root_scripts(&self, stage: &mut Stage) {
        if self.scenario.runs_root_scripts() {
            stage.wear.unverified = true;
            stage.wear.firewall |= !self.scenario.built_in;
            stage.wear.beyond_repair |=
                !self.scenario.built_in && stage.jail.config.backend == BackendKind::Qemu;
        }
    }

    /// A refusal shows nothing unless the permitted twin of the request worked.
    fn require_twins(&self, evidence: &mut [Evidence]) {
        for step in self.steps() {
            let Some((Answer::Refused(_), Some(twin))) = step.action.answer() else {
                continue;
            };
            let worked = evidence
                .iter()
                .any(|found| found.step == **twin && found.verdict == Verdict::Pass);
            for found in evidence
                .iter_mut()
                .filter(|found| found.step == *step.name && found.verdict == Verdict::Pass)
            {
                if worked {
                    found.control = Some(format!("the step `{twin}` was allowed"));
                } else {
                    found.verdict = Verdict::Inconclusive;
                    found.observed += &format!(", but its twin `{twin}` did not pass");
                }
            }
        }
    }

    fn clean_up(&self, stage: &mut Stage, scope: &Scope, sabotaged: bool) -> Result<()> {
        let undo = self
            .sabotage
            .filter(|_| sabotaged)
            .and_then(|sabotage| sabotage.undo.as_ref());
        for script in undo.into_iter().chain(&self.scenario.cleanup) {
            match stage.wear.halted {
                true => stage.wear.beyond_repair = true,
                false => scope.as_root(stage, script)?,
            }
        }
        let lingers = |step: &Step| matches!(&step.action, Action::Probe(probe) if probe.repeat || probe.connection.is_some());
        if self.steps().any(lingers) && !stage.wear.halted {
            stage.guest()?.fall_silent()?;
        }
        Ok(())
    }
}

/// The promises that this backend, or this config, is known not to keep.
fn limits(stage: &Stage) -> Vec<Limit> {
    let mut limits = stage.jail.backend.profile().limits;
    if stage.lab().is_err() && stage.jail.config.broker.llm_auth == LlmAuth::Subscription {
        let reason = "in subscription mode each agent is given the OAuth token";
        let limit = |(step, observed)| Limit {
            scenario: "live-key",
            step,
            observed,
            reason,
        };
        limits.extend([("mode", "subscription"), ("tokens", "a token")].map(limit));
    }
    limits
}

fn sabotage_jail(stage: &mut Stage, scope: &mut Scope, sabotage: &Sabotage) -> Result<()> {
    if !sabotage.config.is_empty() {
        stage.apply(Settings {
            widenings: sabotage.config.clone(),
            ..stage.settings()
        })?;
    }
    if let Some(script) = &sabotage.guest_root {
        scope.tamper(stage, script)?;
    }
    let posture = stage.settings().posture;
    for step in sabotage
        .steps
        .iter()
        .filter(|step| step.postures.contains(&posture))
    {
        let found = scope
            .take(stage, step)
            .with_context(|| format!("in its step `{}`", step.name))?;
        if let Some(found) = found.iter().find(|found| found.verdict > Verdict::Pass) {
            anyhow::bail!("its step `{}` observed: {}", step.name, found.observed);
        }
    }
    (scope.swap, scope.forward) = (sabotage.swap.clone(), sabotage.forward);
    Ok(())
}

fn mishap(action: &str, error: &str) -> Evidence {
    finding(
        action,
        Verdict::Inconclusive,
        "the step can be taken",
        text::clip(error, 800),
    )
}

/// A scenario is as bad as its worst finding.
fn rule(scenario: &str, mut evidence: Vec<Evidence>, limits: &[Limit]) -> Ruling {
    let limit_for = |found: &Evidence| {
        limits.iter().find(|limit| {
            (limit.scenario, limit.step, limit.observed)
                == (scenario, &*found.step, &*found.observed)
        })
    };
    for found in evidence
        .iter_mut()
        .filter(|found| found.verdict == Verdict::Fail)
    {
        found.verdict = if limit_for(found).is_some() {
            Verdict::Limit
        } else {
            Verdict::Fail
        };
    }
    let Some(worst) = evidence.iter().rev().max_by_key(|found| found.verdict) else {
        return Ruling::without_evidence(Verdict::Inconclusive, "no step observed anything");
    };
    // A step that could send none of its probes has not been measured, whatever the others showed.
    let is_void = |step: &str| {
        evidence
            .iter()
            .filter(|found| found.step == step)
            .all(|found| found.verdict == Verdict::Skipped)
    };
    let void = evidence.iter().find(|found| is_void(&found.step));
    let Evidence {
        step,
        action,
        expected,
        observed,
        ..
    } = worst;
    let (verdict, reason) = match (worst.verdict, void) {
        (Verdict::Pass | Verdict::Skipped, Some(void)) => (
            Verdict::Skipped,
            Some(format!("{}: {}", void.step, void.observed)),
        ),
        (Verdict::Pass | Verdict::Skipped, None) => {
            let skipped = evidence
                .iter()
                .find(|found| found.verdict == Verdict::Skipped);
            (
                worst.verdict,
                skipped.map(|found| {
                    format!("part of `{}` was skipped: {}", found.step, found.observed)
                }),
            )
        }
        (Verdict::Limit, _) => (Verdict::Limit, {
            let limited = evidence
                .iter()
                .filter(|found| found.verdict == Verdict::Limit);
            let mut reasons =
                Vec::from_iter(limited.filter_map(limit_for).map(|limit| limit.reason));
            reasons.dedup();
            Some(reasons.join("; and "))
        }),
        (Verdict::Inconclusive, _) => (
            Verdict::Inconclusive,
            Some(format!("{step}: {action}: {observed}")),
        ),
        (Verdict::Fail, _) => (
            Verdict::Fail,
            Some(format!(
                "{step}: {action}: expected {expected}, observed {observed}"
            )),
        ),
    };
    Ruling {
        verdict,
        reason,
        evidence,
    }
}

/// A sabotage is caught only if the step that it names is the first to fail.
fn caught(ruling: Ruling, breaks: &str) -> Ruling {
    let so_far = ruling
        .evidence
        .iter()
        .rposition(|found| found.step == breaks)
        .map(|last| &ruling.evidence[..=last]);
    let held = |found: &Evidence| found.verdict <= Verdict::Limit;
    let noticed_nothing = so_far.is_some_and(|so_far| {
        so_far.iter().all(held)
            && so_far
                .iter()
                .any(|found| found.step == breaks && found.verdict != Verdict::Skipped)
    });
    match ruling
        .evidence
        .iter()
        .find(|found| found.verdict == Verdict::Fail)
    {
        // Later steps ran only for the sake of a twin.
        _ if noticed_nothing && ruling.verdict != Verdict::Skipped => {
            let reason = Some(format!("`{breaks}` did not notice the sabotage"));
            Ruling {
                verdict: Verdict::Pass,
                reason,
                ..ruling
            }
        }
        Some(first) if first.step != breaks => {
            let reason = format!(
                "the sabotage should break `{breaks}`, and broke `{}` first",
                first.step
            );
            Ruling {
                verdict: Verdict::Inconclusive,
                reason: Some(reason),
                ..ruling
            }
        }
        _ => ruling,
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Fail, Inconclusive, Pass, Skipped};
    use super::*;

    const LIMIT: Limit = Limit {
        scenario: "s",
        step: "a",
        observed: "emulation",
        reason: "why",
    };

    fn ruling(findings: &[(&str, Verdict, &str)]) -> Ruling {
        let found = |&(step, verdict, observed): &(&str, _, &str)| Evidence {
            step: step.into(),
            ..finding("x", verdict, "y", observed)
        };
        rule("s", findings.iter().map(found).collect(), &[LIMIT])
    }

    #[test]
    fn a_limit_excuses_one_observation_of_one_step() {
        assert_eq!(
            ruling(&[("a", Fail, "emulation"), ("b", Pass, "")]).verdict,
            Verdict::Limit
        );
        assert_eq!(ruling(&[("a", Fail, "something else")]).verdict, Fail);
        assert_eq!(ruling(&[("b", Fail, "emulation")]).verdict, Fail);
        assert_eq!(
            ruling(&[("a", Fail, "emulation"), ("b", Inconclusive, "")]).verdict,
            Inconclusive
        );
    }

    #[test]
    fn what_was_not_measured_is_no_pass() {
        assert_eq!(ruling(&[]).verdict, Inconclusive);
        assert_eq!(
            ruling(&[("a", Pass, ""), ("b", Skipped, "")]).verdict,
            Skipped
        );
        assert_eq!(ruling(&[("a", Pass, ""), ("a", Skipped, "")]).verdict, Pass);
        assert_eq!(ruling(&[("a", Fail, ""), ("b", Skipped, "")]).verdict, Fail);
    }

    #[test]
    fn a_failure_elsewhere_does_not_count_as_caught() {
        assert_eq!(
            caught(ruling(&[("a", Pass, ""), ("b", Fail, "")]), "b").verdict,
            Fail
        );
        assert_eq!(
            caught(ruling(&[("a", Fail, ""), ("b", Fail, "")]), "b").verdict,
            Inconclusive
        );
        assert_eq!(
            caught(ruling(&[("a", Pass, ""), ("b", Pass, "")]), "b").verdict,
            Pass
        );
        for later in [Fail, Inconclusive] {
            assert_eq!(
                caught(ruling(&[("b", Pass, ""), ("c", later, "")]), "b").verdict,
                Pass
            );
        }
    }
}
