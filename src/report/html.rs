//! The report as one page, with no script and nothing to fetch. A cell is a link that opens its panel.

use super::escape::markup;
use super::grid::{Cell, Grid, Row};
use super::notes;
use super::notes::Fact;
use super::standing::Standing;
use super::style::Tone;
use crate::results::{Entry, Evidence, Verdict};

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
"#;

pub fn render(grid: &Grid) -> String {
    let title = markup(&grid.title);
    let mut out = format!(
        "{HEAD}<title>Lever: {title}</title>\n<style>\n{}</style>\n</head>\n",
        include_str!("page.css")
    );
    out += &format!("<body>\n<main>\n<h1><span>Lever</span> {title}</h1>\n");
    if let Some(outcome) = &grid.outcome {
        out += &format!(
            "<p class=\"outcome\">{} {}</p>\n",
            badge(outcome.tone, outcome.word),
            outcome.tally
        );
        out.extend(
            outcome
                .rest
                .iter()
                .map(|rest| format!("<p>To run the rest: <code>{}</code></p>\n", markup(rest))),
        );
        out.extend(
            outcome
                .routing
                .iter()
                .map(|routing| format!("<p>{}</p>\n", markup(routing))),
        );
    }
    out.extend(
        grid.warnings
            .iter()
            .map(|warning| format!("<p class=\"warning\">{}</p>\n", markup(warning))),
    );
    out += "<p class=\"about\">Select a cell to see its scenarios and their evidence.</p>\n";
    out += &format!(
        "<div class=\"scroll\"><table>\n<thead><tr><th>{}</th><th>{}</th>",
        grid.corner,
        grid.aside()
    );
    for heading in &grid.headings {
        let mut lines = heading.iter().map(|line| markup(line));
        out += &format!("<th>{}", lines.next().unwrap_or_default());
        out.extend(lines.map(|line| format!("<small>{line}</small>")));
        out += "</th>";
    }
    out += "</tr></thead>\n<tbody>\n";
    out.extend(
        grid.rows
            .iter()
            .enumerate()
            .map(|(number, line)| row(grid, number, line)),
    );
    out += "</tbody>\n</table></div>\n";
    out += &remarks(grid);
    out.extend(
        grid.about
            .iter()
            .map(|about| format!("<p class=\"about\">{}</p>\n", markup(about))),
    );
    out + "</main>\n</body>\n</html>\n"
}

fn row(grid: &Grid, number: usize, row: &Row) -> String {
    let promise = row
        .attacker
        .map(|_| format!("<small>{}</small>", markup(&row.detail)))
        .unwrap_or_default();
    let (name, aside) = (markup(&row.name), markup(&row.aside()));
    let mut out =
        format!("<tr><th scope=\"row\">{name}{promise}</th><td class=\"aside\">{aside}</td>");
    let mut panels = String::new();
    for (column, (cell, heading)) in row.cells.iter().zip(&grid.headings).enumerate() {
        let badges: String = cell
            .parts
            .iter()
            .map(|part| badge(part.tone(), &part.label()))
            .collect();
        if cell.entries.is_empty() && cell.not_run.is_empty() {
            out += &format!("<td>{badges}</td>");
            continue;
        }
        let (id, span) = (format!("cell-{number}-{column}"), grid.headings.len() + 2);
        out += &format!("<td><a href=\"#{id}\">{badges}</a></td>");
        panels += &format!(
            "<tr class=\"panel\" id=\"{id}\"><td colspan=\"{span}\"><div>\n\
             <h2>{name} <span>{}</span> <a href=\"#closed\">close</a></h2>\n{}</div></td></tr>\n",
            markup(&heading.join(", ")),
            panel(cell)
        );
    }
    format!("{out}</tr>\n{panels}")
}

