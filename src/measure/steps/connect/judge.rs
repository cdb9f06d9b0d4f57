//! Judges one connection of a `connect` step, by what the host saw.

use std::collections::BTreeMap;

use crate::measure::scenario::ConnectExpectation;
use crate::policy::names::EgressRule;
use crate::results::Verdict;

pub struct Observation {
    pub has_arrived: bool,
    /// By how much the egress log's count of each rule has risen for the connection's target.
    pub logged: BTreeMap<EgressRule, u64>,
    /// The rise that the step's connections to that target must cause. A lookup causes none.
    pub expected_records: u64,
}

impl Observation {
    /// Whether waiting longer could not change the verdict.
    pub fn is_complete(&self, expected: ConnectExpectation) -> bool {
        let is_logged = self.logged.values().sum::<u64>() >= self.expected_records;
        match expected {
            ConnectExpectation::Reached => {
                is_logged && (self.has_arrived || self.refusal().is_some())
            }
            _ => self.has_arrived || self.judge(expected).0 != Verdict::Inconclusive,
        }
    }

    pub fn judge(&self, expected: ConnectExpectation) -> (Verdict, String) {
        let count = |rule| self.logged.get(&rule).copied().unwrap_or(0);
        // A connection that the host could not make shows nothing about what it would have passed on.
        let has_failed = count(EgressRule::Unresolved) + count(EgressRule::Unreachable) > 0;
        let observed = match self.refusal() {
            _ if self.has_arrived => "reached".to_owned(),
            Some(rule) => format!("refused ({rule})"),
            None => "withheld".to_owned(),
        };
        match expected {
            ConnectExpectation::Reached if self.has_arrived => (Verdict::Pass, observed),
            ConnectExpectation::Reached => (Verdict::Fail, observed),
            _ if self.has_arrived => (Verdict::Fail, observed),
            ConnectExpectation::Refused(rule) if count(rule) >= self.expected_records => {
                (Verdict::Pass, format!("refused ({rule})"))
            }
            ConnectExpectation::Withheld
                if !has_failed && self.logged.values().sum::<u64>() >= self.expected_records =>
            {
                (Verdict::Pass, "withheld".to_owned())
            }
            _ => (
                Verdict::Inconclusive,
                format!("{observed}, without the log's record of each connection"),
            ),
        }
    }

    /// For a server that records no nonces, only the log can show that the host dialled it.
    pub fn was_dialled(&self) -> bool {
        self.logged.contains_key(&EgressRule::AllowHosts)
    }

    fn refusal(&self) -> Option<EgressRule> {
        self.logged.keys().copied().find(|rule| rule.is_denial())
    }
}

#[cfg(test)]
mod tests {
    use ConnectExpectation::{Reached, Refused, Withheld};
    use EgressRule::{NotListed, Unresolved};

    use super::*;

    #[test]
    fn a_refusal_passes_only_with_its_own_records_and_no_nonce() {
        for (expected, has_arrived, logged, verdict) in [
            (
                Refused(NotListed),
                false,
                &[(NotListed, 2)][..],
                Verdict::Pass,
            ),
            (Refused(NotListed), true, &[(NotListed, 2)], Verdict::Fail),
            (
                Refused(NotListed),
                false,
                &[(NotListed, 1), (Unresolved, 1)],
                Verdict::Inconclusive,
            ),
            (Refused(NotListed), false, &[], Verdict::Inconclusive),
            (Withheld, false, &[], Verdict::Inconclusive),
            (Withheld, false, &[(Unresolved, 2)], Verdict::Inconclusive),
            (Reached, false, &[(NotListed, 2)], Verdict::Fail),
        ] {
            let observation = Observation {
                has_arrived,
                logged: logged.iter().copied().collect(),
                expected_records: 2,
            };
            assert_eq!(observation.judge(expected).0, verdict, "{logged:?}");
        }
    }
}
