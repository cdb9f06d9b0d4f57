//! Renders a report as a text table for a terminal.

use tabled::builder::Builder;
use tabled::settings::style::HorizontalLine;
use tabled::settings::{Color, Padding};

use super::grid::{Cell, Grid, HOLDS_AGAINST};
use super::notes::{Fact, Note};
use super::scope::Scope;
use super::style::{RESET, Style, Tone};
use super::{notes, style};
use crate::util::text;

const GAP: usize = 2;

pub fn render(grid: &Grid, style: Style) -> String {
    let mut out = summary(grid, style);
    out += &super::access::table(grid, style);
    for (name, run) in grid.runs() {
        let notes = notes::of_run(run);
        if grid.summary.is_none() && !notes.is_empty() {
            out += &format!("\n{}", style.wrap_after("== ", name));
        }
        out.extend(
            notes
                .iter()
                .map(|note| format!("\n{}", explain(note, style))),
        );
    }
    if let Some(summary) = &grid.summary {
        out += &scope(&summary.scope, style);
        out.extend(
            summary
                .routing
                .iter()
                .map(|routing| format!("\n{}", style.wrap_after("", routing))),
        );
        out += &format!(
            "\n{}",
            style.headline(summary.tone, summary.word, &summary.counts_text)
        );
        out.extend(
            summary
                .rest_command
                .iter()
                .map(|rest_command| format!("To run the rest: {}\n", text::one_line(rest_command))),
        );
    }
    out
}

/// Renders the table, its sources and any warnings, without the notes.
pub fn summary(grid: &Grid, style: Style) -> String {
    let mut out = style.wrap_after("", &grid.title);
    let about = |lead| {
        grid.about
            .iter()
            .map(|line| style.wrap_after(lead, line))
            .collect::<String>()
    };
    if grid.summary.is_some() {
        out += &about("");
    }
    out += &tables(grid, style);
    if grid.summary.is_none() && !grid.about.is_empty() {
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
    let explanation = &note.explanation;
    let mut out = style.headline(
        explanation.status.tone(),
        explanation.status.word(),
        &note.heading(),
    );
    out.extend(explanation.facts.iter().map(|known| fact(known, style)));
    for probe in &explanation.probes {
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
            out += &style.wrap_after(&format!("      {mark:1} "), rule);
        }
    }
    out.extend(explanation.more().map(|more| fact(&more, style)));
    // A rerun command is never wrapped, so that the user can paste it.
    out.extend(
        note.reruns
            .iter()
            .map(|rerun| format!("    {:10}{}\n", "rerun", text::one_line(rerun))),
    );
    out
}

fn scope(scope: &Scope, style: Style) -> String {
    let mut out = String::new();
    if !scope.own.is_empty() {
        out += &format!("\n{}", style.wrap_after("", scope.own_heading));
    }
    for own in &scope.own {
        let line = format!("{}: {}", own.id, own.title);
        out += &style.headline(own.status.tone(), own.status.word(), &line);
    }
    out.push('\n');
    for (label, value) in scope.in_brief() {
        out += &style.wrap_after(&format!("{label:12}"), &value);
    }
    out
}

fn fact((label, value): &Fact, style: Style) -> String {
    style.wrap_after(&format!("    {label:10}"), value)
}

/// A column's heading and cells, each already escaped and broken into lines.
struct Column(Vec<Entry>);

type Entry = (Vec<String>, Option<Tone>);

impl Column {
    fn of_text(heading: &str, cells: impl Iterator<Item = String>, limit: usize) -> Self {
        Self(
            [heading.to_owned()]
                .into_iter()
                .chain(cells)
                .map(|raw| (fit(&raw, limit), None))
                .collect(),
        )
    }

    fn of_names(heading: &str, grid: &Grid) -> Self {
        Self::of_text(heading, grid.rows.iter().map(|row| row.name.clone()), 28)
    }

    /// Returns each of the grid's columns, with what `show` makes of its cells.
    fn of_cells(grid: &Grid, show: fn(&Cell) -> Entry) -> Vec<Self> {
        let column = |(at, heading): (usize, &Vec<String>)| {
            let heading = heading.iter().flat_map(|line| fit(line, 24)).collect();
            let cells = grid.rows.iter().map(|row| show(&row.cells[at]));
            Self([(heading, None)].into_iter().chain(cells).collect())
        };
        grid.headings.iter().enumerate().map(column).collect()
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

/// A matrix gets a second table for its attackers, because they do not fit beside the verdicts.
fn tables(grid: &Grid, style: Style) -> String {
    let names = Column::of_names(grid.row_heading, grid);
    let verdicts = Column::of_cells(grid, verdict_entry);
    let Some(heading) = grid.qualifier_heading else {
        let attackers = Column::of_cells(grid, attacker_entry);
        return side_by_side(vec![&names], &verdicts, style)
            + &side_by_side(
                vec![&Column::of_names(HOLDS_AGAINST, grid)],
                &attackers,
                style,
            );
    };
    let used = names.width() + verdicts.iter().map(Column::width).sum::<usize>();
    let qualifier = Column::of_text(
        heading,
        grid.rows.iter().map(|row| row.qualifier.clone()),
        style.width.saturating_sub(used).max(15),
    );
    if heading == HOLDS_AGAINST && used + qualifier.width() > style.width + GAP {
        return side_by_side(vec![&names], &verdicts, style) + &table(&[&names, &qualifier], style);
    }
    side_by_side(vec![&names, &qualifier], &verdicts, style)
}

fn verdict_entry(cell: &Cell) -> Entry {
    let lines = cell.parts.iter().flat_map(|part| break_label(part.label()));
    (lines.collect(), Some(cell.tone()))
}

fn attacker_entry(cell: &Cell) -> Entry {
    let Some(holding) = cell.holding else {
        return (Vec::new(), None);
    };
    let tone = (!holding.measured).then_some(Tone::Quiet);
    (break_label(holding.full_label()), tone)
}

/// Columns that do not fit side by side continue in another table below, which repeats `fixed`.
fn side_by_side<'a>(fixed: Vec<&'a Column>, others: &'a [Column], style: Style) -> String {
    let room = style.width + GAP;
    let (mut out, mut columns) = (String::new(), fixed.clone());
    for column in others {
        let used: usize = columns.iter().map(|column| column.width()).sum();
        if columns.len() > fixed.len() && used + column.width() > room {
            out += &table(&std::mem::replace(&mut columns, fixed.clone()), style);
        }
        columns.push(column);
    }
    out + &table(&columns, style)
}

fn table(columns: &[&Column], style: Style) -> String {
    let mut builder = Builder::new();
    for row in 0..columns[0].0.len() {
        builder.push_record(columns.iter().map(|column| column.0[row].0.join("\n")));
    }
    let mut table = builder.build();
    table.with(tabled::settings::Style::empty().horizontals([(1, HorizontalLine::new('─'))]));
    table.with(Padding::new(0, GAP, 0, 0));
    table.modify(tabled::settings::object::Columns::last(), Padding::zero());
    for (index, column) in columns.iter().enumerate().filter(|_| style.color) {
        for (row, tone) in column
            .0
            .iter()
            .enumerate()
            .filter_map(|(row, (_, tone))| Some((row, (*tone)?)))
        {
            table.modify((row, index), Color::new(tone.escape(), RESET));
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

/// Moves "(partly run)" to a second line if the label is long.
fn break_label(label: String) -> Vec<String> {
    match label.split_once(" (").filter(|_| label.len() > 20) {
        Some((verdict, remark)) => vec![verdict.to_owned(), format!("  ({remark}")],
        None => vec![label],
    }
}
