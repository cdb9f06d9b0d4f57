//! Collects a config's problems, warnings and notes, so that they are all reported at once.

use std::collections::HashSet;
use std::fmt::Display;

use crate::config::yaml;
use crate::config::yaml::{MAX_SHOWN, Problem, Source};

/// The findings so far. Each has a key: a dotted path with list indices, such as `workers.0.dir`.
///
/// A check that fails records a problem and continues with a placeholder value.
/// [`Findings::finish`] then fails, so no placeholder leaves the `config` module.
pub struct Findings<'a> {
    source: &'a Source,
    problems: Vec<Problem>,
    refused: HashSet<String>,
    /// One problem for each list that is over its length limit.
    too_long: Vec<Problem>,
    remarks: Vec<String>,
}

impl<'a> Findings<'a> {
    pub fn new(source: &'a Source, problems: Vec<Problem>) -> Self {
        Self {
            source,
            problems,
            refused: HashSet::new(),
            too_long: Vec::new(),
            remarks: Vec::new(),
        }
    }

    /// Records a problem. Only the first problem of each key is kept, because later ones may be
    /// caused by the placeholder.
    pub fn refuse(&mut self, key: &str, message: impl Display) {
        if self.refused.insert(key.to_owned()) && !self.is_full() {
            self.problems.push(self.problem(key, message));
        }
    }

    /// Refuses a list that is over its length limit. This hides all other problems: the items past
    /// the limit are not read, so every reference to them would look like a mistake.
    pub fn refuse_length(&mut self, key: &str, message: impl Display) {
        self.too_long.push(self.problem(key, message));
    }

    pub fn source_text(&self) -> &str {
        self.source.text()
    }

    /// Whether no further problem would be shown, so that slow checks can stop.
    pub fn is_full(&self) -> bool {
        self.problems.len() > MAX_SHOWN || !self.too_long.is_empty()
    }

    /// Records a valid setting that may allow more than its author expects.
    pub fn warn(&mut self, key: &str, message: impl Display) {
        self.remark("warning", key, message);
    }

    /// Records a valid setting that does nothing.
    pub fn note(&mut self, key: &str, message: impl Display) {
        self.remark("note", key, message);
    }

    /// Whether further warnings and notes are dropped.
    pub fn remarks_are_full(&self) -> bool {
        self.remarks.len() > MAX_SHOWN
    }

    pub fn take_remarks(&mut self) -> Vec<String> {
        std::mem::take(&mut self.remarks)
    }

    /// Whether the file has this key, even with a blank value.
    pub fn is_written(&self, key: &str) -> bool {
        self.source.has(&Vec::from_iter(key.split('.')))
    }

    pub fn is_refused(&self, key: &str) -> bool {
        self.refused.contains(key)
    }

    /// Returns the parsed value, or records the error under `key`.
    pub fn check<T>(&mut self, key: &str, parsed: Result<T, String>) -> Option<T> {
        parsed.map_err(|message| self.refuse(key, message)).ok()
    }

    /// Parses a key's text, if the key is present.
    pub fn optional<T>(
        &mut self,
        key: &str,
        text: &Option<String>,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        self.check(key, parse(text.as_deref()?))
    }

    /// Parses a key's text. If the key is absent, the error suggests `example` as its value.
    pub fn required<T>(
        &mut self,
        key: &str,
        example: &str,
        text: &Option<String>,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        if text.is_none() {
            let last = key.rsplit('.').next().unwrap_or(key);
            self.refuse(
                key,
                format_args!("a value is required; write one, as in `{last}: {example}`"),
            );
        }
        self.optional(key, text, parse)
    }

    pub fn finish(self) -> Result<(), yaml::Error> {
        let problems = if self.too_long.is_empty() {
            self.problems
        } else {
            self.too_long
        };
        if problems.is_empty() {
            Ok(())
        } else {
            Err(self.source.error(problems))
        }
    }

    fn problem(&self, key: &str, message: impl Display) -> Problem {
        self.source
            .problem(&Vec::from_iter(key.split('.')), message)
    }

    fn remark(&mut self, kind: &str, key: &str, message: impl Display) {
        if self.remarks.len() < MAX_SHOWN {
            self.remarks.push(format!(
                "{kind}: {}",
                self.source.error([self.problem(key, message)])
            ));
        } else if !self.remarks_are_full() {
            self.remarks
                .push(format!("warning: only {MAX_SHOWN} warnings are shown"));
        }
    }
}

/// Quotes a value from the file for an error message, and shortens it if it is long.
pub fn quoted(text: &str) -> String {
    format!("`{}`", crate::util::text::clip(text, 80))
}
