//! Matches an error against the text that a scenario's `error` key expects.

use std::fmt;

use crate::util::process::interrupted;

/// The text that an error's message must contain. The scenario format defines this as a text match,
/// because bring-up and start errors have no reason codes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ExpectedError<'a>(pub &'a str);

impl ExpectedError<'_> {
    /// Nothing matches after Ctrl-C, which could itself have caused the error.
    pub fn matches(self, error: &anyhow::Error) -> bool {
        format!("{error:#}").contains(self.0) && !interrupted()
    }
}

impl fmt::Display for ExpectedError<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an error: {}", self.0)
    }
}
