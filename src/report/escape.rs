//! Keeps untrusted text as text in JSON, XML, HTML and Markdown.

use crate::util::text;

/// Pretty JSON that is safe to print.
pub fn json(value: &impl serde::Serialize) -> String {
    text::json(value, text::JsonLayout::Pretty).expect("reports hold only string-keyed data") + "\n"
}

/// One line for an element or a quoted attribute, in XML or HTML.
pub fn markup(raw: &str) -> String {
    let mut safe = String::with_capacity(raw.len());
    for c in text::one_line(raw).chars() {
        match c {
            '&' => safe += "&amp;",
            '<' => safe += "&lt;",
            '>' => safe += "&gt;",
            '"' => safe += "&quot;",
            '\'' => safe += "&#39;",
            // XML has no way to hold these two.
            '\u{fffe}' | '\u{ffff}' => safe.extend(c.escape_default()),
            _ => safe.push(c),
        }
    }
    safe
}

/// One line for a paragraph or a table cell, anywhere but at the start of a line.
pub fn markdown(raw: &str) -> String {
    let mut safe = String::with_capacity(raw.len());
    for c in text::one_line(raw).chars() {
        match c {
            '&' => safe += "&amp;",
            '<' => safe += "&lt;",
            '>' => safe += "&gt;",
            // A word joiner, since a backslash does not stop GitHub from linking mentions and addresses.
            '@' => safe += "@&#8288;",
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '#' | '$' => safe.extend(['\\', c]),
            _ => safe.push(c),
        }
    }
    safe.replace("://", "\\://").replace("www.", "www\\.")
}

/// A Markdown code block that no line of `lines` can close.
pub fn fenced(language: &str, lines: &[String], indent: &str) -> String {
    let longest = lines
        .iter()
        .flat_map(|line| line.split(|c| c != '`'))
        .map(str::len)
        .max()
        .unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    let body: String = lines
        .iter()
        .map(|line| format!("{indent}{}\n", text::one_line(line)))
        .collect();
    format!("{indent}{fence}{language}\n{body}{indent}{fence}\n")
}
