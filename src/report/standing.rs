//! What a report says of an entry, or of a set of them.

use serde::Serialize;

use super::style::Tone;
use crate::results::{Mode, Run, Verdict};

/// Ordered so that the greatest of a set speaks for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Standing {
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

/// Runs of different kinds never share a column, or a folder of the history.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// The only kind that measures a backend.
    Acceptance,
    StandIn,
    SelfTest,
    Verify,
}

crate::util::text::display_as_serialized!(Kind);

impl Standing {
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

    pub fn needs_action(self) -> bool {
        self >= Self::Inconclusive
    }
}

impl Kind {
    pub fn of(run: &Run) -> Self {
        if run.is_self_test() {
            Self::SelfTest
        } else if run.mode == Mode::Verify {
            Self::Verify
        } else if run.subject.stand_in {
            Self::StandIn
        } else {
            Self::Acceptance
        }
    }
}

/// Words that keep a run from being taken for a measurement of its backend.
pub fn labels(run: &Run) -> Vec<String> {
    let mode = Some(Kind::of(run)).filter(|kind| matches!(kind, Kind::SelfTest | Kind::Verify));
    let stand_in = run.subject.stand_in.then_some(Kind::StandIn);
    mode.into_iter()
        .chain(stand_in)
        .map(|kind| kind.to_string())
        .collect()
}

/// Such as `qemu 7.2.22 (tcg, self-test)`.
pub fn name(run: &Run) -> String {
    let subject = &run.subject;
    let details = [vec![subject.accel.clone()], labels(run)]
        .concat()
        .join(", ");
    format!(
        "{} {} ({details})",
        subject.backend, subject.backend_version
    )
}
