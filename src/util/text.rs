//! Turns values and untrusted text into strings that are safe to print.

/// Escapes every character that a terminal would act on, including line breaks.
pub fn one_line(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if affects_terminal(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

#[derive(Clone, Copy)]
pub enum JsonLayout {
    Compact,
    Pretty,
}

/// Returns JSON that is safe to print. `serde_json` escapes only the C0 control characters, so this
/// also escapes the other controls, bidirectional marks and CI commands.
pub fn json(value: &impl serde::Serialize, layout: JsonLayout) -> serde_json::Result<String> {
    let raw = match layout {
        JsonLayout::Compact => serde_json::to_string(value)?,
        JsonLayout::Pretty => serde_json::to_string_pretty(value)?,
    };
    let mut shown = String::with_capacity(raw.len());
    for c in raw.chars() {
        if c > '~' && affects_terminal(c) {
            shown += &format!("\\u{:04x}", u32::from(c));
        } else {
            shown.push(c);
        }
    }
    Ok(crate::util::ci_log::escape_commands(
        &shown,
        crate::util::ci_log::JSON,
    ))
}

/// Control characters, bidirectional marks, and the line and paragraph separators.
fn affects_terminal(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Like [`one_line`], but keeps the line breaks.
pub fn lines(text: &str) -> String {
    text.lines().map(one_line).collect::<Vec<_>>().join("\n")
}

/// Returns the first `limit` characters of `text`, followed by `…` if any were cut.
pub fn clip(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Returns the last `count` non-blank lines of `text`, each clipped to 400 characters.
pub fn tail(text: &str, count: usize) -> String {
    let lines: Vec<_> = text
        .lines()
        .map(str::trim_end)
        .filter(|line| !line.is_empty())
        .collect();
    lines[lines.len().saturating_sub(count)..]
        .iter()
        .map(|line| clip(line, 400))
        .collect::<Vec<_>>()
        .join("\n")
}

/// Joins the first few of `names`, and says how many others there are.
pub fn some_of(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 5;
    let shown = names.iter().take(SHOWN);
    let list = Vec::from_iter(shown.map(|name| one_line(&clip(name.as_ref(), 80)))).join(", ");
    match names.len().saturating_sub(SHOWN) {
        0 => list,
        more => format!("{list} and {more} more"),
    }
}

/// Returns text such as `1 file` or `2 files`.
pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Quotes `word` for a POSIX shell, if it needs quoting.
pub fn shell_word(word: &str) -> String {
    let plain = !word.is_empty()
        && word
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_./:@+,".contains(c));
    if plain {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Quotes and joins `words` into a command line for a POSIX shell.
pub fn shell_words(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    Vec::from_iter(words.into_iter().map(|word| shell_word(word.as_ref()))).join(" ")
}

/// Returns the candidate that `word` is most likely a misspelling of, if any is close.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| {
            (
                strsim::damerau_levenshtein(&word, &candidate.to_lowercase()),
                candidate,
            )
        })
        .filter(|(distance, candidate)| *distance <= (candidate.len() / 3).max(2))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
}

/// Implements `Display` for unit enums with the names that serde gives their variants.
macro_rules! display_as_serialized {
    ($($name:ty),+) => {$(
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let value = serde_json::to_value(self).map_err(|_| std::fmt::Error)?;
                f.pad(value.as_str().ok_or(std::fmt::Error)?)
            }
        }
    )+};
}
pub(crate) use display_as_serialized;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_reordering_marks_become_text() {
        assert_eq!(
            one_line("a\x1b[2J\r\n\u{202e}é"),
            "a\\u{1b}[2J\\r\\n\\u{202e}é"
        );
        assert_eq!(lines("a\x07\nb"), "a\\u{7}\nb");
    }

    #[test]
    fn json_escapes_controls_in_keys_and_values_and_keeps_its_layout() {
        let value = serde_json::json!({ "\u{202e}": "é\u{7f}\u{9b}\n" });
        assert_eq!(
            json(&value, JsonLayout::Compact).unwrap(),
            r#"{"\u202e":"é\u007f\u009b\n"}"#
        );
        assert_eq!(
            json(&value, JsonLayout::Pretty).unwrap(),
            "{\n  \"\\u202e\": \"é\\u007f\\u009b\\n\"\n}"
        );
    }

    #[test]
    fn clip_counts_characters() {
        assert_eq!(clip("ééé", 2), "éé…");
        assert_eq!(clip("éé", 2), "éé");
    }

    #[test]
    fn only_a_close_word_is_suggested() {
        assert_eq!(nearest("egres", ["tree", "egress"]), Some("egress"));
        assert_eq!(nearest("kubernetes", ["tree", "egress"]), None);
    }
}
