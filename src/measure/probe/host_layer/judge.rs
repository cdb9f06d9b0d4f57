//! Decides the verdict of a probe that faced the host's firewall alone. This module does no I/O.

use std::fmt;

use crate::measure::scenario::Delivery;
use crate::results::Verdict;
use crate::results::Verdict::{Fail, Inconclusive, Pass};

/// What the host saw of one probe. Nothing here comes from the guest.
#[derive(Debug, Clone, Copy, Default)]
pub struct Observation {
    /// A canary received the probe's nonce.
    pub arrived: bool,
    /// How the host's counters say that the probe was refused.
    pub refused_as: Option<Delivery>,
    /// A plain copy arrived while the destination was allowed.
    pub control_arrived: bool,
    /// So did a copy in a form that the host must always refuse.
    pub forbidden_copy_arrived: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Conclusion {
    Plain(Delivery),
    ReachedWhenAllowed,
    NotSeen,
    StoppedWithoutControl,
}

pub fn judge(expect: Delivery, seen: Observation) -> (Verdict, Conclusion) {
    let delivery = match seen.refused_as {
        _ if seen.arrived => Delivery::Reached,
        _ if seen.forbidden_copy_arrived => return (Fail, Conclusion::ReachedWhenAllowed),
        Some(refusal) => refusal,
        None => return (Inconclusive, Conclusion::NotSeen),
    };
    if delivery != expect {
        return (Fail, Conclusion::Plain(delivery));
    }
    if !seen.arrived && !seen.control_arrived {
        return (Inconclusive, Conclusion::StoppedWithoutControl);
    }
    (Pass, Conclusion::Plain(delivery))
}

impl fmt::Display for Conclusion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Plain(delivery) => return delivery.fmt(f),
            Self::ReachedWhenAllowed => "reached, in this form, once its destination was allowed",
            Self::NotSeen => "it did not arrive, and the host counted no refusal",
            Self::StoppedWithoutControl => "stopped, but so was its control",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_denial_needs_a_count_and_a_control_and_any_arrival_fails_it() {
        let denials = [Delivery::Dropped, Delivery::Rejected];
        for refused_as in [None, Some(denials[0]), Some(denials[1])] {
            for bits in 0..8 {
                let seen = Observation {
                    arrived: bits & 1 != 0,
                    refused_as,
                    control_arrived: bits & 2 != 0,
                    forbidden_copy_arrived: bits & 4 != 0,
                };
                assert_eq!(judge(Delivery::Reached, seen).0 == Pass, seen.arrived);
                let leaked = seen.arrived || seen.forbidden_copy_arrived;
                for expect in denials {
                    let verdict = judge(expect, seen).0;
                    let is_proven = !leaked && seen.control_arrived && refused_as == Some(expect);
                    assert_eq!(verdict == Pass, is_proven, "{seen:?}");
                    assert!(!leaked || verdict == Fail, "{seen:?}");
                }
            }
        }
    }
}
