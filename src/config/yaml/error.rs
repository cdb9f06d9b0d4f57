//! The error type for a YAML file, which prints one line for each problem.

use std::collections::HashSet;
use std::fmt;

use crate::util::text;

/// The most problems that one error shows. A checker that has found more can stop.
pub const MAX_SHOWN: usize = 30;
const MAX_MESSAGE_CHARS: usize = 600;

/// The problems of one file, each displayed as `file:line: message`.
#[derive(Debug, Clone)]
pub struct Error {
    file: String,
    problems: Vec<Problem>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Problem {
    pub line: Option<usize>,
    pub message: String,
}

impl Error {
    pub fn new(file: &str, problems: impl IntoIterator<Item = impl Into<Problem>>) -> Self {
        let mut problems: Vec<Problem> = problems.into_iter().map(Into::into).collect();
        problems.sort_by_key(|problem| problem.line.unwrap_or(usize::MAX));
        let mut seen = HashSet::new();
        problems.retain(|problem| seen.insert(problem.clone()));
        Self {
            file: file.to_owned(),
            problems,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = text::one_line(&self.file);
        let several = self.problems.len() > 1;
        if self.problems.len() > MAX_SHOWN {
            write!(f, "{file} has more than {MAX_SHOWN} problems")?;
        } else if several {
            write!(f, "{file} has {} problems", self.problems.len())?;
        }
        for Problem { line, message } in self.problems.iter().take(MAX_SHOWN) {
            let start = if several { "\n" } else { "" };
            let line = line.map(|line| format!(":{line}")).unwrap_or_default();
            write!(
                f,
                "{start}{file}{line}: {}",
                text::one_line(&text::clip(message, MAX_MESSAGE_CHARS))
            )?;
        }
        if self.problems.len() > MAX_SHOWN {
            write!(f, "\nonly {MAX_SHOWN} are shown")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}

impl Problem {
    pub fn new(line: Option<usize>, message: impl Into<String>) -> Self {
        Self {
            line,
            message: message.into(),
        }
    }

    /// Starts the message with the key, in the form `workers[0].dir`.
    pub(super) fn at(
        line: Option<usize>,
        path: &[impl AsRef<str>],
        message: impl fmt::Display,
    ) -> Self {
        let mut key = String::new();
        for step in path.iter().map(|step| text::clip(step.as_ref(), 60)) {
            key += &match step.parse::<usize>() {
                Ok(_) => format!("[{step}]"),
                Err(_) if key.is_empty() => step,
                Err(_) => format!(".{step}"),
            };
        }
        Self::new(
            line,
            if key.is_empty() {
                message.to_string()
            } else {
                format!("{key}: {message}")
            },
        )
    }
}

impl<M: Into<String>> From<(Option<usize>, M)> for Problem {
    fn from((line, message): (Option<usize>, M)) -> Self {
        Self::new(line, message)
    }
}
