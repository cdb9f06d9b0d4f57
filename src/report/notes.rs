//! Why an entry is anything but a plain pass.

use std::collections::{HashMap, HashSet};

use super::standing::Standing;
use crate::policy::Posture;
use crate::results::{Entry, Evidence, Run, Verdict};
use crate::util::text;

const SHOWN_PROBES: usize = 3;
const SHOWN_DIFF_LINES: usize = 24;
const SHOWN_CHARS: usize = 600;

/// One explanation, shared by the postures for which it is the same.
pub struct Note {
    pub body: Body,
    pub postures: Vec<Posture>,
    pub reruns: Vec<String>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Body {
    pub standing: Standing,
    /// Such as `lan-unreachable / metadata-reject`.
    pub subject: String,
    pub facts: Vec<Fact>,
    pub probes: Vec<Probe>,
    /// How many more probes have the entry's verdict.
    pub more: usize,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Probe {
    pub facts: Vec<Fact>,
    pub diff: Vec<String>,
}

pub type Fact = (&'static str, String);

/// Worst first.
pub fn of_run(run: &Run) -> Vec<Note> {
    let self_test = run.is_self_test();
    let (mut notes, mut index) = (Vec::<Note>::new(), HashMap::<Body, usize>::new());
    for note in run
        .results
        .iter()
        .flat_map(|entry| of_entry(entry, self_test))
    {
        if let Some(&same) = index.get(&note.body) {
            notes[same].postures.extend(note.postures);
            notes[same].reruns.extend(note.reruns);
            notes[same].reruns.dedup();
        } else {
            index.insert(note.body.clone(), notes.len());
            notes.push(note);
        }
    }
    notes.sort_by_key(|note| std::cmp::Reverse(note.body.standing));
    notes
}

/// The entry's own note, and one for the steps that it skipped.
pub fn of_entry(entry: &Entry, self_test: bool) -> Vec<Note> {
    let standing = Standing::of(entry.verdict, self_test);
    let sabotage = entry
        .sabotage
        .as_ref()
        .map(|sabotage| format!(" / {sabotage}"))
        .unwrap_or_default();
    let subject = format!("{} / {}{sabotage}", entry.guarantee, entry.scenario);
    let note = |standing, subject, facts| Note {
        body: Body {
            standing,
            subject,
            facts: shown(facts),
            probes: Vec::new(),
            more: 0,
        },
        postures: vec![entry.posture],
        reruns: Vec::new(),
    };
    let mut notes = Vec::new();
    if standing.needs_action() {
        let culprits: Vec<_> = with(entry, entry.verdict)
            .filter(|_| standing != Standing::NotCaught)
            .collect();
        let file = if culprits.is_empty() {
            entry.file.clone()
        } else {
            String::new()
        };
        let facts = vec![
            ("checks", entry.title.clone()),
            ("why", why(entry, standing)),
            ("file", file),
        ];
        let mut note = note(standing, subject.clone(), facts);
        note.body.more = culprits.len().saturating_sub(SHOWN_PROBES);
        note.body.probes = first_few(culprits)
            .into_iter()
            .map(|seen| probe(entry, seen))
            .collect();
        note.reruns
            .extend(Some(entry.rerun.clone()).filter(|rerun| !rerun.is_empty()));
        notes.push(note);
    } else if matches!(standing, Standing::Limit | Standing::Skipped) {
        notes.push(note(
            standing,
            subject.clone(),
            vec![("why", why(entry, standing))],
        ));
    }
    if !self_test && matches!(standing, Standing::Pass | Standing::Limit) {
        let skipped = observations(entry, Verdict::Skipped);
        if !skipped.is_empty() {
            notes.push(note(
                Standing::Skipped,
                format!("part of {subject}"),
                vec![("why", skipped)],
            ));
        }
    }
    notes
}

/// Everything that is known of one observation, but for its rule diff.
pub fn facts(entry: &Entry, seen: &Evidence) -> Vec<Fact> {
    let figures: Vec<_> = seen
        .figures
        .iter()
        .map(|(name, figure)| format!("{name} {figure}"))
        .collect();
    let mut facts = vec![
        ("step", seen.step.clone()),
        ("at", place(entry, seen)),
        ("action", seen.action.clone()),
        ("expected", seen.expected.clone()),
        ("observed", seen.observed.clone()),
        ("control", seen.control.clone().unwrap_or_default()),
        ("rule", seen.rule.clone().unwrap_or_default()),
        (
            "backend",
            seen.backend_alone
                .map(|alone| format!("{alone} without Lever's firewall"))
                .unwrap_or_default(),
        ),
        ("figures", figures.join(", ")),
    ];
    facts.retain(|(_, value)| !value.is_empty());
    facts
}

impl Note {
    pub fn heading(&self) -> String {
        let postures: Vec<_> = self.postures.iter().map(Posture::to_string).collect();
        format!(
            "{} ({})",
            text::clip(&self.body.subject, SHOWN_CHARS),
            postures.join(", ")
        )
    }
}

impl Body {
    pub fn more(&self) -> Option<Fact> {
        (self.more > 0).then(|| {
            (
                "and",
                format!(
                    "{} more; the JSON and HTML reports have them all",
                    self.more
                ),
            )
        })
    }
}

fn why(entry: &Entry, standing: Standing) -> String {
    let reason = entry.reason.clone().filter(|reason| !reason.is_empty());
    reason.unwrap_or_else(|| match standing {
        Standing::NotCaught => {
            "the scenario did not fail on a jail that was broken on purpose".to_owned()
        }
        Standing::Limit | Standing::Skipped => observations(entry, entry.verdict),
        _ => String::new(),
    })
}

fn with(entry: &Entry, verdict: Verdict) -> impl Iterator<Item = &Evidence> {
    entry
        .evidence
        .iter()
        .filter(move |seen| seen.verdict == verdict)
}

fn observations(entry: &Entry, verdict: Verdict) -> String {
    let mut known = HashSet::new();
    let distinct = with(entry, verdict).filter(|seen| known.insert((&seen.step, &seen.observed)));
    distinct
        .map(|seen| format!("{}: {}", seen.step, seen.observed))
        .collect::<Vec<_>>()
        .join("; ")
}

/// Prefers one probe from each step, so that a step with dozens does not crowd out the others.
fn first_few(culprits: Vec<&Evidence>) -> Vec<&Evidence> {
    let mut steps = HashSet::new();
    let (mut chosen, repeats): (Vec<_>, Vec<_>) = culprits
        .into_iter()
        .enumerate()
        .partition(|(_, seen)| steps.insert(seen.step.clone()));
    chosen.extend(repeats);
    chosen.truncate(SHOWN_PROBES);
    chosen.sort_by_key(|(position, _)| *position);
    chosen.into_iter().map(|(_, seen)| seen).collect()
}

fn probe(entry: &Entry, seen: &Evidence) -> Probe {
    Probe {
        facts: shown(facts(entry, seen)),
        diff: seen.diff.as_deref().map(changed_lines).unwrap_or_default(),
    }
}

fn place(entry: &Entry, seen: &Evidence) -> String {
    match seen.line {
        Some(line) if entry.file.is_empty() => format!("line {line}"),
        Some(line) => format!("{}:{line}", entry.file),
        None => entry.file.clone(),
    }
}

fn shown(facts: Vec<Fact>) -> Vec<Fact> {
    let known = facts.into_iter().filter(|(_, value)| !value.is_empty());
    known
        .map(|(label, value)| (label, text::clip(&value, SHOWN_CHARS)))
        .collect()
}

/// The changes in a rule diff, each with a line of context on both sides.
fn changed_lines(diff: &str) -> Vec<String> {
    let lines: Vec<_> = diff.lines().collect();
    let changed = |at: usize| {
        lines
            .get(at)
            .is_some_and(|line| line.starts_with(['-', '+']))
    };
    let wanted = |&at: &usize| {
        !lines[at].starts_with(' ') || changed(at + 1) || changed(at.saturating_sub(1))
    };
    let mut kept: Vec<_> = (0..lines.len())
        .filter(wanted)
        .map(|at| text::clip(lines[at], SHOWN_CHARS))
        .collect();
    if kept.len() > SHOWN_DIFF_LINES {
        let cut = kept.split_off(SHOWN_DIFF_LINES).len();
        kept.push(format!("@ {cut} more lines"));
    }
    kept
}
