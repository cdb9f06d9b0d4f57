//! The `start` step, which starts agents.

use std::fmt;

use anyhow::Result;

use super::expected_error::ExpectedError;
use crate::measure::evidence;
use crate::measure::lab::Lab;
use crate::measure::scenario::Start;
use crate::results::Evidence;

#[derive(Clone, Copy, PartialEq, Eq)]
enum StartResult<'a> {
    Started,
    Failed(ExpectedError<'a>),
}

/// A start that fails with an unexpected error makes the step inconclusive.
pub fn start(lab: &mut Lab, start: &Start) -> Result<Vec<Evidence>> {
    lab.prepare_for_agents()?;
    let expected_error = start.error.as_deref().map(ExpectedError);
    let expected = expected_error.map_or(StartResult::Started, StartResult::Failed);
    let mut evidence = Vec::new();
    for agent in start.agents.iter() {
        let observed = match (lab.start_agent(agent), expected_error) {
            (Ok(()), _) => StartResult::Started,
            (Err(error), Some(wanted)) if wanted.matches(&error) => StartResult::Failed(wanted),
            (Err(error), _) => return Err(error),
        };
        evidence.push(evidence::compare(
            format!("start the {agent}"),
            expected,
            observed,
        ));
    }
    Ok(evidence)
}

impl fmt::Display for StartResult<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Started => f.write_str("started"),
            Self::Failed(error) => error.fmt(f),
        }
    }
}
