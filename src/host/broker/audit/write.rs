//! Builds the audit entry for a request.

use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context, Result};
use hyper::Response;

use super::file::Writer;
use super::{AuditEntry, AuditOutcome, VERSION, file_path};
use crate::host::broker::lock;
use crate::protocol::http::Body;
use crate::protocol::{Refusal, http, token};
use crate::util::text;

const FIELD_CHARS: usize = 128;
const MESSAGE_CHARS: usize = 400;
const CONSTRAINTS: usize = 16;

pub struct Log(Mutex<Writer>);

/// An audit entry that is written when it is dropped, so that an interrupted request is still
/// logged.
pub struct PendingEntry<'a> {
    pub entry: AuditEntry,
    log: &'a Log,
}

impl Log {
    pub fn open(state: &Path) -> Result<Self> {
        let writer = Writer::open(state)
            .with_context(|| format!("cannot open {}", file_path(state, 0).display()))?;
        Ok(Self(Mutex::new(writer)))
    }

    pub fn begin(&self, route: &str, agent: Option<String>) -> PendingEntry<'_> {
        PendingEntry {
            entry: AuditEntry {
                v: VERSION,
                route: route.to_owned(),
                agent,
                ..AuditEntry::default()
            },
            log: self,
        }
    }
}

impl PendingEntry<'_> {
    /// Records the outcome in the entry, and returns the reply to send.
    pub fn finish(&mut self, outcome: Result<Response<Body>, Refusal>) -> Response<Body> {
        self.entry.outcome = AuditOutcome::Allowed;
        let response = outcome.unwrap_or_else(|refusal| {
            let response = http::refuse(&refusal);
            self.entry.outcome = if response.status().is_server_error() {
                AuditOutcome::Failed
            } else {
                AuditOutcome::Denied
            };
            self.entry.reason = Some(refusal.reason);
            self.entry.message = Some(refusal.message);
            response
        });
        self.entry.status = Some(response.status().as_u16());
        response
    }
}

impl Drop for PendingEntry<'_> {
    fn drop(&mut self) {
        let entry = &mut self.entry;
        entry.time = jiff::Timestamp::now();
        let fields = [
            &mut entry.method,
            &mut entry.tool,
            &mut entry.op,
            &mut entry.subject,
            &mut entry.model,
        ];
        for field in fields.into_iter().flatten().chain([&mut entry.route]) {
            sanitize(field, FIELD_CHARS);
        }
        entry
            .message
            .iter_mut()
            .for_each(|message| sanitize(message, MESSAGE_CHARS));
        for (mut key, mut value) in std::mem::take(&mut entry.constraints)
            .into_iter()
            .take(CONSTRAINTS)
        {
            sanitize(&mut key, FIELD_CHARS);
            sanitize(&mut value, FIELD_CHARS);
            entry.constraints.insert(key, value);
        }
        lock(&self.log.0).write(entry);
    }
}

/// Truncates text that an agent chose, and removes any token that the agent put in the text.
fn sanitize(field: &mut String, limit: usize) {
    if field.len() > limit {
        *field = text::clip(field, limit);
    }
    while field.contains(token::PREFIX)
        && let Some(start) = field.find(token::PREFIX)
    {
        let length = field[start..]
            .bytes()
            .take_while(|b| b.is_ascii_alphanumeric() || b"-_".contains(b))
            .count();
        field.replace_range(start..start + length, "[token]");
    }
}
