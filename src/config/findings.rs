//! Collects what is wrong with a config, so that all of it is reported at once.

use std::collections::HashSet;
use std::fmt::Display;

use crate::config::yaml;
use crate::config::yaml::{MAX_SHOWN, Problem, Source};

/// A key here is a dotted path with list indices, such as `workers.0.dir`.
///
/// A check that fails records a finding and carries on with a stand-in value. [`Findings::finish`] then
/// fails, so no stand-in leaves this module's parent.
pub struct Findings<'a> {
    source: &'a Source,
    problems: Vec<Problem>,
    refused: HashSet<String>,
    /// Lists that are over their limit.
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

    /// Records a fault. Only a key's first is kept, since later ones may be about its stand-in.
    pub fn refuse(&mut self, key: &str, message: impl Display) {
        if self.refused.insert(key.to_owned()) && !self.is_full() {
            self.problems.push(self.problem(key, message));
        }
    }

    /// Refuses a list that is over its limit. Other faults then go unreported, since the items
    /// beyond the limit are not read and every reference to them would look like a fault.
    pub fn refuse_length(&mut self, key: &str, message: impl Display) {
        self.too_long.push(self.problem(key, message));
    }

    /// Whether the config is refused and no further fault would be shown, so that costly checks can stop.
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

    pub fn check<T>(&mut self, key: &str, parsed: Result<T, String>) -> Option<T> {
        parsed.map_err(|message| self.refuse(key, message)).ok()
    }

    pub fn optional<T>(
        &mut self,
        key: &str,
        text: &Option<String>,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        self.check(key, parse(text.as_deref()?))
    }

    /// `example` is a value that the message offers when the key is absent.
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

/// A value from the file, as a message quotes it.
pub fn quoted(text: &str) -> String {
    format!("`{}`", crate::util::text::clip(text, 80))
}
