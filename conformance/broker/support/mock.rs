//! A mock of an external tool or the model API, which records the requests that it receives.

use std::io;
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::http::{Connection, header};

pub struct Mock {
    pub port: u16,
    seen: Arc<Mutex<Vec<ReceivedRequest>>>,
}

#[derive(Debug, Clone)]
pub struct ReceivedRequest {
    /// The index of the request's connection, from 0 in order of arrival.
    pub connection: usize,
    pub head: String,
    pub body: String,
}

impl Mock {
    /// `answer` writes each reply. If `answer` fails, the mock closes the connection.
    pub fn new(
        answer: impl Fn(&ReceivedRequest, &mut Connection) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::serve(None, answer)
    }

    pub fn with_tls(cert: &str, key: &rcgen::KeyPair) -> Self {
        let chain = vec![CertificateDer::from_pem_slice(cert.as_bytes()).unwrap()];
        #[expect(deprecated, reason = "ring is the provider that Lever builds")]
        let builder = ServerConfig::builder().with_no_client_auth();
        let tls = builder
            .with_single_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))
            .unwrap();
        Self::serve(Some(Arc::new(tls)), |_, out| out.answer("200 OK", "", "{}"))
    }

    fn serve(
        tls: Option<Arc<ServerConfig>>,
        answer: impl Fn(&ReceivedRequest, &mut Connection) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self {
            port: listener.local_addr().unwrap().port(),
            seen: Arc::default(),
        };
        let shared = Arc::new((answer, mock.seen.clone()));
        std::thread::spawn(move || {
            for (number, stream) in listener.incoming().flatten().enumerate() {
                let (shared, tls) = (shared.clone(), tls.clone());
                std::thread::spawn(move || -> io::Result<()> {
                    stream.set_nodelay(true)?;
                    let mut connection = match tls {
                        Some(tls) => Connection::over(StreamOwned::new(
                            ServerConnection::new(tls).unwrap(),
                            stream,
                        )),
                        None => Connection::over(stream),
                    };
                    loop {
                        let head = connection.head()?;
                        let seen = ReceivedRequest {
                            connection: number,
                            body: connection.body(&head)?,
                            head,
                        };
                        shared.1.lock().unwrap().push(seen.clone());
                        shared.0(&seen, &mut connection)?;
                    }
                });
            }
        });
        mock
    }

    pub fn always_ok() -> Self {
        Self::new(|_, out| out.answer("200 OK", "", r#"{"jsonrpc":"2.0","id":1,"result":{}}"#))
    }

    /// Starts an event stream with `data: first`, and holds it open.
    pub fn streaming() -> Self {
        Self::new(|_, out| {
            out.begin_events()?;
            out.event("data: first\n\n")
        })
    }

    pub fn seen(&self) -> Vec<ReceivedRequest> {
        self.seen.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn last(&self) -> ReceivedRequest {
        self.seen().pop().expect("nothing reached the mock")
    }
}

impl ReceivedRequest {
    pub fn header(&self, name: &str) -> Option<&str> {
        header(&self.head, name)
    }

    /// The method and the path.
    pub fn route(&self) -> &str {
        self.head.split(" HTTP/").next().unwrap()
    }
}

impl Connection {
    pub fn answer(&mut self, status: &str, headers: &str, body: &str) -> io::Result<()> {
        let head = format!("HTTP/1.1 {status}\r\ncontent-type: application/json\r\n{headers}");
        self.write(&format!(
            "{head}content-length: {}\r\n\r\n{body}",
            body.len()
        ))
    }

    pub fn begin_events(&mut self) -> io::Result<()> {
        self.write("HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
    }

    /// An empty event ends the stream.
    pub fn event(&mut self, text: &str) -> io::Result<()> {
        self.write_chunk(text.as_bytes())
    }

    pub fn write_chunk(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_bytes(&[format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())
    }
}
