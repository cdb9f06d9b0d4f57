//! Adds an item to a top-level list, or removes one, and keeps the rest of the text as it is.
//!
//! This knows only the usual ways to write a list. The caller must parse the result to check it.

use std::ops::Range;

/// A list in the text. All ranges are in bytes.
struct List {
    /// Just after the key's colon, or after the `[` of a list in brackets.
    start: usize,
    in_brackets: bool,
    items: Vec<Range<usize>>,
}

/// Adds `item` at the end of the list `key`. If there is no such key, it is added below `neighbour`.
pub fn add(text: &str, key: &str, neighbour: &str, item: &str) -> Option<String> {
    let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
    let needs_quotes = item.contains(['*', ':']);
    let item = if needs_quotes {
        format!("\"{item}\"")
    } else {
        item.to_owned()
    };
    let mut edited = text.to_owned();
    let Some(list) = List::find(text, key) else {
        let below = line_around(text, after_key(text, neighbour)?);
        let indent = &text[below.start..below.end - text[below.clone()].trim_start().len()];
        edited.insert_str(below.end, &format!("{newline}{indent}{key}: [{item}]"));
        return Some(edited);
    };
    let Some(last) = list.items.last() else {
        let new = if list.in_brackets {
            item
        } else {
            format!(" [{item}]")
        };
        edited.insert_str(list.start, &new);
        return Some(edited);
    };
    let line = line_around(text, last.start);
    let (before, after) = (
        &text[line.start..last.start],
        without_comment(&text[last.end..line.end]),
    );
    if !list.in_brackets {
        edited.insert_str(line.end, &format!("{newline}{before}{item}"));
    } else if before.trim().is_empty() && !after.contains(']') {
        let has_comma = after.contains(',');
        let comma = if has_comma { "," } else { "" };
        edited.insert_str(line.end, &format!("{newline}{before}{item}{comma}"));
        edited.insert_str(last.end, if has_comma { "" } else { "," });
    } else {
        edited.insert_str(last.end, &format!(", {item}"));
    }
    Some(edited)
}

/// Removes the item at `index` of the list `key`. A comment on the item's line stays.
pub fn remove(text: &str, key: &str, index: usize) -> Option<String> {
    let list = List::find(text, key)?;
    let item = list.items.get(index)?.clone();
    let line = line_around(text, item.start);
    let (before, after) = (&text[line.start..item.start], &text[item.end..line.end]);
    let (before, after) = if !list.in_brackets {
        (&before[..before.rfind('-')?], after.trim_start())
    } else if let Some(after) = after.trim_start().strip_prefix(',') {
        (before, after.trim_start())
    } else {
        (before.trim_end().strip_suffix(',').unwrap_or(before), after)
    };
    let (head, tail) = (&text[..line.start], &text[line.end..]);
    if before.trim().is_empty() && after.trim().is_empty() {
        return Some(head.to_owned() + tail.split_once('\n').map_or("", |(_, rest)| rest));
    }
    // A `#` starts a comment only after a space.
    let needs_space = after.starts_with('#') && before.ends_with(|c: char| !c.is_whitespace());
    Some(
        [
            head,
            before,
            if needs_space { " " } else { "" },
            after,
            tail,
        ]
        .concat(),
    )
}

impl List {
    fn find(text: &str, key: &str) -> Option<Self> {
        let after_key = after_key(text, key)?;
        let mut at = skip_blanks(text, after_key);
        let in_brackets = text[at..].starts_with('[');
        let start = if in_brackets { at + 1 } else { after_key };
        let mut items = Vec::new();
        at = start;
        loop {
            at = skip_blanks(text, at);
            let rest = &text[at..];
            if in_brackets && rest.starts_with(',') {
                at += 1;
                continue;
            }
            if !in_brackets && rest.starts_with("- ") {
                at = skip_blanks(text, at + 1);
            } else if !in_brackets || rest.starts_with(']') || rest.is_empty() {
                return Some(Self {
                    start,
                    in_brackets,
                    items,
                });
            }
            let end = at + scalar_length(&text[at..])?;
            items.push(at..end);
            at = end;
        }
    }
}

