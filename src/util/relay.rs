//! Copies between two connections.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::net::TcpStream;

/// Most connections carry little, so a direction gets the large buffer only once it fills the small one.
const SMALL_BUFFER_BYTES: usize = 1 << 10;
const LARGE_BUFFER_BYTES: usize = 64 << 10;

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
    let ((from_one, to_one), (from_other, to_other)) = (split(one), split(other));
    let copied = tokio::try_join!(forward(from_one, to_other), forward(from_other, to_one));
    copied.map(drop)
}

async fn forward(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) -> std::io::Result<()> {
    let mut buffer = Vec::with_capacity(SMALL_BUFFER_BYTES);
    while let length @ 1.. = from.read_buf(&mut buffer).await? {
        to.write_all(&buffer).await?;
        to.flush().await?;
        buffer.clear();
        if length >= SMALL_BUFFER_BYTES {
            buffer.reserve(LARGE_BUFFER_BYTES);
        }
    }
    to.shutdown().await
}

/// Like [`copy`], and passes a reset of one connection on to the other.
pub async fn join(mut one: ResetOnDrop, mut other: ResetOnDrop) -> std::io::Result<()> {
    copy(&mut *one, &mut *other).await?;
    one.end_in_order();
    other.end_in_order();
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::io::duplex;

    use super::*;

    #[tokio::test]
    async fn every_byte_arrives_and_a_reply_may_follow_the_end_of_the_request() {
        for length in [0, 1, SMALL_BUFFER_BYTES, 3 * LARGE_BUFFER_BYTES + 1] {
            let ((mut client, mut one), (mut other, mut server)) = (duplex(5000), duplex(3000));
            let request = Vec::from_iter((0..length).map(|index| (index % 251) as u8));
            let ask = async {
                let mut reply = Vec::new();
                client.write_all(&request).await?;
                client.shutdown().await?;
                client.read_to_end(&mut reply).await.map(|_| reply)
            };
            let echo = async {
                let mut seen = Vec::new();
                server.read_to_end(&mut seen).await?;
                server.write_all(&seen).await?;
                server.shutdown().await
            };
            let (reply, ..) = tokio::try_join!(ask, echo, copy(&mut one, &mut other)).unwrap();
            assert!(reply == request, "{length}");
        }
    }
}
