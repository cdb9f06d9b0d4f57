//! A stand-in for an MCP tool, which answers every request with a success and records it.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

pub struct StandInTool {
    pub port: u16,
    state: Arc<State>,
}

/// One request. Bytes that are not valid HTTP are recorded as a request with every field empty.
#[derive(Debug, Clone, Default)]
pub struct Received {
    /// The path, with its query.
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

struct State {
    operations: Vec<String>,
    received: Mutex<Vec<Received>>,
}

impl StandInTool {
    /// Serves on a free loopback port, on a new thread, until the process ends. Call this only
    /// after entering the seal, which needs a process with one thread.
    ///
    /// `operations` are what `tools/list` names. A call to any other operation succeeds too, so
    /// that every refusal is the broker's.
    pub fn start(operations: &[impl AsRef<str>]) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .build()?;
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
        let state = Arc::new(State {
            operations: operations.iter().map(|op| op.as_ref().to_owned()).collect(),
            received: Mutex::default(),
        });
        let tool = Self {
            port: listener.local_addr()?.port(),
            state: state.clone(),
        };
        std::thread::spawn(move || runtime.block_on(accept_forever(listener, state)));
        Ok(tool)
    }

    /// How many requests have arrived.
    pub fn requests(&self) -> u64 {
        self.state.received().len() as u64
    }

    /// The requests that arrived after the first `count`, oldest first.
    pub fn received_after(&self, count: u64) -> Vec<Received> {
        let received = self.state.received();
        received.iter().skip(count as usize).cloned().collect()
    }
}

impl State {
    fn received(&self) -> MutexGuard<'_, Vec<Received>> {
        self.received.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn result_of(&self, message: &Value) -> Value {
        match message["method"].as_str() {
            Some("initialize") => json!({
                "protocolVersion": message["params"]["protocolVersion"].as_str().unwrap_or("2025-06-18"),
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "stand-in", "version": "1"},
            }),
            Some("tools/list") => {
                let describe = |name| json!({"name": name, "inputSchema": {"type": "object"}});
                json!({"tools": Vec::from_iter(self.operations.iter().map(describe))})
            }
            Some("tools/call") => json!({"content": [{"type": "text", "text": "done"}]}),
            _ => json!({}),
        }
    }
}

async fn accept_forever(listener: TcpListener, state: Arc<State>) {
    loop {
        if let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve_one_request(stream, state.clone()));
        }
    }
}

async fn serve_one_request(stream: TcpStream, state: Arc<State>) -> Result<()> {
    // Record at the first byte. A refusal passes only if nothing arrived here, so a request that
    // hyper cannot parse must count too.
    if stream.peek(&mut [0]).await? == 0 {
        return Ok(());
    }
    let index = {
        let mut received = state.received();
        received.push(Received::default());
        received.len() - 1
    };
    let service = service_fn(|request| reply(request, &state, index));
    http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service)
        .await?;
    Ok(())
}

async fn reply(
    request: Request<Incoming>,
    state: &State,
    index: usize,
) -> Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let message: Value = serde_json::from_slice(&body).unwrap_or_default();
    state.received()[index] = Received {
        path: head.uri.to_string(),
        headers: head.headers,
        body,
    };
    let response = Response::builder();
    let Some(id) = message.get("id") else {
        return Ok(response
            .status(StatusCode::ACCEPTED)
            .body(Full::default())?);
    };
    let body = json!({"jsonrpc": "2.0", "id": id, "result": state.result_of(&message)});
    Ok(response
        .header(CONTENT_TYPE, "application/json")
        .body(Full::from(body.to_string()))?)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    fn send(tool: &StandInTool, request: &str) -> String {
        let mut stream = std::net::TcpStream::connect((Ipv4Addr::LOCALHOST, tool.port)).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        reply
    }

    fn post(tool: &StandInTool, body: &str) -> String {
        let head = "POST /mcp?q HTTP/1.1\r\nx-note: n\r\ncontent-length:";
        send(tool, &format!("{head} {}\r\n\r\n{body}", body.len()))
    }

    #[test]
    fn every_method_succeeds_and_is_recorded() {
        let tool = StandInTool::start(&["read"]).unwrap();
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
        let tool = StandInTool::start(&["read"]).unwrap();
        send(&tool, "");
        assert_eq!(tool.requests(), 0);
        send(&tool, "not http\r\n\r\n");
        assert_eq!(tool.requests(), 1);
    }
}
