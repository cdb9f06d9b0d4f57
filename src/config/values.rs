//! Names, ports and paths that can be constructed only by passing their check.
//!
//! Each type serializes as the plain value that it wraps, and is checked again when deserialized.
//!
//! While a config is being checked, a `refused` placeholder stands in for a bad value, so that all
//! its problems can be reported at once. A config with a refused value never leaves `config`.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::findings::quoted;
use super::{names, paths, units};

/// The name of the manager or a worker: 1 to 63 of `a-z`, `0-9` and `-`, not starting with `-`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct AgentName(String);

impl AgentName {
    pub(super) fn refused() -> Self {
        Self(String::new())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for AgentName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        names::name(text).map(Self)
    }
}

impl TryFrom<String> for AgentName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<AgentName> for String {
    fn from(name: AgentName) -> Self {
        name.0
    }
}

impl Deref for AgentName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl AsRef<str> for AgentName {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for AgentName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for AgentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Lets an [`AgentName`] be compared with unchecked text, in either order.
macro_rules! compare_name_with {
    ($($text:ty),+) => {$(
        impl PartialEq<$text> for AgentName {
            fn eq(&self, text: &$text) -> bool {
                self.0 == *text
            }
        }

        impl PartialEq<AgentName> for $text {
            fn eq(&self, name: &AgentName) -> bool {
                *self == name.0
            }
        }
    )+};
}

compare_name_with!(str, &str, String);

/// A TCP port from 1 to 65535.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "u16")]
pub struct Port(u16);

impl Port {
    pub(super) const DEFAULT_JAIL: Self = Self(8443);
    pub(super) const DEFAULT_ADMIN: Self = Self(8444);

    pub(super) fn refused() -> Self {
        Self(0)
    }

    pub fn get(self) -> u16 {
        self.0
    }

    fn error(text: &str) -> String {
        format!(
            "{} is not a port; use a number from 1 to 65535",
            quoted(text)
        )
    }
}

impl FromStr for Port {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        units::parse_integer(text)
            .filter(|&number| number != 0)
            .map(Self)
            .ok_or_else(|| Self::error(text))
    }
}

impl TryFrom<u16> for Port {
    type Error = String;

    fn try_from(number: u16) -> Result<Self, String> {
        (number != 0)
            .then_some(Self(number))
            .ok_or_else(|| Self::error("0"))
    }
}

impl From<Port> for u16 {
    fn from(port: Port) -> Self {
        port.get()
    }
}

impl PartialEq<u16> for Port {
    fn eq(&self, number: &u16) -> bool {
        self.get() == *number
    }
}

impl PartialEq<Port> for u16 {
    fn eq(&self, port: &Port) -> bool {
        *self == port.get()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A relative path strictly inside the tree, which is safe to put in a container's mount option.
///
/// Only the text is checked. An agent can replace any part of the path with a symlink, so open it
/// only through [`crate::host::tree::Tree`].
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct TreePath(PathBuf);

impl TreePath {
    pub(super) fn refused() -> Self {
        Self(PathBuf::new())
    }

    /// Like [`FromStr`], but the error suggests `example` as a valid path.
    pub(super) fn parse(text: &str, example: &str) -> Result<Self, String> {
        if text.contains([':', ',']) {
            return Err(format!(
                "{} contains `:` or `,`, which a mount option cannot contain; rename the directory",
                quoted(text)
            ));
        }
        paths::subdirectory(text, "the tree", example).map(Self)
    }

    /// Whether one path equals or contains the other. Letter case is ignored, as it is on macOS.
    pub fn overlaps(&self, other: &Self) -> bool {
        let is_refused = |path: &Self| path.as_os_str().is_empty();
        !is_refused(self) && !is_refused(other) && paths::overlap(self, other)
    }
}

impl FromStr for TreePath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text, "workers/one")
    }
}

impl TryFrom<String> for TreePath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<TreePath> for PathBuf {
    fn from(path: TreePath) -> Self {
        path.0
    }
}

impl Deref for TreePath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl AsRef<Path> for TreePath {
    fn as_ref(&self) -> &Path {
        &self.0
    }
}

impl fmt::Display for TreePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn an_agent_name_is_checked_when_parsed_and_when_deserialized() {
        for text in ["a", "0", "reader-a", &"a".repeat(63)] {
            let name: AgentName = text.parse().unwrap();
            assert_eq!(name, text);
            assert_eq!(json!(name), json!(text));
            assert_eq!(from_value::<AgentName>(json!(text)).unwrap(), name);
        }
        for text in [
            "",
            "-a",
            "A",
            "a.b",
            "../a",
            "a b",
            "a\n",
            "é",
            &"a".repeat(64),
        ] {
            assert!(text.parse::<AgentName>().is_err(), "{text}");
            assert!(from_value::<AgentName>(json!(text)).is_err(), "{text}");
        }
    }

    #[test]
    fn a_port_is_checked_when_parsed_and_when_deserialized() {
        for number in [1, 8443, u16::MAX] {
            let port: Port = number.to_string().parse().unwrap();
            assert_eq!(port, number);
            assert_eq!(json!(port), json!(number));
            assert_eq!(from_value::<Port>(json!(number)).unwrap(), port);
        }
        for text in ["", "0", "+0", "080", "-1", "65536", "http"] {
            assert!(text.parse::<Port>().is_err(), "{text}");
        }
        assert!(from_value::<Port>(json!(0)).is_err());
    }

    #[test]
    fn a_tree_path_is_checked_when_parsed_and_when_deserialized() {
        for (text, normalized) in [("a", "a"), ("./a//b/", "a/b"), ("..cache", "..cache")] {
            let path: TreePath = text.parse().unwrap();
            assert_eq!(path.to_string(), normalized);
            assert_eq!(json!(path), json!(normalized));
            assert_eq!(from_value::<TreePath>(json!(normalized)).unwrap(), path);
        }
        for text in [
            "", ".", "/a", "~/a", "..", "a/../b", "a\\b", "a:b", "a,b", "a\n",
        ] {
            assert!(text.parse::<TreePath>().is_err(), "{text}");
            assert!(from_value::<TreePath>(json!(text)).is_err(), "{text}");
        }
    }

    #[test]
    fn tree_paths_overlap_by_whole_components_in_any_letter_case() {
        let path = |text: &str| text.parse::<TreePath>().unwrap();
        assert!(path("a/b").overlaps(&path("A")));
        assert!(path("a").overlaps(&path("a/b")));
        assert!(!path("a").overlaps(&path("ab")));
        assert!(!path("a/b").overlaps(&path("a/c")));
    }
}
