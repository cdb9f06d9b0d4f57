//! The HTML page's template, and the values that fill it in.
//!
//! askama escapes markup in every value, but passes control and bidirectional characters through.
//! Every string from a result is therefore a [`Text`], which escapes those characters.

use std::fmt;

use askama::Template;

use crate::policy::Posture;
use crate::report::escape;
use crate::report::style::Tone;

// The template is inline because askama reads template files only from a top-level directory, and
// build.rs embeds only src/ for building lever-agent inside a guest.
#[derive(Template)]
#[template(
    ext = "html",
    source = r##"
{%- macro show_badge(badge) -%}
<span class="badge {{ badge.class() }}">{{ badge.label }}</span>
{%- endmacro -%}

{%- macro show_facts(facts) -%}
<dl>
  {%- for (label, value) in facts.iter() -%}
  <dt>{{ label }}</dt><dd class="{{ label }}">{{ value }}</dd>
  {%- endfor -%}
</dl>
{%- endmacro -%}

{%- macro show_case(case) -%}
<details{% if case.open %} open{% endif %}><summary>
  {{- show_badge(case.badge) }} <b>{{ case.scenario }}</b> ({{ case.posture }}) <span>
  {{- case.title }}</span></summary>
{{ show_facts(case.facts) }}
{%- for observation in case.observations %}
<details{% if observation.open %} open{% endif %}><summary>
  {{- show_badge(observation.badge) }} {{ observation.step }} <span>
  {{- observation.action }}</span></summary>
{{ show_facts(observation.facts) }}
{% if let Some(lines) = observation.rule_diff -%}
<pre>
  {%- for line in lines -%}
    {%- if line.starts_with('-') -%} <del>{{ line }}</del>
    {%- else if line.starts_with('+') -%} <ins>{{ line }}</ins>
    {%- else -%} <span>{{ line }}</span>
    {%- endif -%}
  {%- endfor -%}
</pre>
{% endif -%}
</details>
{%- endfor %}
</details>
{%- endmacro -%}

<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Lever: {{ title }}</title>
<style>
{{ Self::CSS|safe }}</style>
</head>
<body>
<main>
<h1><span>Lever</span> {{ title }}</h1>
{%- if let Some(summary) = summary %}
<p class="outcome">{{ show_badge(summary.badge) }} {{ summary.counts }}</p>
{%- if let Some(command) = summary.rest_command %}
<p>To run the rest: <code>{{ command }}</code></p>
{%- endif %}
{%- if let Some(routing) = summary.routing %}
<p>{{ routing }}</p>
{%- endif %}
{%- endif %}
{%- for warning in warnings %}
<p class="warning">{{ warning }}</p>
{%- endfor %}
<p class="about">Select a cell to see its scenarios and their evidence.</p>
<div class="scroll"><table>
<thead><tr><th>{{ row_heading }}</th>
{%- if let Some(heading) = qualifier_heading %}<th>{{ heading }}</th>{% endif -%}
{%- for heading in headings -%}
<th>
  {%- for line in heading -%}
    {%- if loop.first %}{{ line }}{% else %}<small>{{ line }}</small>{% endif -%}
  {%- endfor -%}
</th>
{%- endfor -%}
</tr></thead>
<tbody>
{%- for row in rows %}
<tr><th scope="row">{{ row.name }}
  {%- if let Some(promise) = row.promise %}<small>{{ promise }}</small>{% endif -%}
</th>
{%- if qualifier_heading.is_some() %}<td class="aside">{{ row.qualifier }}</td>{% endif -%}
{%- for cell in row.cells -%}
<td>
  {%- if let Some(panel) = cell.panel %}<a href="#{{ panel.id }}">{% endif -%}
  {%- for badge in cell.badges %}{{ show_badge(badge) }}{% endfor -%}
  {%- if cell.panel.is_some() %}</a>{% endif -%}
  {%- if let Some(attacker) = cell.attacker %}<small>{{ attacker }}</small>{% endif -%}
