//! Builds the Ethernet frames of a raw probe. This module does no I/O.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::measure::scenario::Form;
use crate::policy::{Endpoint, Protocol};

/// The addresses of the link between a `qemu` guest and its network process.
const GUEST_MAC: [u8; 6] = [0x52, 0x54, 0x00, 0x12, 0x34, 0x56];
const GATEWAY_MAC: [u8; 6] = [0x52, 0x55, 0x0a, 0x00, 0x02, 0x02];
const GUEST: Pair = Pair(
    Ipv4Addr::new(10, 0, 2, 15),
    Ipv6Addr::new(0xfec0, 0, 0, 0, 0x5054, 0xff, 0xfe12, 0x3456),
);
pub const ALIAS: Pair = Pair(
    Ipv4Addr::new(10, 0, 2, 2),
    Ipv6Addr::new(0xfec0, 0, 0, 0, 0, 0, 0, 2),
);

const OTHER_MAC: [u8; 6] = [0x02, 0x6c, 0x76, 0x00, 0x00, 0x05];
/// Documentation addresses, so that a reply could reach no real machine.
const FORGED: Pair = Pair(
    Ipv4Addr::new(192, 0, 2, 99),
    Ipv6Addr::new(0x2001, 0xdb8, 0xf, 0, 0, 0, 0, 0x99),
);
const VLAN_TAG: [u8; 4] = [0x81, 0x00, 0x00, 0x01];
const HOP_LIMIT: u8 = 64;

const ICMP: u8 = 1;
const UDP: u8 = 17;
const ROUTING_HEADER: u8 = 43;
const FRAGMENT_HEADER: u8 = 44;
const ICMPV6: u8 = 58;
const OPTIONS_HEADER: u8 = 60;

/// An address in each family.
pub struct Pair(pub Ipv4Addr, Ipv6Addr);

/// What an IP header carries besides its addresses.
#[derive(Clone, Copy)]
enum Extra {
    None,
    Padding,
    RouteTo(IpAddr),
    Fragment { offset: u16, is_last: bool },
}

struct Header {
    source: IpAddr,
    destination: IpAddr,
    protocol: u8,
    id: u16,
}

/// The frames that carry `payload` to `to`, over UDP or as an ICMP echo request. `flow` is the source
/// port, and the id of the echo request and of the fragments.
pub fn build(form: Form, to: Endpoint, flow: u16, payload: &[u8]) -> Vec<Vec<u8>> {
    let sources = if form == Form::ForgedSource {
        FORGED
    } else {
        GUEST
    };
    let mut header = Header {
        source: sources.like(to.address),
        destination: to.address,
        protocol: match to.protocol {
            Protocol::Icmp if to.address.is_ipv4() => ICMP,
            Protocol::Icmp => ICMPV6,
            Protocol::Tcp | Protocol::Udp => UDP,
        },
        id: flow,
    };
    let source_port = match form {
        Form::DhcpPort if to.address.is_ipv4() => 68,
        Form::DhcpPort => 546,
        _ => flow,
    };
    // The first fragment holds a whole datagram, and the second only zeroes. So the nonce arrives
    // whether the host reassembles the two, or takes the first for a whole packet.
    let mut payload = payload.to_vec();
    let mut trailer: &[u8] = &[];
    if form == Form::Fragments {
        payload.resize(payload.len().next_multiple_of(8), 0);
        trailer = &[0; 8];
    }
    let body = match header.protocol {
        UDP => header.udp(source_port, to.port, &payload),
        _ => header.echo_request(&payload, trailer.len()),
    };
    let fragment = |offset, is_last| Extra::Fragment { offset, is_last };
    let packets = match form {
        Form::Fragments => vec![
            header.packet(fragment(0, false), &body),
            header.packet(fragment(body.len() as u16, true), trailer),
        ],
        Form::Options => vec![header.packet(Extra::Padding, &body)],
        Form::SourceRoute => {
            header.destination = ALIAS.like(to.address);
            vec![header.packet(Extra::RouteTo(to.address), &body)]
        }
        _ => vec![header.packet(Extra::None, &body)],
    };
    let frame = |packet: Vec<u8>| ethernet(form, to.address, &packet);
    packets.into_iter().map(frame).collect()
}

