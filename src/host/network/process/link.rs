//! Reads and writes the stream of frames between QEMU and the network process.

use std::cell::{RefCell, RefMut};
use std::io::{self, ErrorKind};

use tokio::net::UnixStream;
use tokio::sync::Notify;

use super::wire::queue::{FrameQueue, LENGTH_BYTES};

/// The size of QEMU's own buffer for a frame.
const MAX_FRAME_BYTES: usize = 68 << 10;
const READ_BYTES: usize = 256 << 10;

/// The frames for the guest, shared by all tasks.
#[derive(Default)]
pub struct Output {
    queue: RefCell<FrameQueue>,
    filled: Notify,
    drained: Notify,
}

impl Output {
    /// Whatever the caller adds is written as soon as the caller yields.
    pub fn queue(&self) -> RefMut<'_, FrameQueue> {
        self.filled.notify_one();
        self.queue.borrow_mut()
    }

    pub fn send(&self, packet: Option<Vec<u8>>) {
        if let Some(packet) = packet {
            self.queue().push_packet(&packet);
        }
    }

    /// Waits until some of the queue has been written.
    pub async fn drained(&self) {
        self.drained.notified().await;
    }

    /// Returns only if the link fails.
    pub async fn write_to(&self, link: &UnixStream) -> io::Result<()> {
        loop {
            if self.queue.borrow().pending().is_empty() {
                self.filled.notified().await;
                continue;
            }
            link.writable().await?;
            let mut queue = self.queue.borrow_mut();
            match link.try_write(queue.pending()) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                written => {
                    queue.consume(written?);
                    self.drained.notify_waiters();
                }
            }
        }
    }
}

/// Calls `receive` with each frame, until the link closes.
pub async fn read_frames(link: &UnixStream, mut receive: impl FnMut(&[u8])) -> io::Result<()> {
    let mut buffer = vec![0; READ_BYTES];
    let mut filled = 0;
    loop {
        link.readable().await?;
        match link.try_read(&mut buffer[filled..]) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
            read => filled += read?,
        }
        let mut rest = &buffer[..filled];
        while let Some((length, after)) = rest.split_first_chunk::<LENGTH_BYTES>() {
            let length = u32::from_be_bytes(*length) as usize;
            if length > MAX_FRAME_BYTES {
                return Err(io::Error::other(format!("a frame claims {length} bytes")));
            }
            let Some((frame, after)) = after.split_at_checked(length) else {
                break;
            };
            receive(frame);
            rest = after;
        }
        let unread = rest.len();
        buffer.copy_within(filled - unread..filled, 0);
        filled = unread;
        // A flood must not keep the other tasks from running.
        tokio::task::yield_now().await;
    }
}
