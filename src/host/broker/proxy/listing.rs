//! Edits the replies in which a tool lists what it offers, so that an agent sees only what the
//! broker allows.

use std::collections::HashSet;
use std::fmt;

use anyhow::{Context, Result, anyhow};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::{Response, header};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::sse::Splitter;
use crate::config::{Tool, ToolGate};
use crate::host::broker::limits;
use crate::protocol::http;
use crate::protocol::http::{Body, BoxError};
use crate::protocol::rpc::CAPABILITY;

const CAPABILITY_SCHEMA: &str = r#"{"type":"string","description":"A token for this operation, from the request or delegate tool."}"#;

/// The kind of reply to edit.
#[derive(Clone, Copy, PartialEq)]
pub enum Listing {
    /// `tools/list`: removes undeclared operations, and adds `_capability` to the others.
    Tools,
    /// `initialize`: removes every capability except `tools`.
    Initialize,
    /// `server/discover`: like `Initialize`, but also removes `tools.listChanged`. That version of
    /// MCP sends list changes only through `subscriptions/listen`, which the broker refuses.
    Discover,
}

impl Listing {
    pub fn asked_by(method: &str) -> Option<Self> {
        match method {
            "tools/list" => Some(Self::Tools),
            "initialize" => Some(Self::Initialize),
            "server/discover" => Some(Self::Discover),
            _ => None,
        }
    }

    pub async fn rewrite(self, tool: &Tool, response: Response<Body>) -> Result<Response<Body>> {
        let (mut head, body) = response.into_parts();
        let kind = head.headers.get(header::CONTENT_TYPE);
        let streamed = kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        let body = Limited::new(body, limits::BUFFERED_REPLY).boxed_unsync();
        let read = async {
            if streamed {
                return self.edit_stream(tool, body).await;
            }
            let whole = body.collect().await.map_err(read_error)?.to_bytes();
            if whole.is_empty() {
                Ok(String::new())
            } else {
                self.edit_message(tool, str::from_utf8(&whole)?)
            }
        };
        // A handshake gets the longer timeout, because a server may open the stream first and only
        // then start up.
        let deadline = if self == Self::Tools {
            http::BODY_DEADLINE
        } else {
            limits::REPLY
        };
        let edited = tokio::time::timeout(deadline, read)
            .await
            .context("its listing did not end")??;
        head.headers.remove(header::CONTENT_LENGTH);
        Ok(Response::from_parts(head, http::full(edited)))
    }

    /// Edits an event stream. Stops at the JSON-RPC response, because a server may keep the stream
    /// open afterwards.
    async fn edit_stream(self, tool: &Tool, mut body: Body) -> Result<String> {
        let (mut events, mut edited) = (Splitter::default(), String::new());
        while let Some(frame) = body.frame().await {
            events.push(&frame.map_err(read_error)?.into_data().unwrap_or_default());
            while let Some(event) = events.next_event() {
                if self.edit_event(tool, str::from_utf8(&event)?, &mut edited)? {
                    return Ok(edited);
                }
            }
        }
        Ok(edited)
    }

    /// Appends the event to `out`, and returns whether the event was the JSON-RPC response.
    fn edit_event(self, tool: &Tool, event: &str, out: &mut String) -> Result<bool> {
        let data = event
            .lines()
            .filter_map(|line| line.strip_prefix("data:"))
            .collect::<Vec<_>>()
            .join(" ");
        if !Fields::parse(&data).is_ok_and(|message| message.get("method").is_none()) {
            out.push_str(event);
            return Ok(false);
        }
        for line in event
            .lines()
            .filter(|line| !line.is_empty() && !line.starts_with("data:"))
        {
            out.extend([line, "\n"]);
        }
        out.extend(["data: ", &self.edit_message(tool, &data)?, "\n\n"]);
        Ok(true)
    }

    fn edit_message(self, tool: &Tool, message: &str) -> Result<String> {
        if self != Self::Tools {
            // A reply without a `capabilities` object advertises nothing, so it passes unchanged.
            return Ok(self
                .edit_handshake(message)
                .unwrap_or_else(|_| message.to_owned()));
        }
        let message = Fields::parse(message).context("its listing is not a JSON object")?;
        if message.get("result").is_none() {
            return Ok(message.to_string());
        }
        message.edit("result", |result| {
            Fields::parse(result)?.edit("tools", |listed| edit_tools(tool, listed))
        })
    }

    fn edit_handshake(self, message: &str) -> Result<String> {
        Fields::parse(message)?.edit("result", |result| {
            Fields::parse(result)?.edit("capabilities", |offered| {
                let offered = Fields::parse(offered)?;
                Ok(match offered.get("tools") {
                    None => "{}".to_owned(),
                    Some(_) if self == Self::Discover => r#"{"tools":{}}"#.to_owned(),
                    Some(tools) => format!(r#"{{"tools":{tools}}}"#),
                })
            })
        })
    }
}

fn read_error(error: BoxError) -> anyhow::Error {
    if error.is::<LengthLimitError>() {
        anyhow!("its listing is too large")
    } else {
        anyhow!(error)
    }
}

fn edit_tools(tool: &Tool, listed: &str) -> Result<String> {
    let declared: HashSet<_> = tool
        .operations
        .iter()
        .map(|operation| &operation.name)
        .collect();
    let mut kept = Vec::new();
    for entry in
        serde_json::from_str::<Vec<&RawValue>>(listed).context("its listing has no tools")?
    {
        let entry = Fields::parse(entry.get())?;
        let name: String = serde_json::from_str(entry.get("name").unwrap_or_default())?;
        if tool.gate == ToolGate::Coarse || declared.contains(&name) {
            kept.push(entry.edit("inputSchema", with_capability)?);
        }
    }
    Ok(format!("[{}]", kept.join(",")))
}

fn with_capability(schema: &str) -> Result<String> {
    let schema = Fields::parse(if schema == "null" {
        r#"{"type":"object"}"#
    } else {
        schema
    })?;
    schema.edit("properties", |properties| {
        let properties = if properties == "null" {
            Fields::default()
        } else {
            Fields::parse(properties)?
        };
        properties.edit(CAPABILITY, |_| Ok(CAPABILITY_SCHEMA.to_owned()))
    })
}

/// A JSON object whose values are kept as text, so that editing one value cannot round a number in
/// another.
#[derive(Default)]
struct Fields(Vec<(String, String)>);

impl Fields {
    fn parse(text: &str) -> Result<Self> {
        Ok(serde_json::from_str(text)?)
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.0
            .iter()
            .find(|(name, _)| name == key)
            .map(|(_, value)| value.as_str())
    }

    /// Returns the object's text with one value changed. If the key is absent, `change` receives
    /// `null`.
    fn edit(mut self, key: &str, change: impl FnOnce(&str) -> Result<String>) -> Result<String> {
        match self.0.iter_mut().find(|(name, _)| name == key) {
            Some((_, value)) => *value = change(value)?,
            None => self.0.push((key.to_owned(), change("null")?)),
        }
        Ok(self.to_string())
    }
}

impl fmt::Display for Fields {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let members = self
            .0
            .iter()
            .map(|(key, value)| format!("{}:{value}", serde_json::Value::from(&**key)));
        write!(f, "{{{}}}", members.collect::<Vec<_>>().join(","))
    }
}

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Fields {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
            self.0.push((key, value.get().to_owned()));
        }
        Ok(self)
    }
}
