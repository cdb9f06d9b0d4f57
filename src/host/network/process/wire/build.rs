//! Builds the IP packets that go to the guest, other than those of an open TCP connection.

use std::net::{IpAddr, SocketAddr};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    Icmpv4Packet, Icmpv6Packet, IpProtocol, IpRepr, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber,
    UDP_HEADER_LEN, UdpPacket, UdpRepr,
};

use super::parse::Packet;
use super::{GATEWAY_V4, GATEWAY_V6, MTU};

/// Neighbour discovery is valid only with this hop limit.
const HOP_LIMIT: u8 = 255;
/// Enough of a packet for its sender to recognise it in an ICMP error.
const QUOTED_BYTES: usize = 96;
const LONGEST_IP_HEADER: usize = 40;

/// Why a destination cannot be reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unreachable {
    Network,
    Host,
    Port,
    Prohibited,
}

/// The start of a packet, kept in case an ICMP error has to be sent about it later.
pub struct Quote {
    sender: IpAddr,
    bytes: Vec<u8>,
}

impl Quote {
    pub fn of(packet: &Packet) -> Self {
        Self {
            sender: packet.source.ip(),
            bytes: packet.bytes[..packet.bytes.len().min(QUOTED_BYTES)].to_vec(),
        }
    }

    pub fn unreachable(&self, why: Unreachable) -> Vec<u8> {
        let (code_v4, code_v6) = match why {
            Unreachable::Network => (0, 0),
            Unreachable::Host => (1, 3),
            Unreachable::Port => (3, 4),
            Unreachable::Prohibited => (10, 1),
        };
        let (gateway, kind, code) = match self.sender {
            IpAddr::V4(_) => (GATEWAY_V4.into(), 3, code_v4),
            IpAddr::V6(_) => (GATEWAY_V6.into(), 1, code_v6),
        };
        let message = [&[kind, code, 0, 0, 0, 0, 0, 0], &self.bytes[..]].concat();
        icmp(gateway, self.sender, &message)
    }
}

/// Returns `None` if the data is too long for the link.
pub fn udp(from: SocketAddr, to: SocketAddr, data: &[u8]) -> Option<Vec<u8>> {
    let length = UDP_HEADER_LEN + data.len();
    if LONGEST_IP_HEADER + length > MTU {
        return None;
    }
    let header = UdpRepr {
        src_port: from.port(),
        dst_port: to.port(),
    };
    Some(ip(from.ip(), to.ip(), IpProtocol::Udp, length, |bytes| {
        header.emit(
            &mut UdpPacket::new_unchecked(bytes),
            &from.ip().into(),
            &to.ip().into(),
            data.len(),
            |payload| payload.copy_from_slice(data),
            &ChecksumCapabilities::default(),
        );
    }))
}

/// The host's kernel chose the identifier in `reply`. This puts the guest's own back, which is the
/// port of `to`.
pub fn echo_reply(from: IpAddr, to: SocketAddr, reply: &[u8]) -> Option<Vec<u8>> {
    if LONGEST_IP_HEADER + reply.len() > MTU {
        return None;
    }
    let message = [reply.get(..4)?, &to.port().to_be_bytes(), reply.get(6..)?].concat();
    Some(icmp(from, to.ip(), &message))
}

/// The answer to a segment that belongs to no connection. A reset itself gets no answer.
pub fn reset(packet: &Packet) -> Option<Vec<u8>> {
    let segment = TcpPacket::new_checked(packet.payload).ok()?;
    if segment.rst() {
        return None;
    }
    let (seq_number, ack_number) = if segment.ack() {
        (segment.ack_number(), None)
    } else {
        (
            TcpSeqNumber(0),
            Some(segment.seq_number() + segment.segment_len()),
        )
    };
    let reset = TcpRepr {
        src_port: packet.destination.port(),
        dst_port: packet.source.port(),
        control: TcpControl::Rst,
        seq_number,
        ack_number,
        window_len: 0,
        window_scale: None,
        max_seg_size: None,
        sack_permitted: false,
        sack_ranges: [None; 3],
        timestamp: None,
        payload: &[],
    };
    let (from, to) = (packet.destination.ip(), packet.source.ip());
    Some(ip(from, to, IpProtocol::Tcp, reset.buffer_len(), |bytes| {
        reset.emit(
            &mut TcpPacket::new_unchecked(bytes),
            &from.into(),
            &to.into(),
            &ChecksumCapabilities::default(),
        );
    }))
}

/// Wraps an ICMP or ICMPv6 message, and fills in its checksum.
pub fn icmp(from: IpAddr, to: IpAddr, message: &[u8]) -> Vec<u8> {
    let protocol = match from {
        IpAddr::V4(_) => IpProtocol::Icmp,
        IpAddr::V6(_) => IpProtocol::Icmpv6,
    };
    ip(from, to, protocol, message.len(), |bytes| {
        bytes.copy_from_slice(message);
        match (from, to) {
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                Icmpv6Packet::new_unchecked(bytes).fill_checksum(&from, &to);
            }
            _ => Icmpv4Packet::new_unchecked(bytes).fill_checksum(),
        }
    })
}

fn ip(
    from: IpAddr,
    to: IpAddr,
    protocol: IpProtocol,
    length: usize,
    fill: impl FnOnce(&mut [u8]),
) -> Vec<u8> {
    let header = IpRepr::new(from.into(), to.into(), protocol, length, HOP_LIMIT);
    let mut packet = vec![0; header.buffer_len()];
    header.emit(&mut packet[..], &ChecksumCapabilities::default());
    fill(&mut packet[header.header_len()..]);
    packet
}
