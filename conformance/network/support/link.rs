//! QEMU's end of the link: each frame follows its length, as four big-endian bytes.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};

use super::frames::{self, Packet};
use super::{ALIAS, LIMIT, QUIET};

pub struct Link {
    pub sender: Sender,
    pub received: Receiver<Vec<u8>>,
}

/// Several threads can send through this without mixing their frames.
#[derive(Clone)]
pub struct Sender(Arc<Mutex<UnixStream>>);

impl Sender {
    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        self.send_bytes(&with_length(frame))
    }

    pub fn send_bytes(&self, bytes: &[u8]) -> io::Result<()> {
        self.0.lock().unwrap().write_all(bytes)
    }

    pub fn close(&self) {
        self.0.lock().unwrap().shutdown(Shutdown::Both).unwrap();
    }
}

impl Link {
    pub fn new(stream: UnixStream) -> Self {
        stream.set_write_timeout(Some(LIMIT)).unwrap();
        let mut reader = BufReader::new(stream.try_clone().unwrap());
        // The channel is bounded, so that a test that stops receiving also stops reading the link.
        let (deliver, received) = mpsc::sync_channel(256);
        std::thread::spawn(move || {
            while read_frame(&mut reader).is_ok_and(|frame| deliver.send(frame).is_ok()) {}
        });
        Self {
            sender: Sender(Arc::new(Mutex::new(stream))),
            received,
        }
    }

    pub fn send(&self, frame: &[u8]) {
        self.sender.send(frame).unwrap();
    }

    /// Skips frames until `pick` accepts one.
    #[track_caller]
    pub fn wait_for_frame<T>(&self, mut pick: impl FnMut(&[u8]) -> Option<T>) -> T {
        loop {
            let frame = self.received.recv_timeout(LIMIT).expect("no such frame");
            if let Some(picked) = pick(&frame) {
                return picked;
            }
        }
    }

    #[track_caller]
    pub fn wait_for(&self, is_wanted: impl Fn(&Packet) -> bool) -> Packet {
        self.wait_for_frame(|frame| Packet::parse(frame).filter(&is_wanted))
    }

    /// Returns once the process has handled every frame that was sent before, with the packets that
    /// it sent meanwhile. The process handles frames in order, so an ARP request marks that point.
    #[track_caller]
    pub fn sync(&self) -> Vec<Packet> {
        self.send(&frames::arp_request(ALIAS[0]));
        let mut packets = Vec::new();
        self.wait_for_frame(|frame| {
            packets.extend(Packet::parse(frame));
            frames::arp_reply(frame)
        });
        packets.retain(|packet| !packet.is_router_advertisement());
        packets
    }

    /// As [`Link::sync`], but also waits for late answers.
    #[track_caller]
    pub fn answers(&self) -> Vec<Packet> {
        let mut packets = self.sync();
        std::thread::sleep(QUIET);
        packets.extend(self.sync());
        packets
    }
}

pub fn with_length(frame: &[u8]) -> Vec<u8> {
    [&u32::try_from(frame.len()).unwrap().to_be_bytes(), frame].concat()
}

fn read_frame(reader: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    reader.read_exact(&mut length)?;
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    reader.read_exact(&mut frame)?;
    Ok(frame)
}
