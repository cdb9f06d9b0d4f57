//! The options of the verbs that look at a jail's agents and broker, and change nothing.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::protocol::agents::WORKSPACE;
use crate::protocol::control::TREE_MOUNT;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Read {
    /// Agents of the jail's config. Each must be running.
    #[serde(rename = "as")]
    pub agents: Texts,
    /// Paths or glob patterns in the agent's container. A relative one starts at `/workspace`.
    pub path: Patterns,
    pub expect: Access,
    /// Paths or patterns that the agent must be able to read. By default, a file of Lever's own.
    pub control: Option<Patterns>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, serde::Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    /// The agent can read nothing that matches.
    Denied,
    /// The agent can read something that matches.
    Readable,
}

crate::util::text::display_as_serialized!(Access);

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum MountExpectation {
    /// Each agent has the directories that the config gives it, and nothing of another agent's.
    AsConfigured,
}

/// A path on the broker, such as `/tools`.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct BrokerPath(pub String);

/// Absolute glob patterns.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "Texts")]
#[schemars(into = "Texts")]
pub struct Patterns(pub Vec<String>);

/// One text or several. Unlike [`super::Many`], this keeps their letter case.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "TextOrList")]
#[schemars(into = "TextOrList", inline)]
pub struct Texts(pub Vec<String>);

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "write a text, or a list of texts; put a number in quotes"
)]
enum TextOrList {
    One(String),
    List(Vec<String>),
}

impl TryFrom<TextOrList> for Texts {
    type Error = &'static str;

    fn try_from(written: TextOrList) -> Result<Self, Self::Error> {
        match written {
            TextOrList::One(text) => Ok(Self(vec![text])),
            TextOrList::List(list) if list.is_empty() => Err("an empty list would check nothing"),
            TextOrList::List(list) => Ok(Self(list)),
        }
    }
}

impl TryFrom<Texts> for Patterns {
    type Error = String;

    fn try_from(texts: Texts) -> Result<Self, String> {
        let patterns = texts.0.iter().map(|text| absolute_pattern(text));
        patterns.collect::<Result<_, _>>().map(Self)
    }
}

/// Refuses a pattern that could never match what its author means, because `denied` would pass.
fn absolute_pattern(text: &str) -> Result<String, String> {
    if text.is_empty() || text != text.trim() || text.contains('\0') {
        return Err(format!(
            "`{text}` is empty, or has a NUL or a space at one end; write a path"
        ));
    }
    if text.starts_with(['~', '$']) {
        return Err(format!(
            "`{text}` is not expanded; an agent's home is /home/agent"
        ));
    }
    if std::path::Path::new(text).starts_with(TREE_MOUNT) {
        return Err(format!(
            "no agent has {TREE_MOUNT}; an agent sees its part of the tree at {WORKSPACE}"
        ));
    }
    for part in text.split('/') {
        if part.contains("**") && part != "**" {
            return Err(format!(
                "in `{text}`, `**` must stand between slashes, as in `**/.env`"
            ));
        }
        globset::Glob::new(part)
            .map_err(|error| format!("`{text}` is not a pattern: {}", error.kind()))?;
    }
    if text.starts_with('/') {
        return Ok(text.to_owned());
    }
    Ok(format!("{WORKSPACE}/{text}"))
}

impl TryFrom<String> for BrokerPath {
    type Error = String;

    fn try_from(path: String) -> Result<Self, String> {
        if !path.starts_with('/') || !path.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(format!("`{path}` is not a path; write one such as /tools"));
        }
        Ok(Self(path))
    }
}
