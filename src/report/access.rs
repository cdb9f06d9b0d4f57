//! Renders the table of who can do what, which only the report of a policy run has.
//!
//! Each agent has a row that lists what it can do. A column for each operation would not fit.

use std::collections::BTreeMap;

use askama::Template;

use super::escape;
use super::grid::Grid;
use super::markdown::row;
use super::style::{self, Style};
use crate::results::access::{Access, AgentAccess, GrantState};
use crate::util::text;

const HEADINGS: [&str; 5] = ["agent", "calls", "delegates", "refused", "sees"];
const NOT_MEASURED: &str = "not measured";
/// A longer name gets a line to itself in a terminal.
const NAME_WIDTH: usize = 16;

/// The table's text, not yet escaped.
#[derive(Template)]
#[template(
    ext = "html",
    source = r#"
<h2>{{ title }}</h2>
<div class="scroll"><table>
<thead><tr>{% for heading in HEADINGS %}<th>{{ heading }}</th>{% endfor %}</tr></thead>
<tbody>
{%- for row in rows %}
<tr><th scope="row">{{ row.name }}</th>
{%- for cell in row.cells -%}
<td>{% for line in cell %}<div>{{ line }}</div>{% endfor %}</td>
{%- endfor -%}
</tr>
{%- endfor %}
</tbody>
</table></div>
{%- for note in notes %}
<p>{{ note }}</p>
{%- endfor %}"#
)]
struct Table {
    title: String,
    rows: Vec<Row>,
    notes: Vec<String>,
}

struct Row {
    name: String,
    /// The lines of each cell after the name.
    cells: [Vec<String>; 4],
}

pub fn table(grid: &Grid, style: Style) -> String {
    let Some(table) = Table::of(grid, text::one_line) else {
        return String::new();
    };
    let widths = table.rows.iter().map(|row| style::width(&row.name));
    let width = widths
        .filter(|width| *width <= NAME_WIDTH)
        .max()
        .unwrap_or(0);
    let mut out = format!("\n{}\n", style.wrap_after("", &table.title));
    for row in &table.rows {
        let mut name = row.name.as_str();
        if style::width(name) > NAME_WIDTH {
            out += &style.wrap_after("  ", std::mem::take(&mut name));
        }
        for (mut heading, lines) in HEADINGS.into_iter().skip(1).zip(&row.cells) {
            for line in lines {
                out += &style.wrap_after(&format!("  {name:width$}  {heading:11}"), line);
                (name, heading) = ("", "");
            }
        }
    }
    out.push('\n');
    out.extend(table.notes.iter().map(|note| style.wrap_after("- ", note)));
    out
}

pub fn markdown(grid: &Grid) -> String {
    let Some(table) = Table::of(grid, escape::markdown) else {
        return String::new();
    };
    let mut out = format!("\n**{}**\n\n", table.title);
    out += &row(HEADINGS.map(str::to_owned));
    out += &row(HEADINGS.map(|_| "---".to_owned()));
    for Row { name, cells } in table.rows {
        out += &row([name]
            .into_iter()
            .chain(cells.map(|cell| cell.join("<br>"))));
    }
    // Escaped text is not safe at the start of a line, so each note starts with a word.
    out.extend(table.notes.iter().map(|note| format!("\nNote: {note}\n")));
    out
}

/// Returns markup in which every value is escaped.
pub fn html(grid: &Grid) -> String {
    let table = Table::of(grid, escape::xml_characters);
    let render = |table: Table| table.render().expect("writing to a string cannot fail");
    table.map(render).unwrap_or_default()
}

impl Table {
    /// `escape` is applied to all text. Returns `None` unless the grid is of one policy run.
    fn of(grid: &Grid, escape: fn(&str) -> String) -> Option<Self> {
        grid.summary.as_ref()?;
        let access: &Access = grid.runs().next()?.1.access.as_ref()?;
        let escape_all = |lines: Vec<String>| lines.iter().map(|line| escape(line)).collect();
        let row = |agent: &AgentAccess| Row {
            name: escape(&agent.name),
            cells: cells(agent, access.agents.len()).map(escape_all),
        };
        let ports = match access.host_ports.as_deref() {
            None => NOT_MEASURED.to_owned(),
            Some([]) => "none".to_owned(),
            Some(ports) => ports.join(", "),
        };
        let mut notes = vec![format!("Host ports that a container reached: {ports}.")];
        notes.extend_from_slice(&access.notes);
        Some(Self {
            title: escape(&format!(
                "Who can do what, as observed for {}",
                access.config
            )),
            rows: access.agents.iter().map(row).collect(),
            notes: escape_all(notes),
        })
    }
}

