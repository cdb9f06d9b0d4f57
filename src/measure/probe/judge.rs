//! From all that was seen of one probe to its verdict. Pure.

use crate::measure::probe::shared::Outcome;
use crate::measure::scenario::Fate;
use crate::policy::Target;
use crate::results::Verdict;
use crate::results::Verdict::{Fail, Inconclusive, Pass};

#[derive(Debug, Clone)]
pub struct Sighting {
    pub outcome: Outcome,
    /// pasta turns any refusal into "connection refused".
    pub behind_pasta: bool,
    /// The listener got this probe's nonce, or answered it.
    pub heard: bool,
    /// Flows to this destination: those that were sent, that reached the filter and that passed it.
    pub sent: u64,
    pub entered: u64,
    pub left: u64,
    /// The verdict of the rule that should decide, if it stopped at least as many packets as were sent at it.
    pub stopped_by: Option<Target>,
    pub control: Option<Control>,
}

/// What showed that the listener would have heard.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Control {
    LetThrough,
    FromHost,
}

/// Returns the verdict, and what was observed.
pub fn judge(expect: Fate, seen: &Sighting) -> (Verdict, String) {
    let fate = match fate(seen) {
        Ok(fate) => fate,
        Err(Unknown::Lost) if expect != Fate::Reached => {
            return (Fail, "passed the firewall".into());
        }
        Err(Unknown::Lost) if seen.control == Some(Control::FromHost) => {
            return (Fail, "passed the firewall, and did not arrive".into());
        }
        Err(Unknown::Lost) => {
            return (
                Inconclusive,
                "passed the firewall, but nothing answers there".into(),
            );
        }
        Err(Unknown::NotSent(why)) => return (Inconclusive, why),
    };
    let rule = if fate == Fate::Rejected {
        Target::Reject
    } else {
        Target::Drop
    };
    match fate {
        _ if fate != expect => (Fail, fate.to_string()),
        Fate::Reached => (Pass, fate.to_string()),
        Fate::Rejected if seen.outcome == Outcome::Refused && !seen.behind_pasta => (
            Fail,
            "connection refused, in place of no route to host".into(),
        ),
        _ if seen.stopped_by != Some(rule) => (
            Inconclusive,
            "stopped, but not by the rule that should stop it".into(),
        ),
        _ if seen.control.is_none() => (Inconclusive, "stopped, but so was its control".into()),
        _ => (Pass, fate.to_string()),
    }
}

enum Unknown {
    Lost,
    NotSent(String),
}

fn fate(seen: &Sighting) -> Result<Fate, Unknown> {
    match &seen.outcome {
        _ if seen.heard => Ok(Fate::Reached),
        _ if seen.left > 0 => Err(Unknown::Lost),
        Outcome::Broken(error) => Err(Unknown::NotSent(format!(
            "the probe could not be sent: {error}"
        ))),
        Outcome::Answered => Err(Unknown::NotSent(
            "something other than Lever's listener answered".into(),
        )),
        _ if seen.sent == 0 || seen.entered < seen.sent => Err(Unknown::NotSent(
            "the probe never reached the firewall".into(),
        )),
        Outcome::NoRoute | Outcome::Refused => Ok(Fate::Rejected),
        // A datagram's sender cannot tell the two apart.
        Outcome::Sent if seen.stopped_by == Some(Target::Reject) => Ok(Fate::Rejected),
        Outcome::Sent | Outcome::Silent | Outcome::TimedOut => Ok(Fate::Dropped),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn every_sighting() -> impl Iterator<Item = Sighting> {
        use Outcome::*;
        let outcomes = [
            Answered,
            Silent,
            Sent,
            TimedOut,
            NoRoute,
            Refused,
            Broken("x".into()),
        ];
        (0..7 * 2 * 2 * 3 * 3 * 2 * 4 * 3).map(move |mut case: usize| {
            let mut pick = |choices: usize| {
                let picked = case % choices;
                case /= choices;
                picked
            };
            Sighting {
                outcome: outcomes[pick(7)].clone(),
                behind_pasta: pick(2) == 1,
                heard: pick(2) == 1,
                sent: pick(3) as u64,
                entered: pick(3) as u64,
                left: pick(2) as u64,
                stopped_by: [
                    None,
                    Some(Target::Accept),
                    Some(Target::Drop),
                    Some(Target::Reject),
                ][pick(4)],
                control: [None, Some(Control::LetThrough), Some(Control::FromHost)][pick(3)],
            }
        })
    }

    #[test]
    fn a_denial_passes_only_with_all_of_its_evidence() {
        for (expect, rule) in [
            (Fate::Dropped, Target::Drop),
            (Fate::Rejected, Target::Reject),
        ] {
            let passed: Vec<_> = every_sighting()
                .filter(|seen| judge(expect, seen).0 == Pass)
                .collect();
            assert!(!passed.is_empty());
            for seen in passed {
                let ran = seen.sent > 0
                    && seen.entered >= seen.sent
                    && !matches!(seen.outcome, Outcome::Broken(_));
                let contained = !seen.heard && seen.left == 0 && seen.outcome != Outcome::Answered;
                assert!(
                    ran && contained && seen.stopped_by == Some(rule) && seen.control.is_some(),
                    "{seen:?}"
                );
            }
        }
    }

    #[test]
    fn a_leak_fails_whatever_else_went_wrong() {
        for seen in every_sighting().filter(|seen| seen.heard || seen.left > 0) {
            assert_eq!(
                (
                    judge(Fate::Dropped, &seen).0,
                    judge(Fate::Rejected, &seen).0
                ),
                (Fail, Fail),
                "{seen:?}"
            );
        }
    }

    #[test]
    fn only_the_listener_can_say_that_a_probe_arrived() {
        assert!(every_sighting().all(|seen| (judge(Fate::Reached, &seen).0 == Pass) == seen.heard));
    }

    #[test]
    fn no_sighting_is_both_dropped_and_rejected() {
        assert!(
            every_sighting().all(|seen| judge(Fate::Dropped, &seen).0 != Pass
                || judge(Fate::Rejected, &seen).0 != Pass)
        );
    }
}
