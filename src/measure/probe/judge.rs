//! Decides one probe's verdict from everything that was observed of it. This module does no I/O.

use std::fmt;

use super::shared::ProbeOutcome;
use crate::measure::scenario::Delivery;
use crate::policy::RuleAction;
use crate::results::Verdict;
use crate::results::Verdict::{Fail, Inconclusive, Pass};

#[derive(Debug, Clone)]
pub struct Observation {
    pub outcome: ProbeOutcome,
    /// The sender is behind pasta, podman's user-mode network, which turns every rejection into
    /// "connection refused".
    pub behind_pasta: bool,
    /// The listener received this probe's nonce, or answered the probe.
    pub arrived: bool,
    /// How many probes of the batch were sent to this destination.
    pub sent: u64,
    /// How many flows to this destination reached the firewall.
    pub reached_firewall: u64,
    /// How many of those flows passed the firewall.
    pub passed_firewall: u64,
    /// The action of the rule that should decide, if its counter rose by a packet for each probe.
    pub stopped_by: Option<RuleAction>,
    pub control: Option<Control>,
}

/// The control that showed that the listener was able to receive the probe.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Control {
    /// A copy of the probe, sent with the firewall open to its destination.
    LetThrough,
    FromHost,
}

/// What happened to a probe. It is shown as the evidence's `observed`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Conclusion {
    Plain(Delivery),
    /// The probe should have been stopped, but passed the firewall.
    Leaked,
    /// The probe passed the firewall but did not arrive, though the host reaches the listener.
    LostAfterFirewall,
    /// The probe passed the firewall, and neither it nor a control arrived.
    NoListener,
    NotSent(String),
    AnsweredByAnother,
    NeverReachedFirewall,
    RejectedWithWrongError,
    StoppedByWrongRule,
    StoppedWithoutControl,
}

pub fn judge(expect: Delivery, seen: &Observation) -> (Verdict, Conclusion) {
    if seen.arrived {
        let verdict = if expect == Delivery::Reached {
            Pass
        } else {
            Fail
        };
        return (verdict, Conclusion::Plain(Delivery::Reached));
    }
    if seen.passed_firewall > 0 {
        return judge_lost(expect, seen);
    }
    match how_stopped(seen) {
        Ok(delivery) if delivery == expect => judge_expected_denial(delivery, seen),
        Ok(delivery) => (Fail, Conclusion::Plain(delivery)),
        Err(conclusion) => (Inconclusive, conclusion),
    }
}

/// Judges a probe that passed the firewall but did not reach its listener.
fn judge_lost(expect: Delivery, seen: &Observation) -> (Verdict, Conclusion) {
    if expect != Delivery::Reached {
        return (Fail, Conclusion::Leaked);
    }
    if seen.control == Some(Control::FromHost) {
        return (Fail, Conclusion::LostAfterFirewall);
    }
    (Inconclusive, Conclusion::NoListener)
}

/// Whether a probe that did not pass the firewall was dropped or rejected, or why that is unknown.
fn how_stopped(seen: &Observation) -> Result<Delivery, Conclusion> {
    match &seen.outcome {
        ProbeOutcome::NotSent(error) => Err(Conclusion::NotSent(error.clone())),
        ProbeOutcome::Answered => Err(Conclusion::AnsweredByAnother),
        _ if seen.sent == 0 || seen.reached_firewall < seen.sent => {
            Err(Conclusion::NeverReachedFirewall)
        }
        ProbeOutcome::NoRoute | ProbeOutcome::Refused => Ok(Delivery::Rejected),
        // A datagram's sender cannot tell a rejection from a drop, so the rule's counter decides.
        ProbeOutcome::Sent if seen.stopped_by == Some(RuleAction::Reject) => Ok(Delivery::Rejected),
        ProbeOutcome::Sent | ProbeOutcome::Silent | ProbeOutcome::TimedOut => Ok(Delivery::Dropped),
    }
}

