//! Reads the YAML that an operator wrote, strictly, with the line of each fault.
//!
//! This is the only module that uses serde_yaml. It turns text into a tree whose nodes know their
//! lines; typed values are then read from that tree.

mod decode;
mod error;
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

/// The text of one YAML file, and the name that errors give it.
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

    /// Reads the one document as a `T`, and reports as many faults as can be told apart.
    ///
    /// A struct refuses unknown keys, with or without `deny_unknown_fields`. An enum is a word, in
    /// any letter case, or a map with one key. A string takes a scalar as it was written, so `1.10`
    /// keeps its zero. Numbers and booleans may be quoted. A blank stands for an empty list or map.
    /// Under `flatten` and in untagged enums serde buffers the input, and none of this holds.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let (value, unknown_keys) = self.parse_past_unknown_keys(&|_| None)?;
        if unknown_keys.is_empty() {
            Ok(value)
        } else {
            Err(self.error(unknown_keys))
        }
    }

    /// As [`Self::parse`], but hands unknown keys back beside the value, so that the caller can add
    /// its own findings. `explain` gets such a key's path, and may replace the usual message.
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

    /// The line of a path of keys and list indices, or of as much of the path as exists.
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

    /// A problem that names the key at `path`, and its line.
    pub fn problem(&self, path: &[&str], message: impl std::fmt::Display) -> Problem {
        Problem::at(self.line_of(path), path, message)
    }

    /// An error in this file, from [`Problem`]s or `(line, message)` pairs.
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
