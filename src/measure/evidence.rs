//! Builds the evidence that a step returns. The case adds the step's name and line afterwards.
//!
//! `lever matrix diff` compares results across releases, and declared limits match on `observed`.
//! So the wording of `action`, `expected` and `observed` must stay the same.

use std::fmt::Display;

use crate::results::{Evidence, Verdict};

pub fn new(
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

/// Passes if the two values are equal, and fails otherwise. Their wording plays no part.
pub fn compare<T: PartialEq + Display>(action: impl Display, expected: T, observed: T) -> Evidence {
    let verdict = if expected == observed {
        Verdict::Pass
    } else {
        Verdict::Fail
    };
    new(action, verdict, expected, observed)
}
