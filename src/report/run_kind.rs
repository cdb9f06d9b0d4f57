//! Tells real measurements from other kinds of run, and names a run for display.

use serde::Serialize;

use crate::results::{Mode, Run};

/// Runs of different kinds never share a matrix column or a history folder.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum RunKind {
    /// The only kind that measures a backend.
    Acceptance,
    /// An acceptance run on an imitation of a backend, made for tests.
    StandIn,
    SelfTest,
    Verify,
    Policy,
}

crate::util::text::display_as_serialized!(RunKind);

impl RunKind {
    pub fn of(run: &Run) -> Self {
        if run.is_self_test() {
            Self::SelfTest
        } else if run.mode == Mode::Verify {
            Self::Verify
        } else if run.mode == Mode::Policy {
            Self::Policy
        } else if run.subject.stand_in {
            Self::StandIn
        } else {
            Self::Acceptance
        }
    }
}

/// The labels, such as `self-test`, that warn that a run is not a real measurement.
pub fn labels(run: &Run) -> Vec<String> {
    let mode = Some(RunKind::of(run))
        .filter(|kind| !matches!(kind, RunKind::Acceptance | RunKind::StandIn));
    let stand_in = run.subject.stand_in.then_some(RunKind::StandIn);
    mode.into_iter()
        .chain(stand_in)
        .map(|kind| kind.to_string())
        .collect()
}

/// A name such as `qemu 7.2.22 (tcg, self-test)`.
pub fn display_name(run: &Run) -> String {
    let subject = &run.subject;
    let details = [vec![subject.accel.clone()], labels(run)]
        .concat()
        .join(", ");
    format!(
        "{} {} ({details})",
        subject.backend, subject.backend_version
    )
}
