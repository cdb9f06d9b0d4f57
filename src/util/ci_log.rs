//! Escapes printed text that a CI runner would take for a command.
//!
//! GitHub Actions obeys a line that starts with `::`, and `##[` anywhere in a line. Azure Pipelines
//! also obeys `##vso[`.

/// How a format writes `:` and `[` so that a runner does not recognise them.
#[derive(Clone, Copy)]
pub struct Escapes {
    colon: &'static str,
    bracket: &'static str,
}

pub const TEXT: Escapes = Escapes {
    colon: "\\:",
    bracket: "\\[",
};
pub const MARKUP: Escapes = Escapes {
    colon: "&#58;",
    bracket: "&#91;",
};
pub const JSON: Escapes = Escapes {
    colon: "\\u003a",
    bracket: "\\u005b",
};

/// Call this on the finished output, because wrapping and joining change what starts a line.
pub fn escape_commands(output: &str, escapes: Escapes) -> String {
    let mut safe = String::with_capacity(output.len());
    for line in output.split_inclusive('\n') {
        // A runner skips leading spaces, and may skip invisible characters.
        let visible = line.trim_start_matches(|c: char| !c.is_ascii_graphic());
        if visible.starts_with("::") {
            safe += &line.replacen(':', escapes.colon, 1);
        } else {
            safe += line;
        }
    }
    for prefix in ["##", "##vso"] {
        safe = safe.replace(
            &format!("{prefix}["),
            &format!("{prefix}{}", escapes.bracket),
        );
    }
    safe
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_runner_would_obey_is_escaped() {
        let escaped = |text| escape_commands(text, TEXT);
        assert_eq!(
            escaped("a\n \u{a0}::error::b\n###[c]"),
            "a\n \u{a0}\\::error::b\n###\\[c]"
        );
        assert_eq!(escaped("to ::1 ## [a]\n"), "to ::1 ## [a]\n");
    }
}
