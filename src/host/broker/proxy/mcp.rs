//! The `/mcp/NAME/` route: checks one MCP message, and relays it to the tool over streamable HTTP.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use base64::Engine;
use bytes::Bytes;
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, Request, Response};

use super::listing::Listing;
use crate::host::broker::audit::AuditEntry;
use crate::host::broker::auth::caller::Caller;
use crate::host::broker::listen::connections::Connection;
use crate::host::broker::{Broker, limits, lock};
use crate::protocol::http::Body;
use crate::protocol::rpc::{CAPABILITY, Call, Message};
use crate::protocol::{CALLER_HEADER, Reason, Refusal, http};

const SESSION_HEADER: &str = "mcp-session-id";
const SESSIONS_PER_AGENT: usize = 256;

/// Each agent's latest MCP sessions, by tool and id. Opening a session's event stream needs no
/// token, so only the session's owner may use the session.
#[derive(Default)]
pub struct McpSessions(Mutex<HashMap<String, VecDeque<(String, HeaderValue)>>>);

/// Relays one request. Sets `id` to the JSON text of the request's id as soon as that is known, so
/// that a refusal can carry the id.
pub async fn relay(
    broker: &Broker,
    connection: &Connection,
    tool: &str,
    request: Request<Incoming>,
    entry: &mut AuditEntry,
    id: &mut Option<String>,
) -> Result<Response<Body>, Refusal> {
    entry.tool = Some(tool.to_owned());
    let (head, body) = request.into_parts();
    let (body, _reserved) = match head.method {
        Method::POST => {
            http::check_declared_size(&body, limits::MCP_BODY)?;
            let size = body.size_hint().exact().unwrap_or(limits::MCP_BODY as u64) as u32;
            let waited =
                tokio::time::timeout(http::BODY_DEADLINE, connection.budget.acquire_many(size))
                    .await;
            let mut reserved = waited.ok().and_then(Result::ok).ok_or_else(|| {
                Reason::TooManyRequests
                    .because("you have too many large calls in flight; wait for one to end")
            })?;
            let body = http::read(body, limits::MCP_BODY).await?;
            let used = reserved.split(body.len());
            (Some(body), used)
        }
        Method::GET | Method::DELETE => (None, None),
        _ => {
            return Err(Reason::WrongHttpMethod.because("use POST, or GET or DELETE for a session"));
        }
    };

    let message = body.as_deref().map(Message::parse).transpose();
    *id = message
        .iter()
        .flatten()
        .find_map(Message::request_id)
        .map(str::to_owned);

    // Read the rules after the body, so that a slow body cannot keep using rules from before a
    // reload.
    let rules = broker.rules();
    let caller = Caller::identify(broker, &rules, connection)?;
    let agent = &caller.agent.name;
    let (tool, upstream) = rules.tool(tool)?;
    let message = message?;
    let method = message
        .as_ref()
        .and_then(|message| message.method.as_deref());
    entry.method = method.map(str::to_owned);
    let permit = caller.permit_mcp(tool, message.as_ref(), entry)?;

    let mut headers = passed_headers(&head.headers, message.as_ref());
    let session = headers.get(SESSION_HEADER).cloned();
    if session
        .as_ref()
        .is_some_and(|session| !broker.sessions.may_use(agent, &tool.name, session))
    {
        return Err(Reason::WrongSession
            .because("that session is another agent's; start your own with initialize"));
    }
    if !tool.external {
        if !broker.ready_tools.has(tool) {
            return Err(Reason::ToolUnavailable
                .because(format!("the tool {} is not running; try later", tool.name)));
        }
        let name =
            HeaderValue::from_str(agent).map_err(|_| Reason::Internal.because("bad agent name"))?;
        headers.insert(CALLER_HEADER, name);
    }
    let mut outgoing = Request::new(
        match message.as_ref().and_then(|message| message.call.as_ref()) {
            Some(call) if tool.external => http::full(call.without_token()),
            _ => http::full(body.clone().unwrap_or_else(Bytes::new)),
        },
    );
    *outgoing.method_mut() = head.method;
    *outgoing.uri_mut() = upstream.path.clone();
    *outgoing.headers_mut() = headers;
    let listing = method.and_then(Listing::asked_by);
    drop(message);

    let unavailable = |error: anyhow::Error| {
        Reason::ToolUnavailable.because(format!(
            "the tool {} did not answer ({error:#}); try later",
            tool.name
        ))
    };
    let response = upstream.send(permit, outgoing).await.map_err(unavailable)?;
    if let Some(opened) = response
        .headers()
        .get(SESSION_HEADER)
        .filter(|opened| Some(*opened) != session.as_ref())
    {
        broker.sessions.record_owner(agent, &tool.name, opened);
    }
    if let Some(listing) = listing.filter(|_| response.status().is_success()) {
        return Box::pin(listing.rewrite(tool, response))
            .await
            .map_err(unavailable);
    }
    Ok(response)
}

