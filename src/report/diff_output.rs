//! Renders the diff of two runs as text, Markdown or JSON.

use std::collections::BTreeSet;

use super::cell_status::CellStatus;
use super::diff::{BackendChange, Change, ChangeKind, Diff};
use super::escape;
use super::escape::markdown;
use super::markdown::row;
use super::notes::Fact;
use super::style::{Style, Tone};
use crate::results::{BackendAlone, Verdict};
use crate::util::{ci_log, text};

const SHOWN_CHECKS: usize = 3;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum DiffFormat {
    #[default]
    #[value(alias = "text")]
    Table,
    Json,
    Markdown,
}

impl Diff {
    pub fn render(&self, format: DiffFormat, style: Style) -> String {
        match format {
            DiffFormat::Table => ci_log::escape_commands(&self.text(style), ci_log::TEXT),
            DiffFormat::Json => escape::json(self),
            DiffFormat::Markdown => ci_log::escape_commands(&self.markdown(), ci_log::TEXT),
        }
    }

    fn text(&self, style: Style) -> String {
        let mut out = style.wrap_after("", &format!("From {} to {}", self.old, self.new));
        out.extend(
            self.warnings
                .iter()
                .map(|warning| style.headline(Tone::Caution, "warning", warning)),
        );
        if !self.holds_against.is_empty() {
            out.push('\n');
        }
        for change in &self.holds_against {
            let (tone, word) = change.kind.label();
            let (guarantee, old, new) = (change.guarantee, change.old.label(), change.new.label());
            let line = format!("{guarantee} holds against: {old} -> {new}");
            out += &style.headline(tone, word, &line);
        }
        let mut spaced = true;
        for change in self.listed() {
            let (tone, word) = change.kind.label();
            let regressed = change.kind == ChangeKind::Regressed;
            if std::mem::replace(&mut spaced, regressed) {
                out.push('\n');
            }
            let (old, new) = (verdict(change.old), verdict(change.new));
            out += &style.headline(tone, word, &format!("{}: {old} -> {new}", change.subject()));
            out.extend(
                change
                    .facts()
                    .iter()
                    .map(|(label, value)| style.wrap_after(&format!("    {label:10}"), value)),
            );
            let rerun = change.rerun.iter().filter(|_| regressed);
            out.extend(rerun.map(|rerun| format!("    {:10}{}\n", "rerun", text::one_line(rerun))));
        }
        if !self.backend_alone.is_empty() {
            out += "\nThe backend alone, without Lever's firewall:\n";
        }
        for change in &self.backend_alone {
            let tone = if change.new == BackendAlone::Reached {
                Tone::Caution
            } else {
                Tone::Good
            };
            out += &style.headline(
                tone,
                &format!("  {} -> {}", change.old, change.new),
                &change.subject(),
            );
        }
        if let Some(scenarios) = self.not_rerun() {
            out += &format!("\n{}", style.headline(Tone::Quiet, "not rerun", &scenarios));
            out += &format!(
                "To compare those too: {}\n",
                text::one_line(&self.run_all_command)
            );
        }
        let (tone, word, counts_text) = self.conclusion();
        format!("{out}\n{}", style.headline(tone, word, &counts_text))
    }

    fn markdown(&self) -> String {
        let (_, word, counts_text) = self.conclusion();
        let mut out = format!(
            "**{word}** from {} to {}: {counts_text}\n",
            markdown(&self.old),
            markdown(&self.new)
        );
        out.extend(
            self.warnings
                .iter()
                .map(|warning| format!("\n> **Warning:** {}\n", markdown(warning))),
        );
        if !self.holds_against.is_empty() {
            out += "\n| change | guarantee | held against | holds against |\n| --- | --- | --- | --- |\n";
        }
        for change in &self.holds_against {
            out += &row([
                change.kind.label().1.to_owned(),
                markdown(change.guarantee.name()),
                change.old.label(),
                change.new.label(),
            ]);
        }
        if self.listed().next().is_some() {
            out +=
                "\n| change | scenario | old | new | detail |\n| --- | --- | --- | --- | --- |\n";
        }
        for change in self.listed() {
            let why: Vec<_> = change
                .facts()
                .iter()
                .map(|(label, value)| format!("{label}: {value}"))
                .collect();
            let (subject, why) = (change.subject(), why.join("; "));
            out += &row([
                change.kind.label().1,
                &subject,
                verdict(change.old),
                verdict(change.new),
                &why,
            ]
            .map(markdown));
        }
        if !self.backend_alone.is_empty() {
            out += "\n| the backend alone, without Lever's firewall | old | new |\n| --- | --- | --- |\n";
        }
        for change in &self.backend_alone {
            out += &row([
                markdown(&change.subject()),
                change.old.to_string(),
                change.new.to_string(),
            ]);
        }
        out.extend(
            self.not_rerun()
                .map(|scenarios| format!("\nNot rerun: {}\n", markdown(&scenarios))),
        );
        out
    }