/// The position just after the colon of `key`, where that starts a line.
fn after_key(text: &str, key: &str) -> Option<usize> {
    let mut end = 0;
    text.split_inclusive('\n').find_map(|line| {
        end += line.len();
        let rest = line
            .trim_start_matches([' ', '\u{feff}', '"', '\''])
            .strip_prefix(key)?;
        let value = rest
            .trim_start_matches([' ', '"', '\''])
            .strip_prefix(':')?;
        Some(end - value.len())
    })
}

/// Skips spaces, line breaks and comments.
fn skip_blanks(text: &str, mut at: usize) -> usize {
    loop {
        at = text.len() - text[at..].trim_start().len();
        if !text[at..].starts_with('#') {
            return at;
        }
        at = line_around(text, at).end;
    }
}

/// An item has no space, comma or escape in it.
fn scalar_length(text: &str) -> Option<usize> {
    let length = match text.chars().next()? {
        quote @ ('"' | '\'') => text[1..].find(quote)? + 2,
        _ => text
            .find(|c: char| c.is_whitespace() || ",]".contains(c))
            .unwrap_or(text.len()),
    };
    (length > 0).then_some(length)
}

/// The line that holds `at`, without its line break.
fn line_around(text: &str, at: usize) -> Range<usize> {
    let start = text[..at].rfind('\n').map_or(0, |newline| newline + 1);
    start
        ..text[at..]
            .find(['\r', '\n'])
            .map_or(text.len(), |length| at + length)
}

fn without_comment(line: &str) -> &str {
    line.split('#').next().unwrap_or(line)
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_item_is_added_in_the_style_of_its_list() {
        for (before, after) in [
            ("e: c # why\nz: 1\n", "e: c # why\nk: [n]\nz: 1\n"),
            ("#k: [a]\r\ne: c", "#k: [a]\r\ne: c\r\nk: [n]"),
            ("k: # none\nz: 1\n", "k: [n] # none\nz: 1\n"),
            ("k: [ ]\n", "k: [n ]\n"),
            ("k: [a, 'b'] # [x]\n", "k: [a, 'b', n] # [x]\n"),
            (
                "k: [\n  a, # one\n  b # two]\n]\n",
                "k: [\n  a, # one\n  b, # two]\n  n\n]\n",
            ),
            ("k:\n  [\n    a,\n  ]\n", "k:\n  [\n    a,\n    n,\n  ]\n"),
            (
                "k:\r\n- a # one\r\n# end\r\nz: 1",
                "k:\r\n- a # one\r\n- n\r\n# end\r\nz: 1",
            ),
            (
                "k:\n  # first\n  - \"a\"",
                "k:\n  # first\n  - \"a\"\n  - n",
            ),
        ] {
            assert_eq!(super::add(before, "k", "e", "n").unwrap(), after);
        }
        assert_eq!(
            super::add("k: []", "k", "e", "*.a").unwrap(),
            "k: [\"*.a\"]"
        );
    }

    #[test]
    fn removing_an_item_keeps_every_comment() {
        for (before, index, after) in [
            ("k: [a, b, c] # x\n", 0, "k: [b, c] # x\n"),
            ("k: [a, b, c] # x\n", 2, "k: [a, b] # x\n"),
            ("k: [\"a\"]\n", 0, "k: []\n"),
            ("k: [a, # one\n  b]\n", 0, "k: [ # one\n  b]\n"),
            ("k: [\n  a,\n  b,\n]\n", 1, "k: [\n  a,\n]\n"),
            (
                "k:\r\n  - a\r\n  - b\r\nz: 1\r\n",
                0,
                "k:\r\n  - b\r\nz: 1\r\n",
            ),
            ("k:\n  - a-b # why\nz: 1\n", 0, "k:\n  # why\nz: 1\n"),
        ] {
            assert_eq!(super::remove(before, "k", index).unwrap(), after);
        }
    }
}
