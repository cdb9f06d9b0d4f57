//! The audit log: one JSON line for each request, with the broker's decision and the reason.

mod file;
mod read;
mod write;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

pub use read::{Filter, Reader};
use serde::{Deserialize, Serialize};
pub(super) use write::{Log, PendingEntry};

use crate::protocol::Reason;

const VERSION: u32 = 1;
const FILE_BYTES: u64 = 16 << 20;
const OLD_FILES: usize = 4;

/// One line of the audit log.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct AuditEntry {
    /// The version of the format.
    pub v: u32,
    pub time: jiff::Timestamp,
    /// The caller. Absent on the admin port, and for a client that could not be identified.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    pub route: String,
    pub outcome: AuditOutcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The JSON-RPC method.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub op: Option<String>,
    /// The agent that a token, a ticket or a revocation is for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub constraints: BTreeMap<String, String>,
    /// Links the entry that minted a token with the entries that used the token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub minted_by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The number of entries that are missing before this entry. Only a gap report has this field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost: Option<u64>,
    /// The model that answered. Only a `usage` entry has this field and the next.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}

/// The token counts that the model API reported for one call.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub cache_read_input_tokens: Option<u64>,
    pub cache_creation_input_tokens: Option<u64>,
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let counts = [
            (self.input_tokens, "in"),
            (self.output_tokens, "out"),
            (self.cache_read_input_tokens, "read from the cache"),
            (self.cache_creation_input_tokens, "written to the cache"),
        ];
        let counts = counts
            .iter()
            .filter_map(|(count, what)| Some(format!("{} {what}", (*count)?)));
        f.write_str(&Vec::from_iter(counts).join(", "))
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AuditOutcome {
    Allowed,
    Denied,
    /// The request was allowed, but the tool, the model API or the disk failed.
    Failed,
    /// The connection ended before the reply began. The call may have reached its tool.
    #[default]
    Abandoned,
}

crate::util::text::display_as_serialized!(AuditOutcome);

impl fmt::Display for AuditEntry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let agent = self.agent.as_deref().unwrap_or("-");
        let mut line = format!(
            "{:.0} {:<9} {agent} {}",
            self.time, self.outcome, self.route
        );
        match (&self.tool, &self.op, &self.method) {
            (Some(tool), Some(op), _) => line += &format!(" {tool}.{op}"),
            (_, _, Some(name)) | (Some(name), _, _) => line += &format!(" {name}"),
            _ => {}
        }
        line.extend(
            self.constraints
                .iter()
                .map(|(key, value)| format!(" {key}={value}")),
        );
        line.extend(self.model.iter().map(|model| format!(" {model}")));
        line.extend(self.usage.iter().map(|usage| format!(" ({usage})")));
        line.extend(self.subject.iter().map(|subject| format!(" for {subject}")));
        line.extend(
            self.token_id
                .iter()
                .map(|id| format!(" token {}", id.get(..8).unwrap_or(id))),
        );
        line.extend(
            self.minted_by
                .iter()
                .filter(|by| *by != agent)
                .map(|by| format!(" from {by}")),
        );
        match (self.reason, &self.message, self.status) {
            (Some(reason), Some(message), _) => line += &format!(": {reason}: {message}"),
            (_, _, Some(status @ 300..)) => line += &format!(": answered {status}"),
            _ => {}
        }
        f.write_str(&crate::util::text::one_line(&line))
    }
}

/// The path of one of the log's files. Generation 0 is the current file, and higher generations are
/// older.
pub fn file_path(state: &Path, generation: usize) -> PathBuf {
    state.join(if generation == 0 {
        "audit.jsonl".to_owned()
    } else {
        format!("audit.{generation}.jsonl")
    })
}
