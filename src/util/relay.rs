//! Copies between two connections.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;

const BUFFER_BYTES: usize = 64 << 10;

/// A connection that is reset when it is dropped, unless it has ended in order. So its peer cannot
/// take a stream that was cut for a complete one.
pub struct ResetOnDrop {
    stream: TcpStream,
    has_ended: bool,
}

impl ResetOnDrop {
    pub fn new(stream: TcpStream) -> Self {
        Self {
            stream,
            has_ended: false,
        }
    }

    pub fn end_in_order(&mut self) {
        self.has_ended = true;
    }
}

impl Drop for ResetOnDrop {
    fn drop(&mut self) {
        if !self.has_ended {
            let _ = SockRef::from(&self.stream).set_linger(Some(Duration::ZERO));
        }
    }
}

impl Deref for ResetOnDrop {
    type Target = TcpStream;

    fn deref(&self) -> &TcpStream {
        &self.stream
    }
}

impl DerefMut for ResetOnDrop {
    fn deref_mut(&mut self) -> &mut TcpStream {
        &mut self.stream
    }
}

/// Returns when both directions have ended. One may end long before the other.
pub async fn copy(
    one: &mut (impl AsyncRead + AsyncWrite + Unpin),
    other: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> std::io::Result<()> {
    let copied = copy_bidirectional_with_sizes(one, other, BUFFER_BYTES, BUFFER_BYTES);
    copied.await.map(drop)
}

/// Like [`copy`], and passes a reset of one connection on to the other.
pub async fn join(mut one: ResetOnDrop, mut other: ResetOnDrop) -> std::io::Result<()> {
    copy(&mut *one, &mut *other).await?;
    one.end_in_order();
    other.end_in_order();
    Ok(())
}
