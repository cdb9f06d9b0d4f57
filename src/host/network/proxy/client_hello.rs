//! Finds the server name in the first bytes of a TLS connection. This does no I/O.

use rustls::server::Acceptor;

use crate::policy::names::HostName;

/// A hello may come in many records. Real ones have a few KiB in all.
pub const MAX_BYTES: usize = 32 << 10;
/// A fatal `access_denied` alert, which a client shows in its error.
pub const ACCESS_DENIED: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

#[derive(Default)]
pub struct HelloReader {
    acceptor: Acceptor,
    bytes_read: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Progress {
    NeedsMore,
    Names(HostName),
    /// The bytes are not a TLS hello, or it names no server.
    NoName,
}

impl HelloReader {
    /// Takes the next bytes of the connection. Call this only while it returns `NeedsMore`.
    pub fn read(&mut self, mut bytes: &[u8]) -> Progress {
        while !bytes.is_empty() {
            match self.acceptor.read_tls(&mut bytes) {
                Ok(length @ 1..) if self.bytes_read < MAX_BYTES => self.bytes_read += length,
                _ => return Progress::NoName,
            }
            match self.acceptor.accept() {
                Ok(None) => {}
                Ok(Some(accepted)) => {
                    let hello = accepted.client_hello();
                    let name = hello.server_name().and_then(|name| name.parse().ok());
                    return name.map_or(Progress::NoName, Progress::Names);
                }
                Err(_) => return Progress::NoName,
            }
        }
        Progress::NeedsMore
    }
}