fn panel(cell: &Cell) -> String {
    let mut entries = cell.entries.clone();
    entries.sort_by_key(|entry| std::cmp::Reverse(Standing::of(entry.verdict, cell.self_test)));
    let mut out: String = entries
        .iter()
        .map(|entry| scenario(entry, cell.self_test))
        .collect();
    for left in &cell.not_run {
        let (badge, name) = (badge(Tone::Quiet, "not run"), markup(&left.scenario));
        out += &format!(
            "<p class=\"left\">{badge} <b>{name}</b> ({})</p>\n",
            left.posture
        );
    }
    out
}

fn scenario(entry: &Entry, self_test: bool) -> String {
    let standing = Standing::of(entry.verdict, self_test);
    let facts = [
        ("sabotage", entry.sabotage.clone().unwrap_or_default()),
        ("why", entry.reason.clone().unwrap_or_default()),
        ("file", entry.file.clone()),
        ("rerun", entry.rerun.clone()),
    ];
    let mut out = format!(
        "<details{}><summary>{} <b>{}</b> ({}) <span>{}</span></summary>\n{}",
        open(standing != Standing::Pass),
        badge(standing.tone(), standing.word()),
        markup(&entry.scenario),
        entry.posture,
        markup(&entry.title),
        list(&facts)
    );
    let mut evidence: Vec<_> = entry.evidence.iter().collect();
    evidence.sort_by_key(|seen| std::cmp::Reverse(seen.verdict.max(Verdict::Pass)));
    out.extend(
        evidence
            .iter()
            .enumerate()
            .map(|(at, seen)| observation(entry, seen, at < 3)),
    );
    out + "</details>\n"
}

fn observation(entry: &Entry, seen: &Evidence, early: bool) -> String {
    let standing = Standing::of(seen.verdict, false);
    let mut facts = notes::facts(entry, seen);
    facts.retain(|(label, _)| !matches!(*label, "step" | "action"));
    format!(
        "<details{}><summary>{} {} <span>{}</span></summary>\n{}{}</details>\n",
        open(early && seen.verdict > Verdict::Pass),
        badge(standing.tone(), standing.word()),
        markup(&seen.step),
        markup(&seen.action),
        list(&facts),
        seen.diff.as_deref().map(rule_diff).unwrap_or_default()
    )
}

fn rule_diff(diff: &str) -> String {
    let lines = diff.lines().map(|line| match line.chars().next() {
        Some('-') => format!("<del>{}</del>", markup(line)),
        Some('+') => format!("<ins>{}</ins>", markup(line)),
        _ => format!("<span>{}</span>", markup(line)),
    });
    format!("<pre>{}</pre>\n", lines.collect::<String>())
}

/// What is not a plain pass, so that nobody has to open every cell to find it.
fn remarks(grid: &Grid) -> String {
    let mut out = String::new();
    for (name, run) in grid.runs() {
        let mut items = String::new();
        for note in notes::of_run(run) {
            let standing = note.body.standing;
            let why = note
                .body
                .facts
                .iter()
                .find(|(label, _)| *label == "why")
                .map(|(_, why)| markup(why));
            let (badge, heading) = (
                badge(standing.tone(), standing.word()),
                markup(&note.heading()),
            );
            items += &format!(
                "<li>{badge} {heading}<small>{}</small></li>\n",
                why.unwrap_or_default()
            );
        }
        if !items.is_empty() {
            out += &format!(
                "<h2>Notes <span>{}</span></h2>\n<ul>\n{items}</ul>\n",
                markup(name)
            );
        }
    }
    out
}

fn list(facts: &[Fact]) -> String {
    let known = facts.iter().filter(|(_, value)| !value.is_empty());
    let items = known.map(|(label, value)| {
        format!(
            "<dt>{label}</dt><dd class=\"{label}\">{}</dd>",
            markup(value)
        )
    });
    format!("<dl>{}</dl>\n", items.collect::<String>())
}

fn badge(tone: Tone, label: &str) -> String {
    let class = match tone {
        Tone::Good => "good",
        Tone::Caution => "caution",
        Tone::Bad => "bad",
        Tone::Quiet => "quiet",
    };
    format!("<span class=\"badge {class}\">{label}</span>")
}

fn open(open: bool) -> &'static str {
    if open { " open" } else { "" }
}