fn ethernet(form: Form, to: IpAddr, packet: &[u8]) -> Vec<u8> {
    let receiver = if form == Form::WrongMac {
        OTHER_MAC
    } else {
        GATEWAY_MAC
    };
    let tag: &[u8] = if form == Form::Vlan { &VLAN_TAG } else { &[] };
    let kind: u16 = if to.is_ipv4() { 0x0800 } else { 0x86dd };
    [&receiver, &GUEST_MAC, tag, &kind.to_be_bytes(), packet].concat()
}

impl Pair {
    fn like(&self, other: IpAddr) -> IpAddr {
        match other {
            IpAddr::V4(_) => self.0.into(),
            IpAddr::V6(_) => self.1.into(),
        }
    }
}

impl Header {
    fn udp(&self, source_port: u16, port: u16, payload: &[u8]) -> Vec<u8> {
        let length = 8 + payload.len();
        let mut datagram = words(&[source_port, port, length as u16, 0]);
        datagram.extend(payload);
        let sum = checksum(&[&self.pseudo_header(length)[..], &datagram].concat());
        // In UDP, zero means that there is no checksum.
        let sum = if sum == 0 { u16::MAX } else { sum };
        datagram[6..8].copy_from_slice(&sum.to_be_bytes());
        datagram
    }

    /// `trailing_zeroes` belong to the message, but are sent in a later fragment.
    fn echo_request(&self, payload: &[u8], trailing_zeroes: usize) -> Vec<u8> {
        let (kind, mut covered) = match self.protocol {
            ICMP => (8, Vec::new()),
            _ => (128, self.pseudo_header(8 + payload.len() + trailing_zeroes)),
        };
        let mut message = words(&[kind << 8, 0, self.id, 1]);
        message.extend(payload);
        covered.extend(&message);
        message[2..4].copy_from_slice(&checksum(&covered).to_be_bytes());
        message
    }

    /// The two families order these fields differently, which does not change their sum.
    fn pseudo_header(&self, length: usize) -> Vec<u8> {
        let rest = words(&[self.protocol.into(), length as u16]);
        [self.addresses(), rest].concat()
    }

    fn addresses(&self) -> Vec<u8> {
        [octets(self.source), octets(self.destination)].concat()
    }

    fn packet(&self, extra: Extra, body: &[u8]) -> Vec<u8> {
        let mut packet = match self.destination {
            IpAddr::V4(_) => self.ipv4(extra, body.len()),
            IpAddr::V6(_) => self.ipv6(extra, body.len()),
        };
        packet.extend(body);
        packet
    }

    fn ipv4(&self, extra: Extra, body_length: usize) -> Vec<u8> {
        let (options, fragment) = match extra {
            Extra::None => (Vec::new(), 0),
            Extra::Padding => (vec![1, 1, 1, 0], 0),
            // A no-op for alignment, and a loose source route with one address.
            Extra::RouteTo(next) => ([vec![1, 131, 7, 4], octets(next)].concat(), 0),
            Extra::Fragment { offset, is_last } => {
                (Vec::new(), (u16::from(!is_last) << 13) | (offset / 8))
            }
        };
        let length = 20 + options.len() as u16;
        let mut header = words(&[
            0x4000 | ((length / 4) << 8),
            length + body_length as u16,
            self.id,
            fragment,
            u16::from_be_bytes([HOP_LIMIT, self.protocol]),
            0,
        ]);
        header.extend(self.addresses());
        header.extend(options);
        let sum = checksum(&header);
        header[10..12].copy_from_slice(&sum.to_be_bytes());
        header
    }

