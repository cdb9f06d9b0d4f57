//! Renders a report as GitHub Markdown. The output has no headings, so it fits into any page.

use super::escape::{fenced, markdown as text};
use super::grid::{Cell, Grid};
use super::notes;
use super::notes::{Fact, Note};
use super::scope::Scope;
use super::style::Tone;

pub fn render(grid: &Grid) -> String {
    let mut out = String::new();
    if let Some(summary) = &grid.summary {
        out += &format!(
            "**{}** on {}: {}\n\n",
            summary.word,
            text(&grid.title),
            summary.counts_text
        );
    }
    out.extend(
        grid.warnings
            .iter()
            .map(|warning| format!("> **Warning:** {}\n\n", text(warning))),
    );
    out += &table(grid);
    out += &super::access::markdown(grid);
    if let Some(summary) = &grid.summary {
        out.extend(
            grid.about
                .iter()
                .map(|about| format!("\nRun at {}.\n", text(about))),
        );
        out += &scope(&summary.scope);
        out.extend(
            summary
                .routing
                .iter()
                .map(|routing| format!("\n{}\n", text(routing))),
        );
        out.extend(summary.rest_command.iter().map(|rest_command| {
            format!(
                "\nTo run the rest:\n\n{}",
                fenced("sh", std::slice::from_ref(rest_command), "")
            )
        }));
    }
    for (position, (_, run)) in grid.runs().enumerate() {
        if let (None, Some(about)) = (&grid.summary, grid.about.get(position)) {
            out += &format!("\nOn {}.\n", text(about));
        }
        let notes: String = notes::of_run(run).iter().map(explain).collect();
        if !notes.is_empty() {
            let heading = if grid.summary.is_some() {
                "\nNotes:\n"
            } else {
                ""
            };
            out += &format!("{heading}\n{notes}");
        }
    }
    out
}

pub fn row(cells: impl IntoIterator<Item = String>) -> String {
    format!(
        "| {} |\n",
        cells.into_iter().collect::<Vec<_>>().join(" | ")
    )
}

fn scope(scope: &Scope) -> String {
    let mut out = "\n".to_owned();
    for (label, value) in scope.in_full() {
        out += &format!("- {label}: {}\n", text(&value));
    }
    if !scope.own.is_empty() {
        out += &format!("\n{}\n\n", scope.own_heading);
    }
    for own in &scope.own {
        let status = own.status.word();
        out += &format!("- **{status}** {}: {}\n", text(&own.id), text(&own.title));
    }
    out
}

fn table(grid: &Grid) -> String {
    let heading = |lines: &Vec<String>| {
        lines
            .iter()
            .map(|line| text(line))
            .collect::<Vec<_>>()
            .join("<br>")
    };
    let mut headings = vec![grid.row_heading.to_owned()];
    headings.extend(grid.qualifier_heading.map(str::to_owned));
    headings.extend(grid.headings.iter().map(heading));
    let rule = row(vec!["---".to_owned(); headings.len()]);
    let mut out = row(headings) + &rule;
    for line in &grid.rows {
        let name = match line.promise {
            Some(promise) => format!("**{}**<br>{}", text(&line.name), text(promise)),
            None => text(&line.name),
        };
        out += &row([name]
            .into_iter()
            .chain(grid.qualifier_heading.map(|_| text(&line.qualifier)))
            .chain(line.cells.iter().map(cell)));
    }
    out
}

fn cell(cell: &Cell) -> String {
    let parts = cell.parts.iter().map(|part| match part.tone() {
        Tone::Good => part.label(),
        Tone::Quiet => format!("*{}*", part.label()),
        Tone::Caution | Tone::Bad => format!("**{}**", part.label()),
    });
    Vec::from_iter(parts.chain(cell.attacker_line())).join("<br>")
}

fn explain(note: &Note) -> String {
    let explanation = &note.explanation;
    let mut out = format!(
        "- **{}** {}",
        explanation.status.word(),
        text(&note.heading())
    );
    if !explanation.status.needs_action() {
        out.extend(
            explanation
                .facts
                .iter()
                .map(|(_, why)| format!(": {}", text(why))),
        );
        return out + "\n";
    }
    let item = |indent, (label, value): &Fact| format!("{indent}- {label}: {}\n", text(value));
    out.push('\n');
    out.extend(explanation.facts.iter().map(|fact| item("  ", fact)));
    for probe in &explanation.probes {
        out.extend(
            probe
                .facts
                .iter()
                .enumerate()
                .map(|(at, fact)| item(if at == 0 { "  " } else { "    " }, fact)),
        );
        if !probe.diff.is_empty() {
            out += &format!("    - rules:\n{}", fenced("diff", &probe.diff, "      "));
        }
    }
    out.extend(explanation.more().map(|more| item("  ", &more)));
    if !note.reruns.is_empty() {
        out += &format!("  - rerun:\n{}", fenced("sh", &note.reruns, "    "));
    }
    out
}
