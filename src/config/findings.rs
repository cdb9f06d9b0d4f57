//! Collects what is wrong with a config, so that all of it is reported at once.

use std::collections::HashSet;
use std::fmt::Display;

use crate::yaml::{self, Problem, Source};

/// A key here is a dotted path with list indices, such as `workers.0.dir`.
///
/// A check that fails records a finding and carries on with a stand-in value. [`Findings::finish`] then
/// fails, so no stand-in leaves this module's parent.
pub struct Findings<'a> {
    source: &'a Source,
    problems: Vec<Problem>,
    refused: HashSet<String>,
}

impl<'a> Findings<'a> {
    pub fn new(source: &'a Source, problems: Vec<Problem>) -> Self {
        Self { source, problems, refused: HashSet::new() }
    }

    /// Records a fault. Only a key's first is kept, since later ones may be about its stand-in.
    pub fn refuse(&mut self, key: &str, message: impl Display) {
        if self.refused.insert(key.to_owned()) {
            self.problems.push(self.source.problem(&key.split('.').collect::<Vec<_>>(), message));
        }
    }

    pub fn is_refused(&self, key: &str) -> bool {
        self.refused.contains(key)
    }

    pub fn take<T>(&mut self, key: &str, parsed: Result<T, String>) -> Option<T> {
        parsed.map_err(|message| self.refuse(key, message)).ok()
    }

    pub fn optional<T>(
        &mut self,
        key: &str,
        text: &Option<String>,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        self.take(key, parse(text.as_deref()?))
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
            self.refuse(key, format_args!("a value is required; write one, as in `{last}: {example}`"));
        }
        self.optional(key, text, parse)
    }

    pub fn finish(self) -> Result<(), yaml::Error> {
        if self.problems.is_empty() { Ok(()) } else { Err(self.source.error(self.problems)) }
    }
}

/// A value from the file, as a message quotes it.
pub fn quoted(text: &str) -> String {
    format!("`{}`", crate::text::clip(text, 80))
}
