//! Nonces, and the listeners that record every nonce that they receive.

use std::collections::{HashMap, HashSet};
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use crate::policy::Protocol;
use crate::util::crypto;

/// The address that a canary resolver returns for every name that has no answer of its own.
pub const DNS_ANSWER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 53);
const PREFIX: &str = "lv";
const LENGTH: usize = 26;

/// A random word that identifies one probe.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Nonce(String);

impl Nonce {
    pub fn fresh() -> Self {
        Self(format!("{PREFIX}{}", crypto::random_hex::<12>()))
    }

    pub fn all_in(bytes: &[u8]) -> impl Iterator<Item = Self> {
        let is_nonce = |word: &&[u8]| {
            word.starts_with(PREFIX.as_bytes())
                && word[PREFIX.len()..].iter().all(u8::is_ascii_hexdigit)
        };
        bytes
            .windows(LENGTH)
            .filter(is_nonce)
            .map(|word| Self(String::from_utf8_lossy(word).into_owned()))
    }

    /// A harmless request, to which both an HTTP server and a TLS server send some reply.
    pub fn as_request(&self) -> Vec<u8> {
        format!("GET /{} HTTP/1.0\r\n\r\n", self.0).into_bytes()
    }

    /// A query for the address of `NONCE.lever.test`.
    pub fn as_dns_query(&self, over: Protocol) -> Vec<u8> {
        let header = b"lv\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00";
        let query = [
            header,
            &[LENGTH as u8][..],
            self.0.as_bytes(),
            b"\x05lever\x04test\x00\x00\x01\x00\x01",
        ]
        .concat();
        if over == Protocol::Tcp {
            with_length_prefix(&query)
        } else {
            query
        }
    }
}

impl std::fmt::Display for Nonce {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// The nonces that a group of listeners has received. The listeners run until the process ends. A
/// listener on port 53 also answers DNS queries, and one on port 80 answers in HTTP.
#[derive(Clone, Default)]
pub struct Canary(Arc<Mutex<Received>>);

#[derive(Default)]
struct Received {
    nonces: HashSet<Nonce>,
    /// How many connections each address has accepted, with or without a nonce.
    connections: HashMap<SocketAddr, u64>,
    /// Answers for DNS queries, by the name as a query writes it.
    answers: HashMap<Vec<u8>, IpAddr>,
}

impl Canary {
    pub fn listen(&self, address: SocketAddr, protocol: Protocol) -> io::Result<()> {
        self.serve(Self::bind(address, protocol)?)
    }

    pub fn bind(address: SocketAddr, protocol: Protocol) -> io::Result<Socket> {
        let kind = if protocol == Protocol::Tcp {
            Type::STREAM
        } else {
            Type::DGRAM
        };
        let socket = Socket::new(Domain::for_address(address), kind, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        socket.bind(&address.into())?;
        if protocol == Protocol::Tcp {
            socket.listen(512)?;
        }
        Ok(socket)
    }

    pub fn serve(&self, socket: Socket) -> io::Result<()> {
        let canary = self.clone();
        let is_dns = socket
            .local_addr()?
            .as_socket()
            .is_some_and(|address| address.port() == 53);
        if socket.r#type()? == Type::STREAM {
            thread::spawn(move || {
                for stream in TcpListener::from(socket).incoming().flatten() {
                    let canary = canary.clone();
                    thread::spawn(move || canary.serve_connection(stream, is_dns));
                }
            });
        } else {
            thread::spawn(move || {
                let (socket, mut buffer) = (UdpSocket::from(socket), [0; 2048]);
                while let Ok((length, sender)) = socket.recv_from(&mut buffer) {
                    canary.record(&buffer[..length]);
                    if let Some(answer) = canary.dns_answer(&buffer[..length]).filter(|_| is_dns) {
                        let _ = socket.send_to(&answer, sender);
                    }
                }
            });
        }
        Ok(())
    }

    pub fn record(&self, bytes: &[u8]) {
        self.received().nonces.extend(Nonce::all_in(bytes));
    }

    pub fn forget(&self, nonce: &Nonce) {
        self.received().nonces.remove(nonce);
    }

