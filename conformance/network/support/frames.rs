//! Builds and reads frames byte by byte, so that the tests share no parser with the process.

use std::net::{IpAddr, SocketAddr};

use super::{GUEST, same_family};

pub const GUEST_MAC: [u8; 6] = [0x52, 0x54, 0, 0x12, 0x34, 0x56];
pub const GATEWAY_MAC: [u8; 6] = [0x52, 0x55, 0x0a, 0, 2, 2];
pub const MTU: usize = 65520;

pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMP6: u8 = 58;

pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

const IPV4: [u8; 2] = [0x08, 0];
const ARP: [u8; 2] = [0x08, 0x06];
const IPV6: [u8; 2] = [0x86, 0xdd];

/// An IP packet with no options or extension headers.
#[derive(Debug, Clone)]
pub struct Packet {
    pub from: IpAddr,
    pub to: IpAddr,
    pub protocol: u8,
    pub body: Vec<u8>,
}

impl Packet {
    /// Fills in the checksum, which is at `checksum_at` in the body.
    fn summed(from: IpAddr, to: IpAddr, protocol: u8, body: Vec<u8>, checksum_at: usize) -> Self {
        let mut packet = Self {
            from,
            to,
            protocol,
            body,
        };
        let sum = match packet.body_checksum() {
            [0, 0] => [0xff; 2],
            sum => sum,
        };
        packet.body[checksum_at..][..2].copy_from_slice(&sum);
        packet
    }

    pub fn tcp(from: SocketAddr, to: SocketAddr, flags: u8, sequence: u32, ack: u32) -> Self {
        let numbers = [sequence, ack].map(u32::to_be_bytes).concat();
        let rest = vec![5 << 4, flags, 0xff, 0xff, 0, 0, 0, 0];
        let body = [ports(from, to), numbers, rest].concat();
        Self::summed(from.ip(), to.ip(), TCP, body, 16)
    }

    pub fn syn(from: SocketAddr, to: SocketAddr) -> Self {
        Self::tcp(from, to, SYN, 1000, 0)
    }

    pub fn udp(from: SocketAddr, to: SocketAddr, data: &[u8]) -> Self {
        let body = [&ports(from, to), &be16(8 + data.len())[..], &[0, 0], data].concat();
        Self::summed(from.ip(), to.ip(), UDP, body, 6)
    }

    /// `rest` is what follows the checksum.
    pub fn icmp(from: IpAddr, to: IpAddr, kind: u8, rest: &[u8]) -> Self {
        let protocol = if to.is_ipv4() { ICMP } else { ICMP6 };
        Self::summed(from, to, protocol, [&[kind, 0, 0, 0], rest].concat(), 2)
    }

    /// `rest` is the identifier, the sequence number and the data.
    pub fn ping(to: IpAddr, rest: &[u8]) -> Self {
        let kind = if to.is_ipv4() { 8 } else { 128 };
        Self::icmp(same_family(GUEST, to), to, kind, rest)
    }

    pub fn frame(&self) -> Vec<u8> {
        self.frame_with(0)
    }

    /// The part of the body from `start` to `end`, as an IP fragment.
    pub fn fragment(&self, start: usize, end: usize) -> Vec<u8> {
        let more = usize::from(end < self.body.len());
        let mut part = self.clone();
        part.body = self.body[start..end].to_vec();
        if self.to.is_ipv4() {
            return part.frame_with((more << 13) | (start / 8));
        }
        let [high, low] = be16(start | more);
        part.behind_header(44, [0, high, low, 0, 0, 0, 7]).frame()
    }

    /// Puts an IPv6 extension header of eight bytes before the body.
    pub fn behind_header(&self, kind: u8, header: [u8; 7]) -> Self {
        Self {
            protocol: kind,
            body: [&[self.protocol][..], &header, &self.body].concat(),
            ..*self
        }
    }

