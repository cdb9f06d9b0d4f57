//! A minimal HTTP client. It must use little CPU, because it shares the cores with the servers
//! under test.

use std::time::Instant;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

pub struct Connection {
    /// When the latest reply began.
    pub first_byte: Instant,
    stream: Box<dyn Stream>,
    buffer: Vec<u8>,
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl Stream for TcpStream {}
impl Stream for TlsStream<TcpStream> {}

pub fn post(path: &str, headers: &str, body: &serde_json::Value) -> Vec<u8> {
    let body = body.to_string();
    let head = format!(
        "POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n{headers}"
    );
    format!("{head}content-length: {}\r\n\r\n{body}", body.len()).into_bytes()
}

impl Connection {
    pub async fn plain(port: u16) -> Self {
        Self::over(dial(port).await)
    }

    pub async fn tls(port: u16, tls: &TlsConnector) -> Self {
        Self::over(
            tls.connect("127.0.0.1".try_into().unwrap(), dial(port).await)
                .await
                .unwrap(),
        )
    }

    /// Sends a request, and returns the reply's status and body. The reply must have a
    /// Content-Length.
    pub async fn exchange(&mut self, request: &[u8]) -> (u16, &[u8]) {
        self.stream.write_all(request).await.unwrap();
        self.stream.flush().await.unwrap();
        self.buffer.clear();
        self.fill().await;
        self.first_byte = Instant::now();
        let start = loop {
            match self
                .buffer
                .windows(4)
                .position(|bytes| bytes == b"\r\n\r\n")
            {
                Some(end) => break end + 4,
                None => self.fill().await,
            }
        };
        let head = str::from_utf8(&self.buffer[..start]).unwrap();
        let status = head[9..12].parse().unwrap();
        let mut fields = head.lines().filter_map(|line| line.split_once(": "));
        let (_, length) = fields
            .find(|(name, _)| name.eq_ignore_ascii_case("content-length"))
            .unwrap();
        let end = start + length.parse::<usize>().unwrap();
        while self.buffer.len() < end {
            self.fill().await;
        }
        (status, &self.buffer[start..])
    }

    fn over(stream: impl Stream + 'static) -> Self {
        Self {
            first_byte: Instant::now(),
            stream: Box::new(stream),
            buffer: Vec::with_capacity(4096),
        }
    }

    async fn fill(&mut self) {
        assert!(
            self.stream.read_buf(&mut self.buffer).await.unwrap() > 0,
            "the connection closed"
        );
    }
}

async fn dial(port: u16) -> TcpStream {
    let stream = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}
