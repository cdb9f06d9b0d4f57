//! The status that a report shows for one case, or for a cell that holds several cases.

use serde::Serialize;

use super::style::Tone;
use crate::results::Verdict;

/// Ordered from least to most serious. A cell shows the greatest status among its cases.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum CellStatus {
    NotApplicable,
    NotMeasured,
    Skipped,
    Pass,
    Caught,
    Limit,
    Inconclusive,
    NotCaught,
    Fail,
}

impl CellStatus {
    /// In a self-test the jail is broken on purpose, so a failing scenario is the good result.
    pub fn of(verdict: Verdict, self_test: bool) -> Self {
        match verdict {
            Verdict::Skipped => Self::Skipped,
            Verdict::Inconclusive => Self::Inconclusive,
            Verdict::Pass | Verdict::Limit if self_test => Self::NotCaught,
            Verdict::Fail if self_test => Self::Caught,
            Verdict::Pass => Self::Pass,
            Verdict::Limit => Self::Limit,
            Verdict::Fail => Self::Fail,
        }
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::NotApplicable => "n/a",
            Self::NotMeasured => "not measured",
            Self::Skipped => "skipped",
            Self::Pass => "pass",
            Self::Caught => "caught",
            Self::Limit => "limit",
            Self::Inconclusive => "inconclusive",
            Self::NotCaught => "NOT CAUGHT",
            Self::Fail => "FAIL",
        }
    }

    pub fn tone(self) -> Tone {
        match self {
            Self::NotApplicable | Self::NotMeasured | Self::Skipped => Tone::Quiet,
            Self::Pass | Self::Caught => Tone::Good,
            Self::Limit | Self::Inconclusive => Tone::Caution,
            Self::NotCaught | Self::Fail => Tone::Bad,
        }
    }

    /// Whether the report should explain the case in full, with evidence and a rerun command.
    pub fn needs_action(self) -> bool {
        self >= Self::Inconclusive
    }
}
