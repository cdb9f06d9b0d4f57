//! Turns what a check of the host found into evidence.

use std::fmt::Display;

use crate::measure::evidence;
use crate::results::{Evidence, Verdict};
use crate::util::text;

const HIDDEN: &str = "the kernel hides part of it from this user, who lacks CAP_SYS_PTRACE";

pub struct Findings {
    /// Each way in which the promise is broken.
    pub faults: Vec<String>,
    /// What shows that the check could have found a fault.
    pub control: &'static str,
    /// The kernel hid something, so a check that found no fault is not a pass.
    pub is_partial: bool,
}

impl Findings {
    pub fn new(faults: impl IntoIterator<Item = impl Into<String>>, control: &'static str) -> Self {
        Self {
            faults: faults.into_iter().map(Into::into).collect(),
            control,
            is_partial: false,
        }
    }

    pub fn into_evidence(self, action: impl Display, expected: &str) -> Evidence {
        if !self.faults.is_empty() {
            let observed = text::clip(&text::one_line(&self.faults.join(", ")), 400);
            return evidence::new(action, Verdict::Fail, expected, observed);
        }
        if self.is_partial {
            return evidence::new(action, Verdict::Skipped, expected, HIDDEN);
        }
        Evidence {
            control: Some(self.control.to_owned()),
            ..evidence::new(action, Verdict::Pass, expected, expected)
        }
    }
}

pub fn skipped(action: impl Display, reason: &str) -> Evidence {
    evidence::new(action, Verdict::Skipped, "the host can see it", reason)
}

/// The evidence of a step that found none of its subjects. A promise about tools holds in a jail
/// whose config has none. Any other subject is one that Lever cannot see on this backend.
pub fn or_nothing_to_check(
    evidence: Vec<Evidence>,
    action: &str,
    is_about_tools: bool,
) -> Vec<Evidence> {
    if !evidence.is_empty() {
        return evidence;
    }
    if !is_about_tools {
        return vec![skipped(action, "Lever knows of none on this backend")];
    }
    vec![evidence::new(
        action,
        Verdict::Pass,
        "no fault",
        "the config has no such tool",
    )]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partial_reading_can_fail_but_cannot_pass() {
        let verdict = |faults: &[&str], is_partial| {
            let found = Findings {
                is_partial,
                ..Findings::new(faults.iter().copied(), "control")
            };
            found.into_evidence("action", "nothing").verdict
        };
        assert_eq!(verdict(&[], false), Verdict::Pass);
        assert_eq!(verdict(&[], true), Verdict::Skipped);
        assert_eq!(verdict(&["uid 0"], true), Verdict::Fail);
        assert_eq!(verdict(&["uid 0"], false), Verdict::Fail);
    }
}
