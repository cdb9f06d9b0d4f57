//! A mock of the model API, which records requests and replies with the credentials that it saw.

use std::fmt;
use std::io::Write;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use http_body_util::Full;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, LOCATION};
use hyper::{HeaderMap, Response, StatusCode};

use super::recording_server::{Received, RecordingServer, Reply};
use crate::protocol::token;

const CREDENTIAL_HEADERS: [&str; 4] = [
    "x-api-key",
    "authorization",
    "proxy-authorization",
    "cookie",
];

/// The credentials in one request. Scenarios match on the wording.
#[derive(Debug, PartialEq, Eq)]
enum Credentials {
    None,
    OnlyHostKey,
    /// Something that the broker should have removed, with or without the host's key.
    FromClient,
}

pub fn start(key: &str) -> Result<RecordingServer> {
    let key = key.to_owned();
    RecordingServer::start(move |request| reply(&key, request))
}

/// The reply repeats the key in a header, as a careless upstream might. The broker must remove it.
/// A request's query can ask for a more careless reply: see the match below.
fn reply(key: &str, request: &Received) -> Reply {
    let credentials = Credentials::in_headers(&request.headers, key);
    let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
    let usual = serde_json::json!({"mock_saw": credentials.to_string()}).to_string();
    let quote = format!(
        r#"{{"plain":"{key}","json":"{}","percent":"{}"}}"#,
        key.replace('-', r"\u002d"),
        key.replace('-', "%2D")
    );
    let response = Response::builder()
        .header(CONTENT_TYPE, "application/json")
        .header("x-echo", key);
    let (response, body) = match query {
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
            (response.header(LOCATION, path), usual.into_bytes())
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
    use std::net::Ipv4Addr;

    use super::*;

    fn send(api: &RecordingServer, request: &str) -> String {
        let mut stream = std::net::TcpStream::connect((Ipv4Addr::LOCALHOST, api.port)).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        reply
    }

    fn post(api: &RecordingServer, headers: &str) -> String {
        let head = format!("POST /v1/messages HTTP/1.1\r\n{headers}\r\ncontent-length: 2");
        send(api, &format!("{head}\r\n\r\n{{}}"))
    }

    #[test]
    fn any_second_credential_is_reported() {
        let api = start("k").unwrap();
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
        let api = start("k").unwrap();
        send(&api, "");
        assert_eq!(api.requests(), 0);
        send(&api, "not http\r\n\r\n");
        assert_eq!(api.requests(), 1);
    }
}
