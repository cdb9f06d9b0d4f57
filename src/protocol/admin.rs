//! Sends one request to the broker's admin port. `lever` and the reference tool both use this.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::client::conn::http1;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use super::http::{self, Body};

/// Any program could be listening on the port, so the size of a reply is limited.
const MAX_REPLY: usize = 16 << 20;

pub struct AdminRequest<'a> {
    pub method: Method,
    pub path: &'a str,
    /// The admin token, for the routes that need it.
    pub token: Option<&'a str>,
    pub body: String,
}

pub struct AdminReply {
    pub status: u16,
    /// A longer body is truncated to [`MAX_REPLY`] bytes.
    pub body: Vec<u8>,
}

impl AdminRequest<'_> {
    /// Sends the request on a new connection. `timeout` covers the whole exchange.
    pub async fn send(self, address: SocketAddr, timeout: Duration) -> io::Result<AdminReply> {
        let request = self.build(address)?;
        tokio::time::timeout(timeout, exchange(address, request)).await?
    }

    fn build(self, address: SocketAddr) -> io::Result<Request<Body>> {
        let mut request = Request::builder()
            .method(self.method)
            .uri(self.path)
            .header(header::HOST, address.to_string())
            .header(header::CONNECTION, "close");
        // Leave out a token that is not a valid header value. The broker then refuses the request
        // with a message that names the token's file.
        if let Some(token) = self.token
            && let Ok(value) = HeaderValue::from_str(&format!("Bearer {token}"))
        {
            request = request.header(header::AUTHORIZATION, value);
        }
        request
            .body(http::full(self.body))
            .map_err(io::Error::other)
    }
}

async fn exchange(address: SocketAddr, request: Request<Body>) -> io::Result<AdminReply> {
    let stream = TokioIo::new(TcpStream::connect(address).await?);
    let (mut sender, connection) = http1::handshake(stream).await.map_err(no_reply)?;
    // hyper closes the connection and ends this task when the request or its reply is dropped.
    tokio::spawn(connection);
    let response = sender.send_request(request).await.map_err(no_reply)?;

    let (head, mut incoming) = response.into_parts();
    let mut body = Vec::new();
    while body.len() < MAX_REPLY
        && let Some(frame) = incoming.frame().await
    {
        body.extend(frame.map_err(no_reply)?.into_data().unwrap_or_default());
    }
    body.truncate(MAX_REPLY);
    Ok(AdminReply {
        status: head.status.as_u16(),
        body,
    })
}

fn no_reply(error: hyper::Error) -> io::Error {
    io::Error::other(format!(
        "the connection closed without an HTTP reply: {error}"
    ))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Read, Write};
    use std::net::TcpListener;

    use super::*;
    use crate::util::block_on;

    /// Sends a request to a server that writes `reply`, and then waits for the client to close.
    fn ask(reply: Vec<u8>, timeout: Duration) -> io::Result<AdminReply> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept()?;
            BufReader::new(&stream).read_line(&mut String::new())?;
            stream.write_all(&reply)?;
            stream.read_to_end(&mut Vec::new())
        });
        let request = AdminRequest {
            method: Method::GET,
            path: "/epoch",
            token: Some("not\na header"),
            body: String::new(),
        };
        block_on(async { Ok(request.send(address, timeout).await) }).unwrap()
    }

    const LONG: Duration = Duration::from_secs(60);

    #[test]
    fn a_silent_server_times_out() {
        let error = ask(Vec::new(), Duration::from_millis(50)).err().unwrap();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    }

    #[test]
    fn a_reply_that_is_not_http_is_an_error() {
        assert!(ask(b"SSH-2.0-OpenSSH\r\n".to_vec(), LONG).is_err());
    }

    #[test]
    fn an_endless_reply_is_truncated() {
        let reply = format!("HTTP/1.1 200 OK\r\n\r\n{}", "x".repeat(2 * MAX_REPLY));
        assert_eq!(ask(reply.into(), LONG).unwrap().body.len(), MAX_REPLY);
    }

    /// The broker asks its own admin port for a ticket this way when it starts a worker.
    #[test]
    fn a_request_can_block_on_another_runtimes_blocking_thread() {
        let send = || ask(b"HTTP/1.1 204 No Content\r\n\r\n".to_vec(), LONG);
        let reply = block_on(async { Ok(tokio::task::spawn_blocking(send).await??) });
        assert_eq!(reply.unwrap().status, 204);
    }
}