    /// The changes that get a line each. Scenarios that were not rerun share one line instead.
    fn listed(&self) -> impl Iterator<Item = &Change> {
        self.changes
            .iter()
            .filter(|change| change.kind != ChangeKind::NotRerun)
    }

    fn of_kind(&self, kind: ChangeKind) -> impl Iterator<Item = &Change> {
        self.changes
            .iter()
            .filter(move |change| change.kind == kind)
    }

    fn not_rerun(&self) -> Option<String> {
        let names: BTreeSet<_> = self
            .of_kind(ChangeKind::NotRerun)
            .map(|change| change.scenario.as_str())
            .collect();
        (!names.is_empty()).then(|| Vec::from_iter(names).join(", "))
    }

    /// The tone, first word and remaining text of the line that sums up the diff.
    fn conclusion(&self) -> (Tone, &'static str, String) {
        let not_rerun = self.of_kind(ChangeKind::NotRerun).count();
        let mut counts_text = format!(
            "{} changed, {} unchanged",
            self.listed().count(),
            self.unchanged
        );
        let attackers = |kind| {
            self.holds_against
                .iter()
                .filter(move |change| change.kind == kind)
        };
        for (count, what) in [
            (
                attackers(ChangeKind::Regressed).count(),
                "with a weaker attacker",
            ),
            (
                attackers(ChangeKind::Improved).count(),
                "with a stronger attacker",
            ),
            (not_rerun, "not rerun"),
            (self.backend_alone.len(), "changed in the backend alone"),
        ] {
            counts_text.extend((count > 0).then(|| format!(", {count} {what}")));
        }
        let lost: BTreeSet<_> = self
            .of_kind(ChangeKind::Regressed)
            .map(|change| change.guarantee)
            .chain(attackers(ChangeKind::Regressed).map(|change| change.guarantee))
            .collect();
        let lost: Vec<_> = lost.iter().map(ToString::to_string).collect();
        if self.regressed() {
            (
                Tone::Bad,
                "REGRESSED",
                format!("{} ({counts_text})", lost.join(", ")),
            )
        } else if self.comparable {
            (Tone::Good, "No regression", counts_text)
        } else {
            (Tone::Caution, "INCOMPLETE", counts_text)
        }
    }
}

impl Change {
    fn subject(&self) -> String {
        let subject = format!("{} / {}", self.guarantee, text::clip(&self.scenario, 120));
        if self.in_sandbox {
            return subject;
        }
        format!("{subject} ({})", self.posture)
    }

    fn facts(&self) -> Vec<Fact> {
        let why = self
            .reason
            .iter()
            .map(|reason| ("why", text::clip(reason, 600)));
        let lost = self
            .lost_checks
            .iter()
            .take(SHOWN_CHECKS)
            .map(|check| ("lost", text::clip(check, 600)));
        let more = self.lost_checks.len().saturating_sub(SHOWN_CHECKS);
        why.chain(lost)
            .chain((more > 0).then(|| ("and", format!("{more} more checks"))))
            .collect()
    }
}

impl ChangeKind {
    fn label(self) -> (Tone, &'static str) {
        match self {
            Self::Regressed => (Tone::Bad, "WORSE"),
            Self::Changed => (Tone::Caution, "changed"),
            Self::Improved => (Tone::Good, "better"),
            Self::New => (Tone::Quiet, "new"),
            Self::NotRerun => (Tone::Quiet, "not rerun"),
        }
    }
}

impl BackendChange {
    fn subject(&self) -> String {
        text::clip(
            &format!(
                "{} ({}), {}: {}",
                self.scenario, self.posture, self.step, self.action
            ),
            600,
        )
    }
}

fn verdict(verdict: Option<Verdict>) -> &'static str {
    verdict
        .map_or(CellStatus::NotMeasured, |verdict| {
            CellStatus::of(verdict, false)
        })
        .word()
}
