//! Lever's exit codes, and how an error maps to one.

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

/// Marks an error as caused by the user's input. The exit code is [`Exit::BadInput`] if this
/// appears anywhere in the error's chain.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct BadInput(Box<dyn std::error::Error + Send + Sync>);

impl BadInput {
    pub fn new(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self(cause.into())
    }
}

pub fn is_bad_input(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| cause.is::<BadInput>())
}

/// Returns the exit code for a program's result, after printing any error to stderr.
pub fn finish(program: &str, result: anyhow::Result<ExitCode>) -> ExitCode {
    result.unwrap_or_else(|error| {
        crate::util::progress::say(format_args!("{program}: {error:#}"));
        if crate::util::process::interrupted() {
            return ExitCode::from(130);
        }
        if is_bad_input(&error) {
            return Exit::BadInput.into();
        }
        Exit::Failed.into()
    })
}
