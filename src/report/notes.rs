//! Builds the notes that explain each case that is not a plain pass.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};

use super::cell_status::CellStatus;
use crate::policy::Posture;
use crate::results::{CaseResult, Evidence, Run, Verdict};
use crate::util::text;

const SHOWN_PROBES: usize = 3;
const SHOWN_DIFF_LINES: usize = 24;
const SHOWN_CHARS: usize = 600;

/// One explanation, with all the postures that it applies to.
pub struct Note {
    pub explanation: Explanation,
    pub postures: Vec<Posture>,
    pub reruns: Vec<String>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Explanation {
    pub status: CellStatus,
    /// Such as `lan-unreachable / metadata-reject`.
    pub subject: String,
    pub facts: Vec<Fact>,
    pub probes: Vec<Probe>,
    /// How many probes with the case's verdict are not shown.
    pub more: usize,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Probe {
    pub facts: Vec<Fact>,
    pub diff: Vec<String>,
}

/// A label and its value.
pub type Fact = (&'static str, String);

/// Returns the run's notes, worst first.
pub fn of_run(run: &Run) -> Vec<Note> {
    if run.is_of_sandbox() {
        return of_sandbox(run);
    }
    let self_test = run.is_self_test();
    let (mut notes, mut index) = (Vec::<Note>::new(), HashMap::<Explanation, usize>::new());
    // A result that was copied to the other posture is explained once, under both postures.
    let with_copies = |case: &CaseResult| {
        let mut notes = of_case(case, self_test);
        for note in &mut notes {
            let copies = run.results.iter().filter(|other| other.is_copy_of(case));
            note.postures.extend(copies.map(|copy| copy.posture));
            note.postures.sort();
        }
        notes
    };
    let originals = run.results.iter().filter(|case| !run.is_copy(case));
    for note in originals.flat_map(with_copies) {
        if let Some(&same) = index.get(&note.explanation) {
            notes[same].postures.extend(note.postures);
            notes[same].reruns.extend(note.reruns);
            notes[same].reruns.dedup();
        } else {
            index.insert(note.explanation.clone(), notes.len());
            notes.push(note);
        }
    }
    notes.sort_by_key(|note| Reverse(note.explanation.status));
    notes
}

/// Many of a sandbox's cases often lack a verdict for the same reason, and those share a note.
fn of_sandbox(run: &Run) -> Vec<Note> {
    let mut groups = BTreeMap::<_, Vec<&CaseResult>>::new();
    for (position, case) in run.results.iter().enumerate() {
        let has_verdict = case.verdict.is_measured();
        let key = (
            Reverse(case.verdict),
            has_verdict.then_some(position),
            &case.reason,
        );
        groups.entry(key).or_default().push(case);
    }
    let of_group = |cases: Vec<&CaseResult>| {
        let mut notes = of_case(cases[0], false);
        for note in notes.iter_mut().filter(|_| cases.len() > 1) {
            let ids = Vec::from_iter(cases.iter().map(|case| &*case.scenario));
            note.explanation.subject = ids.join(", ");
            note.explanation.facts.retain(|(label, _)| *label == "why");
        }
        notes
    };
    groups.into_values().flat_map(of_group).collect()
}

/// Returns a note on the case's verdict, and another on any steps that the case skipped.
pub fn of_case(case: &CaseResult, self_test: bool) -> Vec<Note> {
    let status = CellStatus::of(case.verdict, self_test);
    let sabotage = case
        .sabotage
        .as_ref()
        .map(|sabotage| format!(" / {sabotage}"))
        .unwrap_or_default();
    let subject = format!("{} / {}{sabotage}", case.guarantee, case.scenario);
    let note = |status, subject, facts| Note {
        explanation: Explanation {
            status,
            subject,
            facts: clip_facts(facts),
            probes: Vec::new(),
            more: 0,
        },
        postures: Vec::from_iter(case.shown_posture()),
        reruns: Vec::new(),
    };
    let mut notes = Vec::new();
    if status.needs_action() && case.in_sandbox {
        // A sandbox often fails much by design, so its notes are short.
        let mut note = note(status, subject.clone(), sandbox_facts(case));
        note.reruns.push(case.rerun.clone());
        notes.push(note);
    } else if status.needs_action() {
        let deciding: Vec<_> = evidence_with(case, case.verdict)
            .filter(|_| status != CellStatus::NotCaught)
            .collect();
        let file = if deciding.is_empty() {
            case.file.clone()
        } else {
            String::new()
        };
        let attacker = case.unusual_attacker().map(|attacker| attacker.to_string());
        let facts = vec![
            ("checks", case.title.clone()),
            ("attacker", attacker.unwrap_or_default()),
            ("why", why(case, status)),
            ("file", file),
        ];
        let mut note = note(status, subject.clone(), facts);
        note.explanation.more = deciding.len().saturating_sub(SHOWN_PROBES);
        note.explanation.probes = pick_shown_probes(deciding)
            .into_iter()
            .map(|evidence| probe(case, evidence))
            .collect();
        note.reruns
            .extend(Some(case.rerun.clone()).filter(|rerun| !rerun.is_empty()));
        notes.push(note);
    } else if matches!(status, CellStatus::Limit | CellStatus::Skipped) {
        notes.push(note(
            status,
            subject.clone(),
            vec![("why", why(case, status))],
        ));
    }
    if !self_test && matches!(status, CellStatus::Pass | CellStatus::Limit) {
        let skipped = observations(case, Verdict::Skipped);
        if !skipped.is_empty() {
            notes.push(note(
                CellStatus::Skipped,
                format!("part of {subject}"),
                vec![("why", skipped)],
            ));
        }
    }
    notes
}

/// Returns every field of an observation except its rule diff.
pub fn facts(case: &CaseResult, evidence: &Evidence) -> Vec<Fact> {
    let figures: Vec<_> = evidence
        .figures
        .iter()
        .map(|(name, figure)| format!("{name} {figure}"))
        .collect();
    let mut facts = vec![
        ("step", evidence.step.clone()),
        ("at", location(case, evidence)),
        ("action", evidence.action.clone()),
        ("expected", evidence.expected.clone()),
        ("observed", evidence.observed.clone()),
        ("control", evidence.control.clone().unwrap_or_default()),
        ("rule", evidence.rule.clone().unwrap_or_default()),
        (
            "backend",
            evidence
                .backend_alone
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
        let subject = text::clip(&self.explanation.subject, SHOWN_CHARS);
        if postures.is_empty() {
            return subject;
        }
        format!("{subject} ({})", postures.join(", "))
    }
}

impl Explanation {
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

fn sandbox_facts(case: &CaseResult) -> Vec<Fact> {
    let succeeded = Vec::from_iter(evidence_with(case, Verdict::Fail).map(|found| &found.action));
    let why = match succeeded.len() {
        0 => case.reason.clone().unwrap_or_default(),
        count => format!(
            "succeeded, {count} of {}: {}",
            case.evidence.len(),
            text::some_of(&succeeded)
        ),
    };
    vec![("checks", case.title.clone()), ("why", why)]
}

fn why(case: &CaseResult, status: CellStatus) -> String {
    let reason = case.reason.clone().filter(|reason| !reason.is_empty());
    reason.unwrap_or_else(|| match status {
        CellStatus::NotCaught => {
            "the scenario did not fail on a jail that was broken on purpose".to_owned()
        }
        CellStatus::Limit | CellStatus::Skipped => observations(case, case.verdict),
        _ => String::new(),
    })
}

fn evidence_with(case: &CaseResult, verdict: Verdict) -> impl Iterator<Item = &Evidence> {
    case.evidence
        .iter()
        .filter(move |evidence| evidence.verdict == verdict)
}

fn observations(case: &CaseResult, verdict: Verdict) -> String {
    let mut known = HashSet::new();
    let distinct = evidence_with(case, verdict)
        .filter(|evidence| known.insert((&evidence.step, &evidence.observed)));
    distinct
        .map(|evidence| format!("{}: {}", evidence.step, evidence.observed))
        .collect::<Vec<_>>()
        .join("; ")
}

/// Prefers one probe from each step, so that a step with dozens of probes does not hide the other
/// steps.
fn pick_shown_probes(deciding: Vec<&Evidence>) -> Vec<&Evidence> {
    let mut steps = HashSet::new();
    let (mut chosen, repeats): (Vec<_>, Vec<_>) = deciding
        .into_iter()
        .enumerate()
        .partition(|(_, evidence)| steps.insert(evidence.step.clone()));
    chosen.extend(repeats);
    chosen.truncate(SHOWN_PROBES);
    chosen.sort_by_key(|(position, _)| *position);
    chosen.into_iter().map(|(_, evidence)| evidence).collect()
}

fn probe(case: &CaseResult, evidence: &Evidence) -> Probe {
    Probe {
        facts: clip_facts(facts(case, evidence)),
        diff: evidence
            .diff
            .as_deref()
            .map(changed_lines)
            .unwrap_or_default(),
    }
}

fn location(case: &CaseResult, evidence: &Evidence) -> String {
    match evidence.line {
        Some(line) if case.file.is_empty() => format!("line {line}"),
        Some(line) => format!("{}:{line}", case.file),
        None => case.file.clone(),
    }
}

fn clip_facts(facts: Vec<Fact>) -> Vec<Fact> {
    let known = facts.into_iter().filter(|(_, value)| !value.is_empty());
    known
        .map(|(label, value)| (label, text::clip(&value, SHOWN_CHARS)))
        .collect()
}

/// Returns the changed lines of a rule diff, each with one line of context on both sides.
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
