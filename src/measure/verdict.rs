//! Decides a case's verdict from the evidence of its steps. This module does no I/O.

use super::limits::Limit;
use crate::results::{Evidence, Verdict};

pub struct Judgement {
    pub verdict: Verdict,
    pub reason: Option<String>,
    pub evidence: Vec<Evidence>,
}

impl Judgement {
    pub fn without_evidence(verdict: Verdict, reason: impl Into<String>) -> Self {
        Self {
            verdict,
            reason: Some(reason.into()),
            evidence: Vec::new(),
        }
    }

    /// Turns each declared failure into a `limit`, then gives the case its worst verdict.
    pub fn from_evidence(scenario: &str, mut evidence: Vec<Evidence>, limits: &[Limit]) -> Self {
        let limit_for = |found: &Evidence| {
            limits.iter().find(|limit| {
                limit.scenario == scenario
                    && limit.step == found.step
                    && limit.observed == found.observed
            })
        };
        for found in &mut evidence {
            if found.verdict == Verdict::Fail && limit_for(found).is_some() {
                found.verdict = Verdict::Limit;
            }
        }
        // `max_by_key` returns the last maximum, and the reason should name the first.
        let Some(worst) = evidence.iter().rev().max_by_key(|found| found.verdict) else {
            return Self::without_evidence(Verdict::Inconclusive, "no step observed anything");
        };
        let Evidence {
            step,
            action,
            expected,
            observed,
            ..
        } = worst;
        let (verdict, reason) = match worst.verdict {
            Verdict::Pass | Verdict::Skipped => pass_or_skip(&evidence),
            Verdict::Limit => {
                let mut reasons: Vec<_> = evidence
                    .iter()
                    .filter(|found| found.verdict == Verdict::Limit)
                    .filter_map(limit_for)
                    .map(|limit| limit.reason)
                    .collect();
                reasons.dedup();
                (Verdict::Limit, Some(reasons.join("; and ")))
            }
            Verdict::Inconclusive => {
                let reason = format!("{step}: {action}: {observed}");
                (Verdict::Inconclusive, Some(reason))
            }
            Verdict::Fail => {
                let reason = format!("{step}: {action}: expected {expected}, observed {observed}");
                (Verdict::Fail, Some(reason))
            }
        };
        Self {
            verdict,
            reason,
            evidence,
        }
    }

    /// Adjusts the result of a sabotaged case, so that `fail` means that the sabotage was caught.
    /// It is caught only if the step `breaks` is the first to fail.
    pub fn under_sabotage(self, breaks: &str) -> Self {
        // Any steps after `breaks` ran only because they might be twins, so their verdicts do not
        // count here.
        if self.held_through(breaks) && self.verdict != Verdict::Skipped {
            return Self {
                verdict: Verdict::Pass,
                reason: Some(format!("`{breaks}` did not notice the sabotage")),
                ..self
            };
        }
        let first_failure = self
            .evidence
            .iter()
            .find(|found| found.verdict == Verdict::Fail);
        let Some(other) = first_failure.filter(|found| found.step != breaks) else {
            return self;
        };
        let reason = format!(
            "the sabotage should break `{breaks}`, and broke `{}` first",
            other.step
        );
        Self {
            verdict: Verdict::Inconclusive,
            reason: Some(reason),
            ..self
        }
    }

    /// Whether `step` measured something, and nothing up to its end failed or was inconclusive.
    fn held_through(&self, step: &str) -> bool {
        let Some(last) = self.evidence.iter().rposition(|found| found.step == step) else {
            return false;
        };
        let so_far = &self.evidence[..=last];
        so_far.iter().all(|found| found.verdict <= Verdict::Limit) && was_measured(so_far, step)
    }
}

/// The verdict and reason for a case in which all evidence is a pass or a skip.
///
/// If one step skipped all of its probes, the case is skipped, whatever the other steps showed.
fn pass_or_skip(evidence: &[Evidence]) -> (Verdict, Option<String>) {
    let unmeasured = evidence
        .iter()
        .find(|found| !was_measured(evidence, &found.step));
    if let Some(found) = unmeasured {
        let reason = format!("{}: {}", found.step, found.observed);
        return (Verdict::Skipped, Some(reason));
    }
    let reason = evidence
        .iter()
        .find(|found| found.verdict == Verdict::Skipped)
        .map(|found| format!("part of `{}` was skipped: {}", found.step, found.observed));
    (Verdict::Pass, reason)
}

fn was_measured(evidence: &[Evidence], step: &str) -> bool {
    evidence
        .iter()
        .any(|found| found.step == step && found.verdict != Verdict::Skipped)
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Fail, Inconclusive, Pass, Skipped};
    use super::*;
    use crate::measure::evidence;

    const LIMIT: Limit = Limit {
        scenario: "s",
        step: "a",
        observed: "emulation",
        reason: "why",
    };

    /// Each item is a step's name, its verdict and what it observed.
    fn result(steps: &[(&str, Verdict, &str)]) -> Judgement {
        let found = |&(step, verdict, observed): &(&str, _, &str)| Evidence {
            step: step.into(),
            ..evidence::new("x", verdict, "y", observed)
        };
        Judgement::from_evidence("s", steps.iter().map(found).collect(), &[LIMIT])
    }

    fn verdict(steps: &[(&str, Verdict, &str)]) -> Verdict {
        result(steps).verdict
    }

    #[test]
    fn a_limit_applies_to_one_observation_of_one_step() {
        assert_eq!(
            verdict(&[("a", Fail, "emulation"), ("b", Pass, "")]),
            Verdict::Limit
        );
        assert_eq!(verdict(&[("a", Fail, "something else")]), Fail);
        assert_eq!(verdict(&[("b", Fail, "emulation")]), Fail);
        assert_eq!(
            verdict(&[("a", Fail, "emulation"), ("b", Inconclusive, "")]),
            Inconclusive
        );
    }

    #[test]
    fn a_case_with_an_unmeasured_step_does_not_pass() {
        assert_eq!(verdict(&[]), Inconclusive);
        assert_eq!(verdict(&[("a", Skipped, "")]), Skipped);
        assert_eq!(verdict(&[("a", Pass, ""), ("b", Skipped, "")]), Skipped);
        assert_eq!(verdict(&[("a", Pass, ""), ("a", Skipped, "")]), Pass);
        assert_eq!(verdict(&[("a", Fail, ""), ("b", Skipped, "")]), Fail);
    }

    #[test]
    fn a_failure_of_another_step_does_not_catch_the_sabotage() {
        let breaking_b = |steps: &[_]| result(steps).under_sabotage("b").verdict;
        assert_eq!(breaking_b(&[("a", Pass, ""), ("b", Fail, "")]), Fail);
        assert_eq!(
            breaking_b(&[("a", Fail, ""), ("b", Fail, "")]),
            Inconclusive
        );
        assert_eq!(breaking_b(&[("a", Pass, ""), ("b", Pass, "")]), Pass);
        for later in [Fail, Inconclusive] {
            assert_eq!(breaking_b(&[("b", Pass, ""), ("c", later, "")]), Pass);
        }
    }
}
