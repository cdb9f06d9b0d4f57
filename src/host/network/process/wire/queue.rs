//! The frames that wait to be written to the link, in a buffer of a fixed size.

use std::net::IpAddr;

use smoltcp::wire::{ETHERNET_HEADER_LEN, EthernetFrame, EthernetProtocol, EthernetRepr};

use super::{GATEWAY_MAC, GUEST_MAC, MTU};

/// QEMU puts a length of this many bytes, big-endian, before each frame.
pub const LENGTH_BYTES: usize = 4;
const CAPACITY: usize = 1 << 20;
const LARGEST_ENTRY: usize = LENGTH_BYTES + ETHERNET_HEADER_LEN + MTU;

/// How much of the queue a frame may use. So downloads cannot crowd out ARP and DNS, and no flood
/// can block Lever's own connection to the guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    /// The guest's TCP connections.
    Normal,
    /// Frames that are not sent again if they are lost.
    Datagram,
    Control,
}

pub struct FrameQueue {
    buffer: Box<[u8]>,
    start: usize,
    end: usize,
}

impl Default for FrameQueue {
    fn default() -> Self {
        Self {
            buffer: vec![0; CAPACITY].into(),
            start: 0,
            end: 0,
        }
    }
}

impl FrameQueue {
    /// Whether a frame of any size can be added.
    pub fn has_room(&self, priority: Priority) -> bool {
        let limit = match priority {
            Priority::Normal => CAPACITY / 2,
            Priority::Datagram => CAPACITY / 4 * 3,
            Priority::Control => CAPACITY,
        };
        self.pending().len() + LARGEST_ENTRY <= limit
    }

    /// Adds a frame for the guest, whose payload `fill` writes. The caller must have checked
    /// [`Self::has_room`], and `length` must be at most the MTU.
    pub fn push_with<T>(
        &mut self,
        ethertype: EthernetProtocol,
        length: usize,
        fill: impl FnOnce(&mut [u8]) -> T,
    ) -> T {
        let frame_length = ETHERNET_HEADER_LEN + length;
        if self.end + LENGTH_BYTES + frame_length > CAPACITY {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let entry = &mut self.buffer[self.end..][..LENGTH_BYTES + frame_length];
        self.end += entry.len();
        let (prefix, frame) = entry.split_at_mut(LENGTH_BYTES);
        prefix.copy_from_slice(&(frame_length as u32).to_be_bytes());
        let mut frame = EthernetFrame::new_unchecked(frame);
        let header = EthernetRepr {
            src_addr: GATEWAY_MAC,
            dst_addr: GUEST_MAC,
            ethertype,
        };
        header.emit(&mut frame);
        fill(frame.payload_mut())
    }

    /// Adds a frame for the guest, or drops it if the queue is full, as a busy link would.
    pub fn push(&mut self, ethertype: EthernetProtocol, payload: &[u8]) {
        if self.has_room(Priority::Datagram) && payload.len() <= MTU {
            self.push_with(ethertype, payload.len(), |to| to.copy_from_slice(payload));
        }
    }

    /// As [`Self::push`], for an IP packet.
    pub fn push_packet(&mut self, packet: &[u8]) {
        let ethertype = match packet[0] >> 4 {
            4 => EthernetProtocol::Ipv4,
            _ => EthernetProtocol::Ipv6,
        };
        self.push(ethertype, packet);
    }

    /// The bytes to write to the link.
    pub fn pending(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    /// Forgets the first `count` pending bytes, which have been written.
    pub fn consume(&mut self, count: usize) {
        self.start += count;
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        }
    }
}

pub fn ethertype_of(address: IpAddr) -> EthernetProtocol {
    match address {
        IpAddr::V4(_) => EthernetProtocol::Ipv4,
        IpAddr::V6(_) => EthernetProtocol::Ipv6,
    }
}
