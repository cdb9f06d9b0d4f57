//! Rewords serde's errors in terms of YAML instead of Rust types.

use std::fmt::Display;

use serde::de::{self, Expected, Unexpected};

use crate::util::text;

/// Why a node could not be read as its type.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct TypeError {
    pub message: String,
    /// Whether the error is about something missing, rather than about a written value.
    pub is_missing: bool,
    /// The path and line of the innermost node that contains the error.
    pub location: Option<(Vec<String>, Option<usize>)>,
}

impl TypeError {
    fn missing(message: String) -> Self {
        Self {
            message,
            is_missing: true,
            location: None,
        }
    }
}

impl de::Error for TypeError {
    fn custom<T: Display>(message: T) -> Self {
        Self {
            message: message.to_string(),
            is_missing: false,
            location: None,
        }
    }

    fn invalid_type(found: Unexpected, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Str(text) => format!("`{}`", text::clip(text, 60)),
            Unexpected::Unsigned(number) => number.to_string(),
            Unexpected::Signed(number) => number.to_string(),
            Unexpected::Seq => "a list".to_owned(),
            Unexpected::Map => "a map".to_owned(),
            Unexpected::Unit => "no value".to_owned(),
            other => other.to_string(),
        };
        let expected = expected.to_string();
        let expected = match expected.as_str() {
            "a sequence" => "a list, as in `[a, b]`",
            "a boolean" => "true or false",
            "a string" | "path string" => "a single value",
            "u8" => "a whole number from 0 to 255",
            "u16" => "a whole number from 0 to 65535",
            "u32" | "u64" | "usize" => "a whole number that is not negative",
            "i32" | "i64" => "a whole number",
            other if other == "a map" || other.starts_with("struct ") => "a map of `key: value`",
            other => other,
        };
        Self::custom(format_args!("found {found}; write {expected}"))
    }

    fn invalid_value(found: Unexpected, expected: &dyn Expected) -> Self {
        Self::invalid_type(found, expected)
    }

    fn invalid_length(length: usize, expected: &dyn Expected) -> Self {
        Self::missing(format!("found {length} items; write {expected}"))
    }

    fn unknown_variant(word: &str, known: &'static [&'static str]) -> Self {
        Self::custom(format_args!(
            "`{}` is not known; {}",
            text::clip(word, 60),
            suggest(word, known)
        ))
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        Self::custom(format_args!(
            "unknown key `{}`; {}",
            text::clip(key, 60),
            suggest(key, known)
        ))
    }

    fn missing_field(key: &'static str) -> Self {
        Self::missing(format!("the key `{key}` is missing; add it"))
    }
}

/// Suggests a fix for a word that is not in `known`.
pub fn suggest(word: &str, known: &[&str]) -> String {
    if word.contains(['\u{a0}', '\u{200b}', '\u{feff}']) {
        return "it contains a no-break or zero-width space, so type it again".to_owned();
    }
    match text::nearest(&text::clip(word, 60), known.iter().copied()) {
        Some(nearest) => format!("did you mean `{nearest}`?"),
        None if known.is_empty() => "remove it".to_owned(),
        None => format!("use one of: {}", known.join(", ")),
    }
}