    /// `fragment_field` is the IPv4 header's flags and offset.
    fn frame_with(&self, fragment_field: usize) -> Vec<u8> {
        let addresses = [octets(self.from), octets(self.to)].concat();
        let (kind, header) = if self.to.is_ipv4() {
            let mut header = [
                &[0x45, 0][..],
                &be16(20 + self.body.len()),
                &[0, 7],
                &be16(fragment_field),
                &[64, self.protocol, 0, 0],
                &addresses,
            ]
            .concat();
            let sum = checksum(&header);
            header[10..12].copy_from_slice(&sum);
            (IPV4, header)
        } else {
            let [high, low] = be16(self.body.len());
            let start = [0x60, 0, 0, 0, high, low, self.protocol, 255];
            (IPV6, [&start[..], &addresses].concat())
        };
        let mac = match self.to {
            IpAddr::V4(to) if to.is_broadcast() => vec![0xff; 6],
            IpAddr::V6(to) if to.is_multicast() => [&[0x33, 0x33], &to.octets()[12..]].concat(),
            _ => GATEWAY_MAC.to_vec(),
        };
        [&mac[..], &GUEST_MAC, &kind, &header, &self.body].concat()
    }

    /// Reads a frame from the process, and panics if a checksum is wrong. Returns `None` for ARP.
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let (kind, ip) = (array::<2>(frame, 12), &frame[14..]);
        let packet = match kind {
            ARP => return None,
            IPV4 => {
                assert_eq!(checksum(&ip[..20]), [0, 0], "wrong header checksum");
                Self {
                    from: array::<4>(ip, 12).into(),
                    to: array::<4>(ip, 16).into(),
                    protocol: ip[9],
                    body: ip[20..usize::from(u16_at(ip, 2))].to_vec(),
                }
            }
            IPV6 => Self {
                from: array::<16>(ip, 8).into(),
                to: array::<16>(ip, 24).into(),
                protocol: ip[6],
                body: ip[40..][..usize::from(u16_at(ip, 4))].to_vec(),
            },
            _ => panic!("the process sent a frame of type {kind:x?}"),
        };
        assert_eq!(packet.body_checksum(), [0, 0], "wrong checksum: {packet:?}");
        Some(packet)
    }

    fn body_checksum(&self) -> [u8; 2] {
        if self.protocol == ICMP {
            return checksum(&self.body);
        }
        let (from, to, length) = (octets(self.from), octets(self.to), be16(self.body.len()));
        checksum(&[&from[..], &to, &[0, self.protocol], &length, &self.body].concat())
    }

    pub fn source(&self) -> SocketAddr {
        (self.from, u16_at(&self.body, 0)).into()
    }

    pub fn destination(&self) -> SocketAddr {
        (self.to, u16_at(&self.body, 2)).into()
    }

    /// Whether this is TCP, with at least these flags.
    pub fn has_flags(&self, flags: u8) -> bool {
        self.protocol == TCP && self.body[13] & flags == flags
    }

    pub fn is_unreachable(&self) -> bool {
        matches!((self.protocol, self.body[0]), (ICMP, 3) | (ICMP6, 1))
    }

    pub fn is_echo_reply(&self) -> bool {
        matches!((self.protocol, self.body[0]), (ICMP, 0) | (ICMP6, 129))
    }

    pub fn is_router_advertisement(&self) -> bool {
        (self.protocol, self.body[0]) == (ICMP6, 134)
    }
}

/// The guest's end of a flow to `to`.
pub fn guest_end(to: SocketAddr, port: u16) -> SocketAddr {
    (same_family(GUEST, to.ip()), port).into()
}

pub fn arp_request(target: IpAddr) -> Vec<u8> {
    let header = [0, 1, 8, 0, 6, 4, 0, 1];
    let sender = [&GUEST_MAC[..], &octets(GUEST[0])].concat();
    let target = [&[0; 6][..], &octets(target)].concat();
    [&[0xff; 6][..], &GUEST_MAC, &ARP, &header, &sender, &target].concat()
}

/// The address that an ARP reply is about, and its MAC address.
pub fn arp_reply(frame: &[u8]) -> Option<(IpAddr, [u8; 6])> {
    let is_reply = frame[12..14] == ARP && u16_at(frame, 20) == 2;
    is_reply.then(|| (array::<4>(frame, 28).into(), array(frame, 22)))
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    }
}

pub fn array<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..][..N].try_into().unwrap()
}

pub fn be16(number: usize) -> [u8; 2] {
    u16::try_from(number).unwrap().to_be_bytes()
}

fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(array(bytes, at))
}

fn ports(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    [from.port(), to.port()].map(u16::to_be_bytes).concat()
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let word = |pair: &[u8]| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0));
    let mut sum: u64 = bytes.chunks(2).map(word).sum();
    while sum > 0xffff {
        sum = (sum >> 16) + (sum & 0xffff);
    }
    be16(!sum as usize & 0xffff)
}
