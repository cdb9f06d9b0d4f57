//! A stand-in for an MCP tool, which answers every request with a success and records it.

use anyhow::Result;
use http_body_util::Full;
use hyper::header::CONTENT_TYPE;
use hyper::{Response, StatusCode};
use serde_json::{Value, json};

use super::recording_server::{Received, RecordingServer, Reply};

/// `operations` are what `tools/list` names. A call to any other operation succeeds too, so that
/// every refusal is the broker's.
pub fn start(operations: &[&str]) -> Result<RecordingServer> {
    let operations = Vec::from_iter(operations.iter().map(|&name| name.to_owned()));
    RecordingServer::start(move |request| reply(&operations, request))
}

fn result_of(operations: &[String], message: &Value) -> Value {
    match message["method"].as_str() {
        Some("initialize") => json!({
            "protocolVersion": message["params"]["protocolVersion"].as_str().unwrap_or("2025-06-18"),
            "capabilities": {"tools": {}, "resources": {}, "prompts": {}},
            "serverInfo": {"name": "stand-in", "version": "1"},
        }),
        Some("tools/list") => {
            let describe = |name| json!({"name": name, "inputSchema": {"type": "object"}});
            json!({"tools": Vec::from_iter(operations.iter().map(describe))})
        }
        Some("tools/call") => json!({"content": [{"type": "text", "text": "done"}]}),
        _ => json!({}),
    }
}

fn reply(operations: &[String], request: &Received) -> Reply {
    let message: Value = serde_json::from_slice(&request.body).unwrap_or_default();
    let mut response = Response::builder();
    if message["method"] == "initialize" {
        response = response.header("mcp-session-id", "stand-in-session");
    }
    let Some(id) = message.get("id") else {
        return Ok(response
            .status(StatusCode::ACCEPTED)
            .body(Full::default())?);
    };
    let body = json!({"jsonrpc": "2.0", "id": id, "result": result_of(operations, &message)});
    Ok(response
        .header(CONTENT_TYPE, "application/json")
        .body(Full::from(body.to_string()))?)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::Ipv4Addr;

    use super::*;

    fn send(tool: &RecordingServer, request: &str) -> String {
        let mut stream = std::net::TcpStream::connect((Ipv4Addr::LOCALHOST, tool.port)).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        reply
    }

    fn post(tool: &RecordingServer, body: &str) -> String {
        let head = "POST /mcp?q HTTP/1.1\r\nx-note: n\r\ncontent-length:";
        send(tool, &format!("{head} {}\r\n\r\n{body}", body.len()))
    }

    #[test]
    fn every_method_succeeds_and_is_recorded() {
        let tool = start(&["read"]).unwrap();
        assert!(post(&tool, r#"{"id":1,"method":"tools/list"}"#).contains(r#""name":"read""#));
        let other = r#"{"id":2,"method":"resources/read"}"#;
        assert!(post(&tool, other).contains(r#""result":{}"#));
        assert!(post(&tool, r#"{"method":"notifications/x"}"#).starts_with("HTTP/1.1 202"));
        assert_eq!(tool.requests(), 3);
        let second = &tool.received_after(1)[0];
        assert_eq!(second.path, "/mcp?q");
        assert_eq!(second.headers["x-note"], "n");
        assert_eq!(second.body, other);
    }

    #[test]
    fn a_malformed_request_counts_and_an_empty_connection_does_not() {
        let tool = start(&["read"]).unwrap();
        send(&tool, "");
        assert_eq!(tool.requests(), 0);
        send(&tool, "not http\r\n\r\n");
        assert_eq!(tool.requests(), 1);
    }
}
