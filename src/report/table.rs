//! The report for a terminal.

use tabled::builder::Builder;
use tabled::settings::style::HorizontalLine;
use tabled::settings::{Color, Padding};

use super::grid::{Cell, Grid};
use super::notes::{Fact, Note};
use super::style::{RESET, Style, Tone};
use super::{notes, style};
use crate::util::text;

const GAP: usize = 2;

pub fn render(grid: &Grid, style: Style) -> String {
    let mut out = summary(grid, style);
    for (name, run) in grid.runs() {
        let notes = notes::of_run(run);
        if grid.outcome.is_none() && !notes.is_empty() {
            out += &format!("\n{}", style.hang("== ", name));
        }
        out.extend(
            notes
                .iter()
                .map(|note| format!("\n{}", explain(note, style))),
        );
    }
    if let Some(outcome) = &grid.outcome {
        out.extend(
            outcome
                .routing
                .iter()
                .map(|routing| format!("\n{}", style.hang("", routing))),
        );
        out += &format!(
            "\n{}",
            style.headline(outcome.tone, outcome.word, &outcome.tally)
        );
        out.extend(
            outcome
                .rest
                .iter()
                .map(|rest| format!("To run the rest: {}\n", text::one_line(rest))),
        );
    }
    out
}

/// The matrix and its sources, with nothing explained.
pub fn summary(grid: &Grid, style: Style) -> String {
    let mut out = style.hang("", &grid.title);
    let about = |lead| {
        grid.about
            .iter()
            .map(|line| style.hang(lead, line))
            .collect::<String>()
    };
    if grid.outcome.is_some() {
        out += &about("");
    }
    out += &tables(grid, style);
    if grid.outcome.is_none() && !grid.about.is_empty() {
        out += &format!("\n{}", about("- "));
    }
    out.extend(
        grid.warnings
            .iter()
            .map(|line| format!("\n{}", style.headline(Tone::Caution, "warning", line))),
    );
    out
}

pub fn explain(note: &Note, style: Style) -> String {
    let body = &note.body;
    let mut out = style.headline(body.standing.tone(), body.standing.word(), &note.heading());
    out.extend(body.facts.iter().map(|known| fact(known, style)));
    for probe in &body.probes {
        for (position, known) in probe.facts.iter().enumerate() {
            let line = fact(known, style);
            out += &if position == 0 {
                line.replacen("    ", "  > ", 1)
            } else {
                line
            };
        }
        for line in &probe.diff {
            let (mark, rule) = line.split_at(usize::from(line.starts_with([' ', '-', '+', '@'])));
            out += &style.hang(&format!("      {mark:1} "), rule);
        }
    }
    out.extend(body.more().map(|more| fact(&more, style)));
    // Never wrapped, so that it can be pasted.
    out.extend(
        note.reruns
            .iter()
            .map(|rerun| format!("    {:10}{}\n", "rerun", text::one_line(rerun))),
    );
    out
}

fn fact((label, value): &Fact, style: Style) -> String {
    style.hang(&format!("    {label:10}"), value)
}

/// A column's heading and cells, each already escaped and broken into lines.
struct Strip(Vec<(Vec<String>, Option<Tone>)>);

impl Strip {
    fn of_text(heading: &str, cells: impl Iterator<Item = String>, limit: usize) -> Self {
        Self(
            [heading.to_owned()]
                .into_iter()
                .chain(cells)
                .map(|raw| (fit(&raw, limit), None))
                .collect(),
        )
    }

    fn of_verdicts<'a>(heading: &[String], cells: impl Iterator<Item = &'a Cell<'a>>) -> Self {
        let heading = (
            heading.iter().flat_map(|line| fit(line, 24)).collect(),
            None,
        );
        let lines = |cell: &Cell| {
            cell.parts
                .iter()
                .flat_map(|part| break_label(part.label()))
                .collect()
        };
        Self(
            [heading]
                .into_iter()
                .chain(cells.map(|cell| (lines(cell), Some(cell.tone()))))
                .collect(),
        )
    }

    fn width(&self) -> usize {
        GAP + self
            .0
            .iter()
            .flat_map(|(lines, _)| lines)
            .map(|line| style::width(line))
            .max()
            .unwrap_or(0)
    }
}

/// Columns that do not fit side by side continue in another table below.
fn tables(grid: &Grid, style: Style) -> String {
    let room = style.width + GAP;
    let names = Strip::of_text(
        grid.corner,
        grid.rows.iter().map(|row| row.name.clone()),
        28,
    );
    let verdicts = grid.headings.iter().enumerate();
    let verdicts: Vec<_> = verdicts
        .map(|(at, heading)| {
            Strip::of_verdicts(heading, grid.rows.iter().map(|row| &row.cells[at]))
        })
        .collect();
    let spare =
        room.saturating_sub(names.width() + verdicts.iter().map(Strip::width).sum::<usize>() + GAP);
    let aside = Strip::of_text(
        grid.aside(),
        grid.rows.iter().map(|row| row.aside()),
        spare.max(15),
    );
    let mut fixed = vec![&names];
    if spare >= 15 || grid.rows.iter().any(|row| row.attacker.is_none()) {
        fixed.push(&aside);
    }
    let (mut out, mut strips) = (String::new(), fixed.clone());
    for strip in &verdicts {
        let used: usize = strips.iter().map(|strip| strip.width()).sum();
        if strips.len() > fixed.len() && used + strip.width() > room {
            out += &table(&std::mem::replace(&mut strips, fixed.clone()), style);
        }
        strips.push(strip);
    }
    out + &table(&strips, style)
}

fn table(strips: &[&Strip], style: Style) -> String {
    let mut builder = Builder::new();
    for row in 0..strips[0].0.len() {
        builder.push_record(strips.iter().map(|strip| strip.0[row].0.join("\n")));
    }
    let mut table = builder.build();
    table.with(tabled::settings::Style::empty().horizontals([(1, HorizontalLine::new('─'))]));
    table.with(Padding::new(0, GAP, 0, 0));
    table.modify(tabled::settings::object::Columns::last(), Padding::zero());
    for (column, strip) in strips.iter().enumerate().filter(|_| style.color) {
        for (row, tone) in strip
            .0
            .iter()
            .enumerate()
            .filter_map(|(row, (_, tone))| Some((row, (*tone)?)))
        {
            table.modify((row, column), Color::new(tone.escape(), RESET));
        }
    }
    table
        .to_string()
        .lines()
        .fold("\n".to_owned(), |out, line| out + line.trim_end() + "\n")
}

fn fit(raw: &str, limit: usize) -> Vec<String> {
    style::wrap(&text::clip(&text::one_line(raw), 120), limit)
}

fn break_label(label: String) -> Vec<String> {
    match label.split_once(" (").filter(|_| label.len() > 20) {
        Some((verdict, remark)) => vec![verdict.to_owned(), format!("  ({remark}")],
        None => vec![label],
    }
}
