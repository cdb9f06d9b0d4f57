//! Edits a reply to `tools/list`: undeclared operations go, and the rest gain `_capability`.

use std::fmt;

use anyhow::{Context, Result, anyhow, ensure};
use http_body_util::BodyExt;
use hyper::{Response, header};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::limits;
use crate::config::{Gate, Tool};
use crate::wire::http::{self, Body};
use crate::wire::rpc::CAPABILITY;

const CAPABILITY_SCHEMA: &str =
    r#"{"type":"string","description":"A token for this operation, from the request or delegate tool."}"#;

pub async fn rewrite(tool: &Tool, response: Response<Body>) -> Result<Response<Body>> {
    let (mut head, mut body) = response.into_parts();
    let kind = head.headers.get(header::CONTENT_TYPE);
    let streamed = kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
    let read = async {
        let (mut unread, mut edited) = (Vec::new(), String::new());
        while let Some(frame) = body.frame().await {
            unread.extend(frame.map_err(|error| anyhow!(error))?.into_data().unwrap_or_default());
            ensure!(unread.len() + edited.len() <= limits::BUFFERED_REPLY, "its listing is too large");
            // A server may keep the stream open after its answer.
            while streamed && let Some(end) = event_end(&unread) {
                let answered = edit_event(tool, str::from_utf8(&unread[..end])?, &mut edited)?;
                unread.drain(..end);
                if answered {
                    return Ok(edited);
                }
            }
        }
        if streamed || unread.is_empty() { Ok(edited) } else { edit_message(tool, str::from_utf8(&unread)?) }
    };
    let edited =
        tokio::time::timeout(http::BODY_DEADLINE, read).await.context("its listing did not end")??;
    head.headers.remove(header::CONTENT_LENGTH);
    Ok(Response::from_parts(head, http::full(edited)))
}

fn event_end(stream: &[u8]) -> Option<usize> {
    let mut end = 0;
    stream.split_inclusive(|&byte| byte == b'\n').find_map(|line| {
        end += line.len();
        matches!(line, b"\n" | b"\r\n").then_some(end)
    })
}

/// Appends the event to `out`, and says whether it was the answer.
fn edit_event(tool: &Tool, event: &str, out: &mut String) -> Result<bool> {
    let data = event.lines().filter_map(|line| line.strip_prefix("data:")).collect::<Vec<_>>().join(" ");
    if !Fields::parse(&data).is_ok_and(|message| message.get("method").is_none()) {
        out.push_str(event);
        return Ok(false);
    }
    for line in event.lines().filter(|line| !line.is_empty() && !line.starts_with("data:")) {
        out.extend([line, "\n"]);
    }
    out.extend(["data: ", &edit_message(tool, &data)?, "\n\n"]);
    Ok(true)
}

fn edit_message(tool: &Tool, message: &str) -> Result<String> {
    let message = Fields::parse(message).context("its listing is not a JSON object")?;
    if message.get("result").is_none() {
        return Ok(message.to_string());
    }
    message.edit("result", |result| {
        Fields::parse(result)?.edit("tools", |listed| {
            let mut kept = Vec::new();
            for entry in serde_json::from_str::<Vec<&RawValue>>(listed).context("its listing has no tools")? {
                let entry = Fields::parse(entry.get())?;
                let name: String = serde_json::from_str(entry.get("name").unwrap_or_default())?;
                if tool.gate == Gate::Coarse || tool.operations.iter().any(|operation| operation.name == name)
                {
                    kept.push(entry.edit("inputSchema", with_capability)?);
                }
            }
            Ok(format!("[{}]", kept.join(",")))
        })
    })
}

fn with_capability(schema: &str) -> Result<String> {
    let schema = Fields::parse(if schema == "null" { r#"{"type":"object"}"# } else { schema })?;
    schema.edit("properties", |properties| {
        let properties = if properties == "null" { Fields::default() } else { Fields::parse(properties)? };
        properties.edit(CAPABILITY, |_| Ok(CAPABILITY_SCHEMA.to_owned()))
    })
}

/// An object whose values stay as text, so that editing one leaves every digit of the others alone.
#[derive(Default)]
struct Fields(Vec<(String, String)>);

impl Fields {
    fn parse(text: &str) -> Result<Self> {
        Ok(serde_json::from_str(text)?)
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| value.as_str())
    }

    /// The object's text with one value changed. An absent value is given to `change` as `null`.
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
        let members =
            self.0.iter().map(|(key, value)| format!("{}:{value}", serde_json::Value::from(&**key)));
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
