//! Exit codes, and the error that selects the one for bad input.

use std::process::ExitCode;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Ok = 0,
    /// A guarantee failed, drift was found, or the command failed.
    Failed = 1,
    /// Bad usage, config or scenario.
    BadInput = 2,
    /// Nothing failed, but something could not be measured.
    Unmeasured = 3,
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

/// Marks an error as the fault of the input. Anywhere in an error's chain, it gives [`Exit::BadInput`].
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct BadInput(Box<dyn std::error::Error + Send + Sync>);

impl BadInput {
    pub fn new(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self(cause.into())
    }
}

/// Prints an error to stderr, and picks its exit code.
pub fn finish(program: &str, outcome: anyhow::Result<ExitCode>) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        crate::util::progress::say(format_args!("{program}: {error:#}"));
        if crate::util::process::interrupted() {
            return ExitCode::from(130);
        }
        let bad_input = error.chain().any(|cause| cause.is::<BadInput>());
        if bad_input {
            Exit::BadInput
        } else {
            Exit::Failed
        }
        .into()
    })
}