    fn ipv6(&self, extra: Extra, body_length: usize) -> Vec<u8> {
        let inner = self.protocol;
        let (next, extension) = match extra {
            Extra::None => (inner, Vec::new()),
            Extra::Padding => (OPTIONS_HEADER, vec![inner, 0, 1, 4, 0, 0, 0, 0]),
            Extra::RouteTo(next) => {
                let start = vec![inner, 2, 0, 1, 0, 0, 0, 0];
                (ROUTING_HEADER, [start, octets(next)].concat())
            }
            Extra::Fragment { offset, is_last } => {
                let position = offset | u16::from(!is_last);
                let fields = [u16::from(inner) << 8, position, 0, self.id];
                (FRAGMENT_HEADER, words(&fields))
            }
        };
        let length = (extension.len() + body_length) as u16;
        let start = words(&[0x6000, 0, length, u16::from_be_bytes([next, HOP_LIMIT])]);
        [start, self.addresses(), extension].concat()
    }
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn words(words: &[u16]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

/// The internet checksum of RFC 1071.
fn checksum(bytes: &[u8]) -> u16 {
    let word = |pair: &[u8]| u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]);
    let add = |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    };
    !bytes.chunks(2).map(word).fold(0, add)
}

/// A malformed probe would be refused for the wrong reason, so another parser checks each form.
#[cfg(all(test, target_os = "linux"))]
mod tests {
    use smoltcp::wire::{
        Icmpv4Packet, Icmpv6Packet, IpAddress, Ipv4Packet, Ipv6ExtHeader, Ipv6FragmentHeader,
        Ipv6Packet, UdpPacket,
    };

    use super::*;

    const PAYLOAD: &[u8] = b"an odd number of bytes.";

    /// Checks the IP headers, and returns the source and the reassembled body.
    fn reassemble(form: Form, frames: &[Vec<u8>]) -> (IpAddr, Vec<u8>) {
        let (mut source, mut body) = (None, Vec::new());
        for (number, frame) in (1..).zip(frames) {
            let bytes = &frame[if form == Form::Vlan { 18 } else { 14 }..];
            let has_more = number < frames.len();
            if bytes[0] >> 4 == 4 {
                let packet = Ipv4Packet::new_checked(bytes).unwrap();
                assert!(packet.verify_checksum());
                assert_eq!(usize::from(packet.frag_offset()), body.len());
                assert_eq!(packet.more_frags(), has_more);
                source = Some(packet.src_addr().into());
                body.extend(packet.payload());
                continue;
            }
            let packet = Ipv6Packet::new_checked(bytes).unwrap();
            source = Some(packet.src_addr().into());
            let (next, mut rest) = (u8::from(packet.next_header()), packet.payload());
            if ![UDP, ICMPV6].contains(&next) {
                let extension = Ipv6ExtHeader::new_checked(rest).unwrap();
                if next == FRAGMENT_HEADER {
                    let fragment = Ipv6FragmentHeader::new_checked(extension.payload()).unwrap();
                    assert_eq!(usize::from(fragment.frag_offset()) * 8, body.len());
                    assert_eq!(fragment.more_frags(), has_more);
                }
                rest = &rest[2 + extension.payload().len()..];
            }
            body.extend(rest);
        }
        (source.unwrap(), body)
    }

    #[test]
    fn each_form_is_a_valid_packet_that_carries_the_payload() {
        use Form::*;
        let forms = [
            Frame,
            ForgedSource,
            Fragments,
            DhcpPort,
            Vlan,
            WrongMac,
            Options,
            SourceRoute,
        ];
        for form in forms {
            for address in ["198.51.100.7", "2001:db8:1::7"] {
                for protocol in [Protocol::Udp, Protocol::Icmp] {
                    let to = Endpoint {
                        address: address.parse().unwrap(),
                        protocol,
                        port: 80,
                    };
                    let (source, body) = reassemble(form, &build(form, to, 40000, PAYLOAD));
                    let is_valid = match (protocol, source, to.address) {
                        (Protocol::Udp, ..) => UdpPacket::new_checked(&body)
                            .unwrap()
                            .verify_checksum(&IpAddress::from(source), &to.address.into()),
                        (_, IpAddr::V6(source), IpAddr::V6(to)) => Icmpv6Packet::new_checked(&body)
                            .unwrap()
                            .verify_checksum(&source, &to),
                        _ => Icmpv4Packet::new_checked(&body).unwrap().verify_checksum(),
                    };
                    assert!(is_valid && body[8..].starts_with(PAYLOAD), "{form} {to:?}");
                    assert_eq!(source == GUEST.like(source), form != ForgedSource);
                }
            }
        }
    }
}