</td>
{%- endfor -%}
</tr>
{%- for panel in row.panels() %}
<tr class="panel" id="{{ panel.id }}"><td colspan="{{ self.column_count() }}"><div>
<h2>{{ row.name }} <span>{{ panel.column }}</span> <a href="#closed">close</a></h2>
{%- for case in panel.cases %}
{{ show_case(case) }}
{%- endfor %}
{%- for (scenario, posture) in panel.not_run %}
<p class="left"><span class="badge quiet">not run</span> <b>{{ scenario }}</b> ({{ posture }})</p>
{%- endfor %}
</div></td></tr>
{%- endfor %}
{%- endfor %}
</tbody>
</table></div>
{{- access_html|safe }}
{%- if let Some(summary) = summary %}
<h2>What was tested</h2>
{{ show_facts(summary.scope) }}
{%- if !summary.own.is_empty() %}
<h2>Your own scenarios</h2>
<p>{{ summary.own_heading }}</p>
<ul>
{%- for own in summary.own %}
<li>{{ show_badge(own.badge) }} {{ own.heading }}<small>{{ own.why }}</small></li>
{%- endfor %}
</ul>
{%- endif %}
{%- endif %}
{%- for list in notes %}
<h2>Notes <span>{{ list.run }}</span></h2>
<ul>
{%- for note in list.notes %}
<li>{{ show_badge(note.badge) }} {{ note.heading }}<small>{{ note.why }}</small></li>
{%- endfor %}
</ul>
{%- endfor %}
{%- for line in about %}
<p class="about">{{ line }}</p>
{%- endfor %}
</main>
</body>
</html>

"##
)]
pub struct Page {
    pub title: Text,
    pub summary: Option<Summary>,
    pub warnings: Vec<Text>,
    pub row_heading: &'static str,
    pub qualifier_heading: Option<&'static str>,
    /// The lines of each column's heading.
    pub headings: Vec<Vec<Text>>,
    pub rows: Vec<TableRow>,
    pub notes: Vec<NoteList>,
    pub about: Vec<Text>,
    /// The table of a policy run, which its own template has escaped.
    pub access_html: String,
}

pub struct Summary {
    pub badge: Badge,
    pub counts: Text,
    pub rest_command: Option<Text>,
    pub routing: Option<Text>,
    pub scope: Facts,
    pub own_heading: &'static str,
    pub own: Vec<NoteItem>,
}

pub struct TableRow {
    pub name: Text,
    pub promise: Option<Text>,
    pub qualifier: Text,
    pub cells: Vec<TableCell>,
}

pub struct TableCell {
    pub badges: Vec<Badge>,
    pub attacker: Option<Text>,
    /// `None` if no scenario belongs to the cell.
    pub panel: Option<Panel>,
}

/// The scenarios behind one cell. CSS shows the panel while the URL's fragment is its `id`.
pub struct Panel {
    pub id: Text,
    pub column: Text,
    pub cases: Vec<CaseDetails>,
    pub not_run: Vec<(Text, Posture)>,
}

pub struct CaseDetails {
    /// Whether the `<details>` element starts expanded.
    pub open: bool,
    pub badge: Badge,
    pub scenario: Text,
    pub posture: Posture,
    pub title: Text,
    pub facts: Facts,
    pub observations: Vec<ObservationDetails>,
}

pub struct ObservationDetails {
    /// Whether the `<details>` element starts expanded.
    pub open: bool,
    pub badge: Badge,
    pub step: Text,
    pub action: Text,
    pub facts: Facts,
    pub rule_diff: Option<Vec<Text>>,
}

/// The notes on one run.
pub struct NoteList {
    pub run: Text,
    pub notes: Vec<NoteItem>,
}

pub struct NoteItem {
    pub badge: Badge,
    pub heading: Text,
    pub why: Text,
}

/// Pairs of label and value.
pub type Facts = Vec<(&'static str, Text)>;

/// A status word on a coloured background.
pub struct Badge {
    pub tone: Tone,
    pub label: Text,
}

/// One line of untrusted text, with its control and bidirectional characters escaped.
pub struct Text(String);

impl Page {
    const CSS: &str = include_str!("page.css");

    fn column_count(&self) -> usize {
        1 + usize::from(self.qualifier_heading.is_some()) + self.headings.len()
    }
}

impl TableRow {
    fn panels(&self) -> impl Iterator<Item = &Panel> {
        self.cells.iter().filter_map(|cell| cell.panel.as_ref())
    }
}

impl Badge {
    fn class(&self) -> &'static str {
        match self.tone {
            Tone::Good => "good",
            Tone::Caution => "caution",
            Tone::Bad => "bad",
            Tone::Quiet => "quiet",
        }
    }
}

impl Text {
    pub fn new(raw: impl AsRef<str>) -> Self {
        Self(escape::xml_characters(raw.as_ref()))
    }

    fn starts_with(&self, mark: char) -> bool {
        self.0.starts_with(mark)
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