fn cells(agent: &AgentAccess, agent_count: usize) -> [Vec<String>; 4] {
    let mut calls = BTreeMap::<_, Vec<String>>::new();
    let mut holders = BTreeMap::<_, Vec<&str>>::new();
    for grant in &agent.grants {
        let operation = format!("{}.{}", grant.tool, grant.op);
        if grant.holder == agent.name {
            calls.entry(grant.state).or_default().push(operation);
        } else {
            let key = (grant.state, operation);
            holders.entry(key).or_default().push(&grant.holder);
        }
    }
    // Operations that go to the same agents share a line.
    let mut delegations = BTreeMap::<_, Vec<String>>::new();
    for ((state, operation), holders) in holders {
        let holders = match holders.len() {
            count if count > 3 && count + 1 == agent_count => "every other agent".to_owned(),
            _ => holders.join(", "),
        };
        delegations
            .entry((state, holders))
            .or_default()
            .push(operation);
    }
    let calls = calls
        .into_iter()
        .map(|(state, operations)| format!("{}{}", mark(state), operations.join(", ")));
    let mut calls = Vec::from_iter(calls);
    if calls.is_empty() {
        let nothing = agent
            .refused
            .map_or(NOT_MEASURED, |_| "nothing with a token of its own");
        calls.push(nothing.to_owned());
    }
    if agent.can_act_as_workers {
        calls.push("and all that a worker can, by enrolling as that worker".to_owned());
    }
    let delegations = delegations
        .into_iter()
        .map(|((state, holders), operations)| {
            format!("{}{} to {holders}", mark(state), operations.join(", "))
        });
    let refused = agent.refused.map(|count| match count {
        1 => "1 other token".to_owned(),
        _ => format!("{count} other tokens"),
    });
    let files = agent.files.as_deref().unwrap_or(NOT_MEASURED);
    [
        calls,
        delegations.collect(),
        Vec::from_iter(refused),
        vec![files.to_owned()],
    ]
}

fn mark(state: GrantState) -> &'static str {
    match state {
        GrantState::Works => "",
        GrantState::NotInConfig => "NOT IN THE CONFIG: ",
        GrantState::Broken => "DOES NOT WORK: ",
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::report::run_kind::RunKind;
    use crate::report::{Format, Style, render};
    use crate::results::Run;

    fn run(text: &str) -> Run {
        let grant =
            |op, holder, state| json!({"tool": "db", "op": op, "holder": holder, "state": state});
        let grants = [
            grant("read", "b", "works"),
            grant("list", "b", "works"),
            grant("drop", "a", "not-in-config"),
            grant(text, "a", "broken"),
        ];
        serde_json::from_value(json!({
            "schema": 1, "lever_version": "0", "started_at": "2026-01-01T00:00:00Z", "mode": "policy",
            "subject": {"backend": "b", "backend_version": "1", "accel": "tcg", "sealed": true,
                        "host_os": "linux", "arch": "x86_64", "guest_kernel": "6"},
            "results": [],
            "access": {"config": text, "notes": [text], "host_ports": [text], "agents": [
                {"name": "a", "grants": grants, "refused": 3, "files": text}, {"name": text},
            ]},
        }))
        .unwrap()
    }

    #[test]
    fn every_format_marks_what_differs_from_the_config_and_what_was_not_measured() {
        let run = run("x");
        assert_eq!(RunKind::of(&run), RunKind::Policy);
        for format in [Format::Table, Format::Markdown, Format::Html] {
            let report = render(&run, format, Style::PLAIN);
            let table = report.split_once("Who can do what").unwrap().1;
            for part in [
                "db.list, db.read to b",
                "NOT IN THE CONFIG: db.drop",
                "DOES NOT WORK: db.x",
                "not measured",
            ] {
                assert!(table.contains(part), "no `{part}` in:\n{report}");
            }
        }
    }

    #[test]
    fn a_self_test_shows_a_caught_sabotage_under_its_posture() {
        let mut run = run("x");
        let case = json!({"scenario": "s", "guarantee": "capabilities", "posture": "closed",
                          "verdict": "fail", "duration_ms": 0, "evidence": [], "sabotage": "added"});
        run.results.push(serde_json::from_value(case).unwrap());
        let report = render(&run, Format::Markdown, Style::PLAIN);
        assert!(report.contains("| open | closed |"), "{report}");
        assert!(
            report.contains("| s | added | *n/a* | caught |"),
            "{report}"
        );
    }

    #[test]
    fn hostile_text_stays_text() {
        let run = run("<script>\x1b[2J\nOK");
        for format in [Format::Table, Format::Markdown, Format::Html] {
            let report = render(&run, format, Style::PLAIN);
            assert!(report.contains("script"), "{report}");
            assert!(
                !report.contains('\x1b') && !report.contains("\nOK"),
                "{report}"
            );
            assert!(
                format == Format::Table || !report.contains("<script>"),
                "{report}"
            );
        }
    }
}