impl McpSessions {
    fn record_owner(&self, agent: &str, tool: &str, session: &HeaderValue) {
        // Copy the header, because the original would keep its connection's whole read buffer
        // allocated.
        let Ok(session) = HeaderValue::from_bytes(session.as_bytes()) else {
            return;
        };
        let mut all = lock(&self.0);
        let own = all.entry(agent.to_owned()).or_default();
        own.truncate(SESSIONS_PER_AGENT - 1);
        own.push_front((tool.to_owned(), session));
    }

    fn may_use(&self, agent: &str, tool: &str, session: &HeaderValue) -> bool {
        let all = lock(&self.0);
        // Refuse another agent's session id under every tool name, because two tools may be the
        // same server.
        all.get(agent)
            .is_some_and(|own| own.iter().any(|(t, s)| t == tool && s == session))
            || !all
                .iter()
                .any(|(owner, own)| owner != agent && own.iter().any(|(_, s)| s == session))
    }
}

/// Keeps only MCP's own headers. A header that mirrors part of the body is kept only if it agrees
/// with the body.
fn passed_headers(given: &HeaderMap, message: Option<&Message>) -> HeaderMap {
    let call = message.and_then(|message| message.call.as_ref());
    let mut passed = HeaderMap::with_capacity(8);
    for (name, value) in given {
        let passes = match name.as_str() {
            "accept" | "last-event-id" | "mcp-protocol-version" | SESSION_HEADER => true,
            "mcp-method" => message
                .and_then(|m| m.method.as_deref())
                .is_some_and(|text| mirrors(value, text)),
            "mcp-name" => call.is_some_and(|call| mirrors(value, &call.op)),
            name => name
                .strip_prefix("mcp-param-")
                .zip(call)
                .is_some_and(|(name, call)| mirrors_argument(name, value, call)),
        };
        if passes && name == header::ACCEPT {
            passed.append(name, value.clone());
        } else if passes {
            passed.insert(name, value.clone());
        }
    }
    if message.is_some() {
        // Never forward the client's Content-Type. Its charset could make the tool decode other
        // text than the broker checked.
        passed.insert(header::CONTENT_TYPE, http::JSON);
    }
    passed
}

/// Whether an `Mcp-Param-NAME` header equals the argument called NAME. Matching any argument would
/// let a caller add an unchecked argument to get any header value through.
fn mirrors_argument(name: &str, header: &HeaderValue, call: &Call) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes()
            .filter(|byte| !b"-_".contains(byte))
            .map(|byte| byte.to_ascii_lowercase())
    }
    let arguments = call
        .arguments
        .members
        .iter()
        .filter(|argument| argument.key != CAPABILITY);
    let mut named = arguments
        .filter(|argument| letters(&argument.key).eq(letters(name)))
        .peekable();
    named.peek().is_some()
        && named.all(|argument| argument.scalar().is_some_and(|text| mirrors(header, &text)))
}

/// Whether the header's value is `text`, either plain or in MCP's base64 form.
fn mirrors(header: &HeaderValue, text: &str) -> bool {
    match header
        .as_bytes()
        .strip_prefix(b"=?base64?")
        .and_then(|rest| rest.strip_suffix(b"?="))
    {
        Some(encoded) => base64::prelude::BASE64_STANDARD
            .decode(encoded)
            .is_ok_and(|bytes| bytes == text.as_bytes()),
        None => header == text,
    }
}
