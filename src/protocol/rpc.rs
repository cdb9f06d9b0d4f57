//! Parses MCP's JSON-RPC messages strictly, and builds replies.
//!
//! The fuzz package compiles this file, so it must not depend on hyper or tokio.

use std::borrow::Cow;

use super::json::Object;
use super::token::Claims;
use super::{Reason, Refusal, quoted};

/// The argument that carries a token.
pub const CAPABILITY: &str = "_capability";

const ENVELOPE: [&str; 6] = ["jsonrpc", "id", "method", "params", "result", "error"];

pub struct Message<'a> {
    /// The JSON text of the message's id.
    pub id: Option<&'a str>,
    /// `None` if the message is the client's response to a request from the server.
    pub method: Option<Cow<'a, str>>,
    /// Present exactly when the method is `tools/call`.
    pub call: Option<Call<'a>>,
}

pub struct Call<'a> {
    pub op: Cow<'a, str>,
    pub token: Option<Cow<'a, str>>,
    pub arguments: Object<'a>,
    body: &'a [u8],
}

impl<'a> Message<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Self, Refusal> {
        let envelope = Object::parse(body, &["params", "arguments"])?;
        if let Some(stray) = envelope
            .members
            .iter()
            .find(|member| !ENVELOPE.contains(&&*member.key))
        {
            ENVELOPE
                .iter()
                .try_for_each(|key| envelope.exactly(key).map(drop))?;
            return Err(malformed(format!(
                "{} is not a JSON-RPC field; remove it",
                quoted(&stray.key)
            )));
        }
        let id = envelope.get("id").map(|id| id.raw);
        let answers = envelope.get("result").or(envelope.get("error")).is_some();
        let method = match (envelope.get("method"), answers) {
            (Some(method), false) => Some(
                method
                    .string()
                    .ok_or_else(|| malformed("method is not a string"))?,
            ),
            (None, true) if envelope.get("params").is_none() => None,
            _ => {
                return Err(malformed(
                    "a JSON-RPC message has either a method, or a result or error",
                ));
            }
        };
        let call = match method.as_deref() {
            Some("tools/call") => Some(Call::read(body, envelope)?),
            _ => None,
        };
        Ok(Self { id, method, call })
    }

    /// The id that a reply must carry. `None` for a notification, and for a response, whose id
    /// belongs to the server's request.
    pub fn request_id(&self) -> Option<&'a str> {
        self.id.filter(|_| self.method.is_some())
    }
}

impl<'a> Call<'a> {
    /// Checks a token's constraints. `argument_for` maps a constraint's key to an argument's name.
    pub fn meets<'k>(
        &self,
        claims: &'k Claims,
        argument_for: impl Fn(&'k str) -> &'k str,
    ) -> Result<(), Refusal> {
        for constraint in &claims.constraints {
            let name = argument_for(&constraint.key);
            let given = self
                .arguments
                .exactly(name)?
                .and_then(|argument| argument.scalar());
            if given.as_deref() != Some(&constraint.value) {
                return Err(Reason::ConstraintUnmet.because(format!(
                    "the token requires the argument {} to be {}; pass that, or request another token",
                    quoted(name),
                    quoted(&constraint.value)
                )));
            }
        }
        Ok(())
    }

    /// Returns the message's original bytes, with only the token removed.
    pub fn without_token(&self) -> Vec<u8> {
        let cut = self.arguments.removal(CAPABILITY).unwrap_or(0..0);
        [&self.body[..cut.start], &self.body[cut.end..]].concat()
    }

    fn read(body: &'a [u8], envelope: Object<'a>) -> Result<Self, Refusal> {
        let params = child(envelope, "params")
            .ok_or_else(|| malformed("tools/call needs an object of params"))?;
        let op = params.exactly("name")?.and_then(|name| name.string());
        let op =
            op.ok_or_else(|| malformed("tools/call needs the operation's name in params.name"))?;
        if params
            .exactly("arguments")?
            .is_some_and(|given| given.object.is_none() && given.raw != "null")
        {
            return Err(malformed("params.arguments is not an object"));
        }
        let arguments = child(params, "arguments").unwrap_or_default();
        let token = arguments
            .exactly(CAPABILITY)?
            .and_then(|token| token.string());
        Ok(Self {
            op,
            token: token.filter(|token| !token.is_empty()),
            arguments,
            body,
        })
    }
}

/// Builds the reply to the request whose id has the JSON text `id`. `outcome` is a result, or an
/// error's code and message.
pub fn reply(id: &str, outcome: Result<serde_json::Value, (i32, String)>) -> String {
    let (field, value) = match outcome {
        Ok(result) => ("result", result),
        Err((code, message)) => (
            "error",
            serde_json::json!({ "code": code, "message": message }),
        ),
    };
    format!(r#"{{"jsonrpc":"2.0","id":{id},"{field}":{value}}}"#)
}

/// Builds a body that is both a refusal and a JSON-RPC error, because an MCP client shows its user
/// only JSON-RPC errors.
pub fn refusal_body(refusal: &Refusal, id: Option<&str>) -> String {
    let code = match (refusal.reason, refusal.reason.status()) {
        (Reason::MethodNotAllowed, _) => -32601,
        (_, 400) => -32600,
        // Use the HTTP status as the code. The MCP SDKs give the codes from -32000 down their own
        // meanings, such as a closed connection.
        (_, status) => i32::from(status),
    };
    let (reason, message) = (
        serde_json::json!(refusal.reason),
        serde_json::json!(refusal.message),
    );
    let error = serde_json::json!({ "code": code, "message": refusal.to_string(), "data": { "reason": reason } });
    let id = id.unwrap_or("null");
    format!(
        r#"{{"reason":{reason},"message":{message},"jsonrpc":"2.0","id":{id},"error":{error}}}"#
    )
}

/// The result of `initialize`, for a server that has only tools.
pub fn initialize_result(server: &str, request: &[u8]) -> serde_json::Value {
    const VERSIONS: [&str; 4] = ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"];
    let request: serde_json::Value = serde_json::from_slice(request).unwrap_or_default();
    let asked = VERSIONS
        .into_iter()
        .find(|version| request["params"]["protocolVersion"] == *version);
    serde_json::json!({
        "protocolVersion": asked.unwrap_or(VERSIONS[0]),
        "capabilities": { "tools": {} },
        "serverInfo": { "name": server, "version": env!("CARGO_PKG_VERSION") },
    })
}

/// The result of a `tools/call` that yields one block of text.
pub fn text_result(text: &str, is_error: bool) -> serde_json::Value {
    serde_json::json!({ "content": [{ "type": "text", "text": text }], "isError": is_error })
}

/// JSON-RPC's error for a method that the server lacks.
pub fn no_such_method(method: &str) -> (i32, String) {
    (-32601, format!("there is no method {}", quoted(method)))
}

fn child<'a>(parent: Object<'a>, key: &str) -> Option<Object<'a>> {
    parent
        .members
        .into_iter()
        .find(|member| member.key == key)?
        .object
}

fn malformed(message: impl Into<String>) -> Refusal {
    Reason::Malformed.because(message)
}
