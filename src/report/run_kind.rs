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
    /// A run of `lever measure`.
    Sandbox,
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
        } else if run.is_of_sandbox() {
            Self::Sandbox
        } else if run.subject.stand_in {
            Self::StandIn
        } else {
            Self::Acceptance
        }
    }
}

/// The labels, such as `self-test`, that warn that a run does not measure one of Lever's backends.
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
    let details = Vec::from_iter(accel(run).map(str::to_owned).into_iter().chain(labels(run)));
    format!("{} ({})", name_and_version(run), details.join(", "))
}

pub fn name_and_version(run: &Run) -> String {
    let subject = &run.subject;
    let both = format!("{} {}", subject.backend, subject.backend_version);
    both.trim_end().to_owned()
}

/// Lever does not know whether a sandbox has an accelerator.
pub fn accel(run: &Run) -> Option<&str> {
    (!run.is_of_sandbox()).then_some(&run.subject.accel)
}

/// The prefix of a sandbox, as the user typed it.
pub fn prefix(run: &Run) -> Option<String> {
    Some(match &run.subject.prefix.as_ref()?[..] {
        [] => "none".to_owned(),
        words => crate::util::text::shell_words(words),
    })
}
