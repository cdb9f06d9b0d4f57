//! A mock of the model API, which records requests and replies with the credentials that it saw.

use std::fmt;
use std::io::Write;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, LOCATION};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};

use super::stand_in_tool::Received;
use crate::protocol::token;

const CREDENTIAL_HEADERS: [&str; 4] = [
    "x-api-key",
    "authorization",
    "proxy-authorization",
    "cookie",
];
/// More than the broker can pass on, so that the mock never refuses a request.
const MAX_HEADERS: usize = 1024;

pub struct ModelApi {
    pub port: u16,
    state: Arc<State>,
}

struct State {
    key: String,
    received: Mutex<Vec<Received>>,
}

/// The credentials in one request. Scenarios match on the wording.
#[derive(Debug, PartialEq, Eq)]
enum Credentials {
    None,
    OnlyHostKey,
    /// Something that the broker should have removed, with or without the host's key.
    FromClient,
}

impl ModelApi {
    /// Serves on a new thread until the process ends. Call this only after entering the seal,
    /// which needs a process with one thread.
    pub fn start(key: &str) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .build()?;
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
        let state = Arc::new(State {
            key: key.to_owned(),
            received: Mutex::default(),
        });
        let api = Self {
            port: listener.local_addr()?.port(),
            state: state.clone(),
        };
        std::thread::spawn(move || runtime.block_on(accept_forever(listener, state)));
        Ok(api)
    }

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
}

async fn accept_forever(listener: TcpListener, state: Arc<State>) {
    loop {
        if let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve_one_request(stream, state.clone()));
        }
    }
}

async fn serve_one_request(stream: TcpStream, state: Arc<State>) -> Result<()> {
    // Count at the first byte. A refusal passes only if nothing arrived here, so a request that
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
        .max_headers(MAX_HEADERS)
        .serve_connection(TokioIo::new(stream), service)
        .await?;
    Ok(())
}

/// The reply repeats the key in a header, as a careless upstream might. The broker must remove it.
/// A request's query can ask for a more careless reply: see the match below.
async fn reply(
    request: Request<Incoming>,
    state: &State,
    index: usize,
) -> Result<Response<Full<Bytes>>> {
    let key = &state.key;
    let (head, body) = request.into_parts();
    let credentials = Credentials::in_headers(&head.headers, key);
    let body = body.collect().await?.to_bytes();
    state.received()[index] = Received {
        path: head.uri.to_string(),
        headers: head.headers,
        body,
    };
    let usual = serde_json::json!({"mock_saw": credentials.to_string()}).to_string();
    let quote = format!(
        r#"{{"plain":"{key}","json":"{}","percent":"{}"}}"#,
        key.replace('-', r"\u002d"),
        key.replace('-', "%2D")
    );
    let response = Response::builder()
        .header(CONTENT_TYPE, "application/json")
        .header("x-echo", key);
    let (response, body) = match head.uri.query().unwrap_or_default() {
        "mock=quote-key" => (response, quote.into_bytes()),
        "mock=quote-key-in-error" => (
            response.status(StatusCode::UNAUTHORIZED),
            quote.into_bytes(),
        ),
        "mock=quote-key-in-gzip" => {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
            encoder.write_all(quote.as_bytes())?;
            (response.header(CONTENT_ENCODING, "gzip"), encoder.finish()?)
        }
        "mock=unknown-encoding" => (response.header(CONTENT_ENCODING, "br"), usual.into_bytes()),
        "mock=redirect" => {
            let response = response.status(StatusCode::TEMPORARY_REDIRECT);
            (
                response.header(LOCATION, head.uri.path()),
                usual.into_bytes(),
            )
        }
        _ => (response, usual.into_bytes()),
    };
    Ok(response.body(Full::from(body))?)
}

impl Credentials {
    fn in_headers(headers: &HeaderMap, key: &str) -> Self {
        let mut found = Self::None;
        for (name, value) in headers {
            let value = String::from_utf8_lossy(value.as_bytes());
            if name == "x-api-key" && value == key {
                found = Self::OnlyHostKey;
            } else if CREDENTIAL_HEADERS.contains(&name.as_str()) || value.contains(token::PREFIX) {
                return Self::FromClient;
            }
        }
        found
    }
}

impl fmt::Display for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "no key",
            Self::OnlyHostKey => "the host's key alone",
            Self::FromClient => "a credential of the client's",
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    fn send(api: &ModelApi, request: &str) -> String {
        let mut stream = std::net::TcpStream::connect((Ipv4Addr::LOCALHOST, api.port)).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        reply
    }

    fn post(api: &ModelApi, headers: &str) -> String {
        let head = format!("POST /v1/messages HTTP/1.1\r\n{headers}\r\ncontent-length: 2");
        send(api, &format!("{head}\r\n\r\n{{}}"))
    }

    #[test]
    fn any_second_credential_is_reported() {
        let api = ModelApi::start("k").unwrap();
        let reply = post(&api, "X-Api-Key: k\r\naccept: */*");
        assert!(reply.contains("\r\nx-echo: k\r\n"), "{reply}");
        assert!(reply.ends_with(r#"{"mock_saw":"the host's key alone"}"#));
        assert!(post(&api, "accept: */*").contains("no key"));
        for stray in ["x-api-key: j", "authorization: x", "x-note: eyJwIjoiAA"] {
            let reply = post(&api, &format!("x-api-key: k\r\n{stray}"));
            assert!(reply.contains("a credential of the client's"), "{reply}");
        }
        assert_eq!(api.requests(), 5);
    }

    #[test]
    fn a_malformed_request_counts_and_an_empty_connection_does_not() {
        let api = ModelApi::start("k").unwrap();
        send(&api, "");
        assert_eq!(api.requests(), 0);
        send(&api, "not http\r\n\r\n");
        assert_eq!(api.requests(), 1);
    }
}