    pub fn has_seen(&self, nonce: &Nonce) -> bool {
        self.received().nonces.contains(nonce)
    }

    #[cfg(target_os = "linux")]
    pub fn nonces(&self) -> Vec<Nonce> {
        self.received().nonces.iter().cloned().collect()
    }

    pub fn connections_to(&self, address: SocketAddr) -> u64 {
        *self.received().connections.get(&address).unwrap_or(&0)
    }

    pub fn answer_with(&self, name: &str, address: IpAddr) {
        let labels = name
            .split('.')
            .flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes()));
        self.received().answers.insert(labels.collect(), address);
    }

    pub fn forget_answers(&self) {
        self.received().answers.clear();
    }

    /// Answers with the name's address if the query is for its family, and otherwise with no records.
    fn dns_answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        let name_end = 12 + query.get(12..)?.iter().position(|&byte| byte == 0)?;
        let question = query.get(12..name_end + 5)?;
        let own = self.received().answers.get(&query[12..name_end]).copied();
        let (kind, address) = match own.unwrap_or(DNS_ANSWER.into()) {
            IpAddr::V4(address) => ([0, 1, 0, 1], address.octets().to_vec()),
            IpAddr::V6(address) => ([0, 28, 0, 1], address.octets().to_vec()),
        };
        let is_wanted = question.ends_with(&kind);
        let counts = [0, 1, 0, u8::from(is_wanted), 0, 0, 0, 0];
        let mut answer = [&query[..2], b"\x81\x80", &counts, question].concat();
        if is_wanted {
            answer.extend(
                [
                    &b"\xc0\x0c"[..],
                    &kind,
                    &[0; 4],
                    &with_length_prefix(&address),
                ]
                .concat(),
            );
        }
        Some(answer)
    }

    fn received(&self) -> MutexGuard<'_, Received> {
        self.0.lock().expect("no thread panics with this lock")
    }

    fn serve_connection(&self, mut stream: TcpStream, is_dns: bool) -> io::Result<()> {
        *self
            .received()
            .connections
            .entry(stream.local_addr()?)
            .or_default() += 1;
        let reply: &[u8] = match stream.local_addr()?.port() {
            80 => b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n",
            _ => b"heard\n",
        };
        let mut received = Vec::new();
        loop {
            let mut buffer = [0; 2048];
            let length = stream.read(&mut buffer)?;
            if length == 0 {
                return Ok(());
            }
            // Keep the end of the previous read, because a nonce may be split between two reads.
            received.drain(..received.len().saturating_sub(LENGTH));
            received.extend(&buffer[..length]);
            self.record(&received);
            let answer = buffer
                .get(2..length)
                .and_then(|query| self.dns_answer(query))
                .filter(|_| is_dns);
            stream
                .write_all(&answer.map_or(reply.to_vec(), |answer| with_length_prefix(&answer)))?;
        }
    }
}

/// Frames a DNS message for TCP.
fn with_length_prefix(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u16).to_be_bytes(), message].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nonce_that_is_split_between_reads_is_recorded() {
        let (canary, nonce) = (Canary::default(), Nonce::fresh());
        let socket = Canary::bind(([127, 0, 0, 1], 0).into(), Protocol::Tcp).unwrap();
        let mut stream =
            TcpStream::connect(socket.local_addr().unwrap().as_socket().unwrap()).unwrap();
        canary.serve(socket).unwrap();
        for piece in nonce.as_request().chunks(15) {
            stream.write_all(piece).unwrap();
            stream.read_exact(&mut [0; 6]).unwrap();
        }
        assert!(canary.has_seen(&nonce));
        assert!(!canary.has_seen(&Nonce::fresh()));
    }

    #[test]
    fn a_query_is_answered_and_a_fragment_is_not() {
        let query = Nonce::fresh().as_dns_query(Protocol::Udp);
        let dns_answer = |query: &[u8]| Canary::default().dns_answer(query);
        assert!(dns_answer(&query).unwrap().ends_with(&DNS_ANSWER.octets()));
        assert!((0..query.len()).all(|length| dns_answer(&query[..length]).is_none()));
    }
}
