//! Renders a report as one HTML page, which has no script and loads nothing.

mod template;

use std::cmp::Reverse;

use askama::Template;
use template::{
    Badge, CaseDetails, Facts, NoteItem, NoteList, ObservationDetails, Page, Panel, Summary,
    TableCell, TableRow, Text,
};

use super::cell_status::CellStatus;
use super::grid::{Cell, Grid, Row};
use super::notes::{self, Fact, Note};
use super::run_summary::RunSummary;
use super::scope::OwnResult;
use super::style::Tone;
use crate::results::{CaseResult, Evidence, Run, Verdict};

/// How many of a case's observations may start expanded.
const EXPANDED_OBSERVATIONS: usize = 3;

pub fn render(grid: &Grid) -> String {
    let rows = grid.rows.iter().enumerate();
    let page = Page {
        title: Text::new(&grid.title),
        summary: grid.summary.as_ref().map(summary),
        warnings: texts(&grid.warnings),
        row_heading: grid.row_heading,
        qualifier_heading: grid.qualifier_heading,
        headings: grid.headings.iter().map(|lines| texts(lines)).collect(),
        rows: rows.map(|(at, row)| table_row(grid, at, row)).collect(),
        notes: grid.runs().filter_map(note_list).collect(),
        about: texts(&grid.about),
        access_html: super::access::html(grid),
    };
    page.render().expect("writing to a string cannot fail")
}

fn summary(summary: &RunSummary) -> Summary {
    Summary {
        badge: badge(summary.tone, summary.word),
        counts: Text::new(&summary.counts_text),
        rest_command: summary.rest_command.as_ref().map(Text::new),
        routing: summary.routing.as_ref().map(Text::new),
        scope: non_empty_facts(summary.scope.in_full()),
        own_heading: summary.scope.own_heading,
        own: summary.scope.own.iter().map(own_item).collect(),
    }
}

fn own_item(own: &OwnResult) -> NoteItem {
    NoteItem {
        badge: status_badge(own.status),
        heading: Text::new(&own.id),
        why: Text::new(&own.title),
    }
}

fn table_row(grid: &Grid, number: usize, row: &Row) -> TableRow {
    let mut cells = Vec::new();
    for (column, (cell, heading)) in row.cells.iter().zip(&grid.headings).enumerate() {
        let badges = cell
            .parts
            .iter()
            .map(|part| badge(part.tone(), &part.label()));
        cells.push(TableCell {
            badges: badges.collect(),
            attacker: cell.attacker_line().map(Text::new),
            panel: panel(cell, &format!("cell-{number}-{column}"), heading),
        });
    }
    TableRow {
        name: Text::new(&row.name),
        promise: row.promise.map(Text::new),
        qualifier: Text::new(&row.qualifier),
        cells,
    }
}

fn panel(cell: &Cell, id: &str, heading: &[String]) -> Option<Panel> {
    if cell.cases.is_empty() && cell.not_run.is_empty() {
        return None;
    }
    let mut cases = cell.cases.clone();
    cases.sort_by_key(|case| Reverse(CellStatus::of(case.verdict, cell.self_test)));
    let cases = cases.iter().map(|case| case_details(case, cell.self_test));
    let not_run = cell
        .not_run
        .iter()
        .map(|case| (Text::new(&case.scenario), case.posture));
    Some(Panel {
        id: Text::new(id),
        column: Text::new(heading.join(", ")),
        cases: cases.collect(),
        not_run: not_run.collect(),
    })
}

fn case_details(case: &CaseResult, self_test: bool) -> CaseDetails {
    let status = CellStatus::of(case.verdict, self_test);
    let mut worst_first: Vec<_> = case.evidence.iter().collect();
    worst_first.sort_by_key(|evidence| Reverse(evidence.verdict.max(Verdict::Pass)));
    let observations = worst_first.iter().enumerate().map(|(position, evidence)| {
        let open = position < EXPANDED_OBSERVATIONS && evidence.verdict > Verdict::Pass;
        observation_details(case, evidence, open)
    });
    let measured_in = case
        .measured_in
        .map(|posture| format!("the {posture} posture only"));
    CaseDetails {
        open: status != CellStatus::Pass,
        badge: status_badge(status),
        scenario: Text::new(&case.scenario),
        posture: case.posture,
        title: Text::new(&case.title),
        facts: non_empty_facts(vec![
            ("sabotage", case.sabotage.clone().unwrap_or_default()),
            (
                "attacker",
                case.attacker()
                    .map(|attacker| attacker.to_string())
                    .unwrap_or_default(),
            ),
            ("why", case.reason.clone().unwrap_or_default()),
            ("ran in", measured_in.unwrap_or_default()),
            ("file", case.file.clone()),
            ("rerun", case.rerun.clone()),
        ]),
        observations: observations.collect(),
    }
}

fn observation_details(case: &CaseResult, evidence: &Evidence, open: bool) -> ObservationDetails {
    let mut facts = notes::facts(case, evidence);
    facts.retain(|(label, _)| !matches!(*label, "step" | "action"));
    let lines = |diff: &str| diff.lines().map(Text::new).collect();
    ObservationDetails {
        open,
        badge: status_badge(CellStatus::of(evidence.verdict, false)),
        step: Text::new(&evidence.step),
        action: Text::new(&evidence.action),
        facts: non_empty_facts(facts),
        rule_diff: evidence.diff.as_deref().map(lines),
    }
}

/// Lists every case that is not a plain pass, so that the reader need not open each cell.
fn note_list((name, run): (&str, &Run)) -> Option<NoteList> {
    let notes: Vec<_> = notes::of_run(run).iter().map(note_item).collect();
    if notes.is_empty() {
        return None;
    }
    Some(NoteList {
        run: Text::new(name),
        notes,
    })
}

fn note_item(note: &Note) -> NoteItem {
    let why = note
        .explanation
        .facts
        .iter()
        .find(|(label, _)| *label == "why");
    NoteItem {
        badge: status_badge(note.explanation.status),
        heading: Text::new(note.heading()),
        why: Text::new(why.map_or("", |(_, why)| why)),
    }
}

fn non_empty_facts(facts: Vec<Fact>) -> Facts {
    let known = facts.into_iter().filter(|(_, value)| !value.is_empty());
    known
        .map(|(label, value)| (label, Text::new(value)))
        .collect()
}

fn status_badge(status: CellStatus) -> Badge {
    badge(status.tone(), status.word())
}

fn badge(tone: Tone, label: &str) -> Badge {
    Badge {
        tone,
        label: Text::new(label),
    }
}

fn texts(lines: &[String]) -> Vec<Text> {
    lines.iter().map(Text::new).collect()
}
