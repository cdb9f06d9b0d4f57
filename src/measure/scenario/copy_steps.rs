//! The steps that measure a private copy of the tree.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Action, Step};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum CopyAction {
    /// Commits the tree's files on the host, in a new repository if there is none.
    Commit,
    /// Replaces the VM by one with `tree_mode: copy`.
    Start,
    /// Does what `lever push` does.
    Push,
    /// Does what `lever pull` does.
    Pull,
    /// Does what `lever pull` does, and expects the host to refuse the work as invalid.
    RefusePull,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum HostChanges {
    /// Notes every file, for the steps below.
    Mark,
    /// Expects that no file has changed since the mark.
    Nothing,
    /// Expects that git has new objects, that the branch of `lever pull` has moved, and no more.
    Branch,
}

pub fn copy_problem(action: CopyAction, earlier: &[&Step]) -> Option<String> {
    let (needed, name) = match action {
        CopyAction::Commit => return None,
        CopyAction::Start => (CopyAction::Commit, "commit"),
        _ => (CopyAction::Start, "start"),
    };
    let is_needed = |step: &&Step| matches!(step.action, Action::Copy(own) if own == needed);
    (!earlier.iter().any(is_needed)).then(|| format!("needs an earlier `copy: {name}`; add one"))
}

pub fn changes_problem(changes: HostChanges, earlier: &[&Step]) -> Option<String> {
    let marks = |step: &&Step| matches!(step.action, Action::HostChanges(HostChanges::Mark));
    let is_unmarked = changes != HostChanges::Mark && !earlier.iter().any(marks);
    is_unmarked.then(|| "needs an earlier `host_changes: mark`; add one".to_owned())
}