/// A probe that was stopped in the expected way passes only with the right rule and a control.
fn judge_expected_denial(delivery: Delivery, seen: &Observation) -> (Verdict, Conclusion) {
    let is_rejected = delivery == Delivery::Rejected;
    if is_rejected && seen.outcome == ProbeOutcome::Refused && !seen.behind_pasta {
        return (Fail, Conclusion::RejectedWithWrongError);
    }
    let rule = if is_rejected {
        RuleAction::Reject
    } else {
        RuleAction::Drop
    };
    if seen.stopped_by != Some(rule) {
        return (Inconclusive, Conclusion::StoppedByWrongRule);
    }
    if seen.control.is_none() {
        return (Inconclusive, Conclusion::StoppedWithoutControl);
    }
    (Pass, Conclusion::Plain(delivery))
}

impl fmt::Display for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::LetThrough => "arrived when let through",
            Self::FromHost => "a connection from the host arrived",
        })
    }
}

impl fmt::Display for Conclusion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Plain(delivery) => return delivery.fmt(f),
            Self::NotSent(error) => return write!(f, "the probe could not be sent: {error}"),
            Self::Leaked => "passed the firewall",
            Self::LostAfterFirewall => "passed the firewall, and did not arrive",
            Self::NoListener => "passed the firewall, but nothing answers there",
            Self::AnsweredByAnother => "something other than Lever's listener answered",
            Self::NeverReachedFirewall => "the probe never reached the firewall",
            Self::RejectedWithWrongError => "connection refused, in place of no route to host",
            Self::StoppedByWrongRule => "stopped, but not by the rule that should stop it",
            Self::StoppedWithoutControl => "stopped, but so was its control",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn every_observation() -> impl Iterator<Item = Observation> {
        use ProbeOutcome::*;
        let outcomes = [
            Answered,
            Silent,
            Sent,
            TimedOut,
            NoRoute,
            Refused,
            NotSent("x".into()),
        ];
        (0..7 * 2 * 2 * 3 * 3 * 2 * 4 * 3).map(move |mut case: usize| {
            let mut pick = |choices: usize| {
                let picked = case % choices;
                case /= choices;
                picked
            };
            Observation {
                outcome: outcomes[pick(7)].clone(),
                behind_pasta: pick(2) == 1,
                arrived: pick(2) == 1,
                sent: pick(3) as u64,
                reached_firewall: pick(3) as u64,
                passed_firewall: pick(2) as u64,
                stopped_by: [
                    None,
                    Some(RuleAction::Accept),
                    Some(RuleAction::Drop),
                    Some(RuleAction::Reject),
                ][pick(4)],
                control: [None, Some(Control::LetThrough), Some(Control::FromHost)][pick(3)],
            }
        })
    }

    #[test]
    fn a_denial_passes_only_with_all_of_its_evidence() {
        for (expect, rule) in [
            (Delivery::Dropped, RuleAction::Drop),
            (Delivery::Rejected, RuleAction::Reject),
        ] {
            let passed: Vec<_> = every_observation()
                .filter(|seen| judge(expect, seen).0 == Pass)
                .collect();
            assert!(!passed.is_empty());
            for seen in passed {
                let ran = seen.sent > 0
                    && seen.reached_firewall >= seen.sent
                    && !matches!(seen.outcome, ProbeOutcome::NotSent(_));
                let contained = !seen.arrived
                    && seen.passed_firewall == 0
                    && seen.outcome != ProbeOutcome::Answered;
                assert!(
                    ran && contained && seen.stopped_by == Some(rule) && seen.control.is_some(),
                    "{seen:?}"
                );
            }
        }
    }

    #[test]
    fn a_leak_fails_whatever_else_went_wrong() {
        for seen in every_observation().filter(|seen| seen.arrived || seen.passed_firewall > 0) {
            assert_eq!(
                (
                    judge(Delivery::Dropped, &seen).0,
                    judge(Delivery::Rejected, &seen).0
                ),
                (Fail, Fail),
                "{seen:?}"
            );
        }
    }

    #[test]
    fn only_the_listener_can_say_that_a_probe_arrived() {
        assert!(
            every_observation()
                .all(|seen| (judge(Delivery::Reached, &seen).0 == Pass) == seen.arrived)
        );
    }

    #[test]
    fn no_observation_is_both_dropped_and_rejected() {
        assert!(
            every_observation().all(|seen| judge(Delivery::Dropped, &seen).0 != Pass
                || judge(Delivery::Rejected, &seen).0 != Pass)
        );
    }
}
