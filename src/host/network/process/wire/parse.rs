//! Reads a frame from the guest, which may hold anything.
//!
//! Checksums are not checked: the link cannot damage a frame, and an attacker can compute them.

use std::net::{IpAddr, SocketAddr};

use smoltcp::wire::{
    ArpPacket, ArpRepr, EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, Ipv6Packet,
    TcpPacket, UdpPacket,
};

use crate::policy::{Endpoint, Protocol};

const ICMP_HEADER_BYTES: usize = 8;
const ECHO_REQUEST_V4: u8 = 8;
const ECHO_REQUEST_V6: u8 = 128;
const ROUTER_SOLICITATION: u8 = 133;
const NEIGHBOUR_SOLICITATION: u8 = 135;

#[derive(Debug)]
pub enum Frame<'a> {
    Arp(ArpRepr),
    RouterSolicitation,
    NeighbourSolicitation {
        source: IpAddr,
        target: IpAddr,
    },
    /// The port is 0, because most fragments do not show it.
    Fragment(Endpoint),
    Packet(Packet<'a>),
}

/// A TCP segment, a UDP datagram or an echo request.
#[derive(Debug, Clone, Copy)]
pub struct Packet<'a> {
    pub protocol: Protocol,
    /// For an echo request, the port is the request's identifier.
    pub source: SocketAddr,
    /// For an echo request, the port is 0.
    pub destination: SocketAddr,
    /// The whole IP packet.
    pub bytes: &'a [u8],
    /// The TCP segment, the datagram's data, or the ICMP message.
    pub payload: &'a [u8],
}

impl Packet<'_> {
    pub fn endpoint(&self) -> Endpoint {
        Endpoint {
            address: self.destination.ip(),
            protocol: self.protocol,
            port: self.destination.port(),
        }
    }

    /// Whether this is the first segment of a TCP connection.
    pub fn is_syn(&self) -> bool {
        let segment = TcpPacket::new_unchecked(self.payload);
        self.protocol == Protocol::Tcp
            && segment.syn()
            && !(segment.ack() || segment.rst() || segment.fin())
    }
}

struct IpHeader {
    source: IpAddr,
    destination: IpAddr,
    next_header: IpProtocol,
}

/// Returns `None` for a frame that is malformed, or of a kind that the network does not carry.
/// Those include VLAN tags, IPv6 extension headers and tunnels.
pub fn parse(frame: &[u8]) -> Option<Frame<'_>> {
    let frame = EthernetFrame::new_checked(frame).ok()?;
    match frame.ethertype() {
        EthernetProtocol::Arp => {
            let packet = ArpPacket::new_checked(frame.payload()).ok()?;
            ArpRepr::parse(&packet).ok().map(Frame::Arp)
        }
        EthernetProtocol::Ipv4 => ipv4(frame.payload()),
        EthernetProtocol::Ipv6 => ipv6(frame.payload()),
        _ => None,
    }
}

fn ipv4(bytes: &[u8]) -> Option<Frame<'_>> {
    let packet = Ipv4Packet::new_checked(bytes).ok()?;
    let header = IpHeader {
        source: packet.src_addr().into(),
        destination: packet.dst_addr().into(),
        next_header: packet.next_header(),
    };
    if packet.version() != 4 {
        return None;
    }
    if packet.more_frags() || packet.frag_offset() != 0 {
        return fragment(header.destination, header.next_header);
    }
    transport(
        header,
        &bytes[..packet.total_len().into()],
        packet.payload(),
    )
}

fn ipv6(bytes: &[u8]) -> Option<Frame<'_>> {
    let packet = Ipv6Packet::new_checked(bytes).ok()?;
    let header = IpHeader {
        source: packet.src_addr().into(),
        destination: packet.dst_addr().into(),
        next_header: packet.next_header(),
    };
    if packet.version() != 6 {
        return None;
    }
    let payload = packet.payload();
    match (header.next_header, *payload.first()?) {
        (IpProtocol::Ipv6Frag, inner) => fragment(header.destination, inner.into()),
        (IpProtocol::Icmpv6, ROUTER_SOLICITATION) => Some(Frame::RouterSolicitation),
        (IpProtocol::Icmpv6, NEIGHBOUR_SOLICITATION) => {
            let target: &[u8; 16] = payload.get(ICMP_HEADER_BYTES..)?.first_chunk()?;
            Some(Frame::NeighbourSolicitation {
                source: header.source,
                target: (*target).into(),
            })
        }
        _ => transport(header, &bytes[..packet.total_len()], payload),
    }
}

fn fragment(address: IpAddr, next_header: IpProtocol) -> Option<Frame<'static>> {
    Some(Frame::Fragment(Endpoint {
        address,
        protocol: protocol(address, next_header)?,
        port: 0,
    }))
}

fn protocol(address: IpAddr, next_header: IpProtocol) -> Option<Protocol> {
    match (next_header, address) {
        (IpProtocol::Tcp, _) => Some(Protocol::Tcp),
        (IpProtocol::Udp, _) => Some(Protocol::Udp),
        (IpProtocol::Icmp, IpAddr::V4(_)) | (IpProtocol::Icmpv6, IpAddr::V6(_)) => {
            Some(Protocol::Icmp)
        }
        _ => None,
    }
}

fn transport<'a>(header: IpHeader, bytes: &'a [u8], inner: &'a [u8]) -> Option<Frame<'a>> {
    let protocol = protocol(header.destination, header.next_header)?;
    let (source_port, destination_port, payload) = match protocol {
        Protocol::Tcp => {
            let segment = TcpPacket::new_checked(inner).ok()?;
            (segment.src_port(), segment.dst_port(), inner)
        }
        Protocol::Udp => {
            let datagram = UdpPacket::new_checked(inner).ok()?;
            (datagram.src_port(), datagram.dst_port(), datagram.payload())
        }
        Protocol::Icmp => (echo_identifier(header.destination, inner)?, 0, inner),
    };
    if protocol != Protocol::Icmp && (source_port == 0 || destination_port == 0) {
        return None;
    }
    Some(Frame::Packet(Packet {
        protocol,
        source: (header.source, source_port).into(),
        destination: (header.destination, destination_port).into(),
        bytes,
        payload,
    }))
}

fn echo_identifier(destination: IpAddr, message: &[u8]) -> Option<u16> {
    let &[kind, code, _, _, high, low, _, _] = message.first_chunk::<ICMP_HEADER_BYTES>()?;
    let echo_request = match destination {
        IpAddr::V4(_) => ECHO_REQUEST_V4,
        IpAddr::V6(_) => ECHO_REQUEST_V6,
    };
    (kind == echo_request && code == 0).then_some(u16::from_be_bytes([high, low]))
}
