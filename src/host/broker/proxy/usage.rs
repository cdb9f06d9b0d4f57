//! Reads the model and the token counts from a reply of the model API, as the reply passes.
//!
//! A call's own audit entry is written before its reply is sent, when the counts are not known yet.
//! So they get an entry of their own, once the reply has ended or been abandoned.

use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::{Response, header};
use serde::Deserialize;

use crate::host::broker::Broker;
use crate::host::broker::audit::{AuditEntry, AuditOutcome, Usage};
use crate::protocol::http::Body;

/// A longer event of a stream, or a longer reply, is passed on without being read.
const MAX_DOCUMENT_BYTES: usize = 1 << 20;

/// A whole reply, or one event of a stream.
#[derive(Deserialize)]
struct Document {
    model: Option<String>,
    usage: Option<Usage>,
    message: Option<Box<Document>>,
}

#[derive(Default)]
struct Reader {
    is_stream: bool,
    /// The current line of a stream, or all of another reply. `None` once that is too long.
    unread: Option<Vec<u8>>,
    model: Option<String>,
    usage: Option<Usage>,
}

/// Writes the entry when it is dropped.
struct Recorder {
    reader: Reader,
    broker: Arc<Broker>,
    agent: Option<String>,
    token_id: Option<String>,
}

/// `call` is the audit entry of the request.
pub fn record(reply: Response<Body>, broker: &Arc<Broker>, call: &AuditEntry) -> Response<Body> {
    let content_type = reply.headers().get(header::CONTENT_TYPE);
    let is_stream =
        content_type.is_some_and(|own| own.as_bytes().starts_with(b"text/event-stream"));
    let mut recorder = Recorder {
        reader: Reader::new(is_stream),
        broker: broker.clone(),
        agent: call.agent.clone(),
        token_id: call.token_id.clone(),
    };
    reply.map(|body| {
        let inspected = body.map_frame(move |frame| {
            recorder.push(frame.data_ref().map_or(&[], |data| data));
            frame
        });
        inspected.boxed_unsync()
    })
}

impl Recorder {
    fn push(&mut self, bytes: &[u8]) {
        self.reader.push(bytes);
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.reader.end_document();
        let Some(usage) = self.reader.usage else {
            return;
        };
        let mut pending = self.broker.audit.begin("usage", self.agent.take());
        pending.entry.outcome = AuditOutcome::Allowed;
        pending.entry.token_id = self.token_id.take();
        pending.entry.model = self.reader.model.take();
        pending.entry.usage = Some(usage);
    }
}

impl Reader {
    fn new(is_stream: bool) -> Self {
        Self {
            is_stream,
            unread: Some(Vec::new()),
            ..Self::default()
        }
    }

    fn push(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.unread
                .take_if(|unread| unread.len() + piece.len() > MAX_DOCUMENT_BYTES);
            self.unread
                .iter_mut()
                .for_each(|unread| unread.extend(piece));
            if self.is_stream && piece.ends_with(b"\n") {
                self.end_document();
            }
        }
    }

    fn end_document(&mut self) {
        let text = self.unread.replace(Vec::new()).unwrap_or_default();
        let text = str::from_utf8(&text).unwrap_or_default();
        let json = text.strip_prefix("data:").unwrap_or(text);
        if json.contains("\"usage\"")
            && let Ok(document) = serde_json::from_str::<Document>(json)
        {
            self.note(document);
        }
    }

    /// A later count replaces an earlier one, because the API reports running totals.
    fn note(&mut self, document: Document) {
        if let Some(message) = document.message {
            self.note(*message);
        }
        self.model = document.model.or(self.model.take());
        let Some(new) = document.usage else { return };
        let old = self.usage.unwrap_or_default();
        self.usage = Some(Usage {
            input_tokens: new.input_tokens.or(old.input_tokens),
            output_tokens: new.output_tokens.or(old.output_tokens),
            cache_read_input_tokens: new.cache_read_input_tokens.or(old.cache_read_input_tokens),
            cache_creation_input_tokens: new
                .cache_creation_input_tokens
                .or(old.cache_creation_input_tokens),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(is_stream: bool, reply: &str, size: usize) -> String {
        let mut reader = Reader::new(is_stream);
        reply
            .as_bytes()
            .chunks(size)
            .for_each(|chunk| reader.push(chunk));
        reader.end_document();
        format!(
            "{} {}",
            reader.model.unwrap_or_default(),
            reader.usage.unwrap_or_default()
        )
    }

    #[test]
    fn the_counts_are_found_however_the_reply_is_split() {
        let long = format!("data: {}\n\n", "x".repeat(MAX_DOCUMENT_BYTES));
        let stream = [
            "event: message_start\r\n",
            r#"data: {"message":{"model":"m","usage":{"input_tokens":7,"output_tokens":1}}}"#,
            "\r\n\r\n",
            &long,
            r#"data: {"delta":{"text":"\"usage\":{\"input_tokens\":0}"}}"#,
            "\n\n",
            r#"data:{"usage":{"output_tokens":12}}"#,
            "\n\n",
        ];
        let whole = "{\"model\":\"m\",\n\"usage\":{\"input_tokens\":7,\"output_tokens\":12}}";
        for size in [3, 1000, usize::MAX] {
            assert_eq!(read(true, &stream.concat(), size), "m 7 in, 12 out");
            assert_eq!(read(false, whole, size), "m 7 in, 12 out");
        }
    }
}
