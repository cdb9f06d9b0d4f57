//! Parses hand-written YAML strictly, and reports each problem with its line.
//!
//! This is the only module that uses serde_yaml. `syntax` turns the text into nodes that know their
//! lines, and `typed` then deserializes a Rust value from those nodes.

mod decode;
mod error;
pub mod list_edit;
mod node;
mod syntax;
#[cfg(test)]
mod tests;
mod type_error;
mod typed;

use std::path::Path;
use std::sync::OnceLock;

pub use error::{Error, MAX_SHOWN, Problem};
use node::Node;
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use type_error::suggest;

/// The text of one YAML file, and the file name to show in errors.
#[derive(Debug, Clone)]
pub struct Source {
    name: String,
    text: String,
    tree: OnceLock<Result<Node, Vec<Problem>>>,
}

impl Source {
    /// Reads a file of at most 1 MiB, in UTF-8 or UTF-16.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let name = path.display().to_string();
        match decode::read(path) {
            Ok(text) => Ok(Self::new(&name, &text)),
            Err(problem) => Err(Error::new(&name, [problem])),
        }
    }

    pub fn new(name: &str, text: &str) -> Self {
        Self {
            name: name.to_owned(),
            text: decode::normalize(text),
            tree: OnceLock::new(),
        }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Reads the file's only document as a `T`, and reports all independent problems.
    ///
    /// A struct refuses unknown keys, with or without `deny_unknown_fields`. An enum is a word in
    /// any letter case, or a map with one key. A string keeps a scalar's spelling, so `1.10` keeps
    /// its zero. Numbers and booleans may be quoted. A blank value is an empty list or map. These
    /// rules do not apply under `flatten` or in untagged enums, where serde buffers the input.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let (value, unknown_keys) = self.parse_past_unknown_keys(&|_| None)?;
        if unknown_keys.is_empty() {
            Ok(value)
        } else {
            Err(self.error(unknown_keys))
        }
    }

    /// Like [`Self::parse`], but returns unknown keys with the value instead of failing, so that
    /// the caller can report them with its own problems. `explain` gets each unknown key's path,
    /// and may return a better message.
    pub fn parse_past_unknown_keys<T: DeserializeOwned>(
        &self,
        explain: &dyn Fn(&[String]) -> Option<String>,
    ) -> Result<(T, Vec<Problem>), Error> {
        let root = self
            .tree()
            .as_ref()
            .map_err(|problems| self.error(problems.clone()))?;
        typed::read(root, explain).map_err(|problems| self.error(problems))
    }

    /// Returns the line of a path of keys and list indices, or of its longest prefix that exists.
    pub fn line_of(&self, path: &[&str]) -> Option<usize> {
        self.tree().as_ref().ok()?.line_of(path)
    }

    /// Whether the file has a key at `path`, even a blank one.
    pub fn has(&self, path: &[&str]) -> bool {
        self.tree().as_ref().is_ok_and(|root| {
            path.iter()
                .try_fold(root, |node, step| node.child(step))
                .is_some()
        })
    }

    /// Creates a problem that names the key at `path` and its line.
    pub fn problem(&self, path: &[&str], message: impl std::fmt::Display) -> Problem {
        Problem::at(self.line_of(path), path, message)
    }

    /// Creates an error for this file from [`Problem`]s or `(line, message)` pairs.
    pub fn error(&self, problems: impl IntoIterator<Item = impl Into<Problem>>) -> Error {
        Error::new(&self.name, problems)
    }

    fn tree(&self) -> &Result<Node, Vec<Problem>> {
        self.tree.get_or_init(|| syntax::parse(&self.text))
    }
}

/// Writes a value in the form that [`Source::parse`] reads.
pub fn to_string(value: &impl Serialize) -> anyhow::Result<String> {
    let mut text = Vec::new();
    serde_yaml::with::singleton_map_recursive::serialize(
        value,
        &mut serde_yaml::Serializer::new(&mut text),
    )?;
    Ok(String::from_utf8(text)?)
}
