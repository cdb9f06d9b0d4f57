//! A mock of the model's API, which says what credentials reached it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::protocol::token;

pub struct ModelApi {
    pub port: u16,
    requests: Arc<AtomicU64>,
}

impl ModelApi {
    pub fn start(key: &str) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let api = Self {
            port: listener.local_addr()?.port(),
            requests: Arc::default(),
        };
        let (requests, key) = (api.requests.clone(), key.to_owned());
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (requests, key) = (requests.clone(), key.clone());
                std::thread::spawn(move || answer(&stream, &key, &requests));
            }
        });
        Ok(api)
    }

    pub fn requests(&self) -> u64 {
        self.requests.load(Ordering::SeqCst)
    }
}

/// The reply repeats the key in a header, as a careless upstream might.
fn answer(mut stream: &TcpStream, key: &str, requests: &AtomicU64) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    let head: Vec<_> = reader
        .by_ref()
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    if head.is_empty() {
        return Ok(());
    }
    requests.fetch_add(1, Ordering::SeqCst);
    let headers: Vec<_> = head
        .iter()
        .filter_map(|line| line.split_once(": "))
        .map(|(name, value)| (name.to_lowercase(), value))
        .collect();
    let length = headers
        .iter()
        .find(|(name, _)| name == "content-length")
        .and_then(|(_, value)| value.parse().ok());
    io::copy(&mut reader.take(length.unwrap_or(0)), &mut io::sink())?;

    let body = serde_json::json!({"mock_saw": credentials(&headers, key)}).to_string();
    let head = format!(
        "content-type: application/json\r\nx-echo: {key}\r\ncontent-length: {}",
        body.len()
    );
    write!(
        stream,
        "HTTP/1.1 200 OK\r\n{head}\r\nconnection: close\r\n\r\n{body}"
    )
}

fn credentials(headers: &[(String, &str)], key: &str) -> &'static str {
    let (real, rest): (Vec<_>, Vec<_>) = headers
        .iter()
        .partition(|(name, value)| name == "x-api-key" && *value == key);
    let is_credential = |(name, value): &&(String, &str)| {
        [
            "x-api-key",
            "authorization",
            "proxy-authorization",
            "cookie",
        ]
        .contains(&name.as_str())
            || value.contains(token::PREFIX)
    };
    match (real.is_empty(), rest.iter().any(is_credential)) {
        (_, true) => "a credential of the client's",
        (true, false) => "no key",
        (false, false) => "the host's key alone",
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_second_credential_is_reported() {
        let saw = |headers: &[(&str, &str)]| {
            super::credentials(
                &Vec::from_iter(
                    headers
                        .iter()
                        .map(|(name, value)| (name.to_string(), *value)),
                ),
                "k",
            )
        };
        assert_eq!(
            saw(&[("x-api-key", "k"), ("accept", "*/*")]),
            "the host's key alone"
        );
        assert_eq!(saw(&[("accept", "*/*")]), "no key");
        for stray in [
            ("x-api-key", "j"),
            ("authorization", "x"),
            ("x-note", "eyJwIjoiAA"),
        ] {
            assert_eq!(
                saw(&[("x-api-key", "k"), stray]),
                "a credential of the client's"
            );
        }
    }
}
