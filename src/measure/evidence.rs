//! What a step found, before it is tied to the step's name and line.

use std::fmt::Display;

use crate::results::{Evidence, Verdict};

/// `action` must read the same in every run, since diffs match on it.
pub fn finding(
    action: impl Display,
    verdict: Verdict,
    expected: impl Display,
    observed: impl Display,
) -> Evidence {
    Evidence {
        step: String::new(),
        line: None,
        action: action.to_string(),
        verdict,
        expected: expected.to_string(),
        observed: observed.to_string(),
        control: None,
        rule: None,
        backend_alone: None,
        diff: None,
        figures: Default::default(),
    }
}

/// Passes if the two read the same.
pub fn compared(action: impl Display, expected: impl Display, observed: impl Display) -> Evidence {
    let (expected, observed) = (expected.to_string(), observed.to_string());
    finding(
        action,
        if expected == observed {
            Verdict::Pass
        } else {
            Verdict::Fail
        },
        expected,
        observed,
    )
}
