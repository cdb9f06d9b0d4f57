//! Escapes untrusted text for JSON, XML, HTML and Markdown.

use crate::util::text;

/// Pretty JSON that is safe to print.
pub fn json(value: &impl serde::Serialize) -> String {
    text::json(value, text::JsonLayout::Pretty).expect("reports hold only string-keyed data") + "\n"
}

/// Makes `raw` one line of characters that are safe in XML and HTML. Markup such as `<` is left
/// for askama and quick-junit to escape.
pub fn xml_characters(raw: &str) -> String {
    // XML cannot hold these two characters, even as character references.
    let line = text::one_line(raw).replace('\u{fffe}', r"\u{fffe}");
    line.replace('\u{ffff}', r"\u{ffff}")
}

/// Escapes `raw` as one line of a Markdown paragraph or table cell. The result is not safe at the
/// start of a line, where `-` or `1.` would begin a list.
pub fn markdown(raw: &str) -> String {
    let mut safe = String::with_capacity(raw.len());
    for c in text::one_line(raw).chars() {
        match c {
            '&' => safe += "&amp;",
            '<' => safe += "&lt;",
            '>' => safe += "&gt;",
            // GitHub links mentions and email addresses even after a backslash, so insert a word
            // joiner instead.
            '@' => safe += "@&#8288;",
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '#' | '$' => safe.extend(['\\', c]),
            _ => safe.push(c),
        }
    }
    safe.replace("://", "\\://").replace("www.", "www\\.")
}

/// Returns a Markdown code block whose fence is too long for any of `lines` to close.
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
