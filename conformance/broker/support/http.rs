//! Hand-written HTTP/1.1, so that a test controls every byte that is sent and sees every chunk that
//! arrives.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use super::TIMEOUT;

pub trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

pub struct Connection(BufReader<Box<dyn Stream>>);

#[derive(Debug, Clone)]
pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

pub fn dial(port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    Ok(stream)
}

pub fn header<'a>(head: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = head.lines().filter_map(|line| line.split_once(": "));
    fields
        .find(|(field, _)| field.eq_ignore_ascii_case(name))
        .map(|(_, value)| value)
}

impl Connection {
    pub fn over(stream: impl Stream + 'static) -> Self {
        Self(BufReader::new(Box::new(stream)))
    }

    pub fn plain(port: u16) -> io::Result<Self> {
        dial(port).map(Self::over)
    }

    pub fn write(&mut self, text: &str) -> io::Result<()> {
        self.write_bytes(text.as_bytes())
    }

    pub fn write_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.get_mut().write_all(bytes)?;
        self.0.get_mut().flush()
    }

    /// `route` is the method and the path.
    pub fn request(&mut self, route: &str, headers: &[&str], body: &str) -> io::Result<()> {
        let headers: String = headers
            .iter()
            .map(|header| format!("{header}\r\n"))
            .collect();
        self.write(&format!(
            "{route} HTTP/1.1\r\nhost: test\r\n{headers}content-length: {}\r\n\r\n{body}",
            body.len()
        ))
    }

    pub fn exchange(&mut self, route: &str, headers: &[&str], body: &str) -> io::Result<Reply> {
        self.request(route, headers, body)?;
        self.reply()
    }

    pub fn reply(&mut self) -> io::Result<Reply> {
        let head = self.head()?;
        Ok(Reply {
            status: head[9..12].parse().unwrap(),
            body: self.body(&head)?,
            head,
        })
    }

    pub fn head(&mut self) -> io::Result<String> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head += &self.line()?;
        }
        Ok(head)
    }

    pub fn body(&mut self, head: &str) -> io::Result<String> {
        if header(head, "transfer-encoding").is_some() {
            return std::iter::from_fn(|| self.chunk().transpose()).collect();
        }
        self.exactly(header(head, "content-length").map_or(0, |length| length.parse().unwrap()))
    }

    /// Reads one chunk. Returns `None` at the clean end of a chunked body.
    pub fn chunk(&mut self) -> io::Result<Option<String>> {
        let size = usize::from_str_radix(self.line()?.trim(), 16).unwrap();
        let chunk = self.exactly(size)?;
        self.line()?;
        Ok((size > 0).then_some(chunk))
    }

    /// Waits for the peer to break the connection. Fails if the peer sends more data, or stays
    /// idle.
    #[track_caller]
    pub fn assert_broken(&mut self) {
        let error = self.line().expect_err("the stream went on");
        assert!(
            !matches!(
                error.kind(),
                io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut
            ),
            "it stayed open"
        );
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        if self.0.read_line(&mut line)? == 0 {
            Err(io::ErrorKind::UnexpectedEof.into())
        } else {
            Ok(line)
        }
    }

    fn exactly(&mut self, size: usize) -> io::Result<String> {
        let mut bytes = vec![0; size];
        self.0.read_exact(&mut bytes)?;
        Ok(String::from_utf8(bytes).expect("the body is not text"))
    }
}

impl Reply {
    /// The JSON of a 200 reply; null if it has no body.
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        if self.body.is_empty() {
            Value::Null
        } else {
            serde_json::from_str(&self.body).unwrap()
        }
    }

    #[track_caller]
    pub fn field(&self, name: &str) -> String {
        self.ok()[name].as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn refused(&self, status: u16, reason: &str) {
        let body: Value = serde_json::from_str(&self.body).unwrap_or_default();
        assert_eq!(
            (self.status, body["reason"].as_str()),
            (status, Some(reason)),
            "{}",
            self.body
        );
        assert!(
            body["message"]
                .as_str()
                .is_some_and(|message| message.contains(' ')),
            "{}",
            self.body
        );
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        header(&self.head, name)
    }
}
