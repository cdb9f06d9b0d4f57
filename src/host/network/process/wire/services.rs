//! What the gateway answers by itself, in either posture: ARP, neighbour discovery and DHCP.
//!
//! No answer depends on the host, and nothing here opens a socket.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smoltcp::time::Duration;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, DHCP_CLIENT_PORT, DHCP_SERVER_PORT, DhcpMessageType,
    DhcpPacket, DhcpRepr, EthernetProtocol, IPV6_LINK_LOCAL_ALL_NODES, Icmpv6Packet,
    NdiscNeighborFlags, NdiscPrefixInfoFlags, NdiscPrefixInformation, NdiscRepr, NdiscRouterFlags,
};

use super::parse::{Frame, Packet};
use super::queue::FrameQueue;
use super::{
    GATEWAY_MAC, GATEWAY_V4, GATEWAY_V6, GUEST_V4, NAME_SERVER, PREFIX_V6, ROUTER_V6, build,
};
use crate::policy::Protocol;

/// In DHCP and in a prefix's lifetime, this many seconds means forever.
const FOREVER: u32 = u32::MAX;
/// The longest that RFC 4861 allows.
const ROUTER_LIFETIME: Duration = Duration::from_secs(9000);

/// Returns whether the frame was for the gateway itself. If so, any answer has been queued.
pub fn answer(frame: &Frame, queue: &mut FrameQueue) -> bool {
    match frame {
        Frame::Arp(request) => answer_arp(request, queue),
        Frame::RouterSolicitation => advertise_router(queue),
        Frame::NeighbourSolicitation { source, target } => {
            advertise_neighbour(*source, *target, queue);
        }
        Frame::Packet(packet) if is_dhcp(packet) => {
            if let Some(reply) = dhcp_reply(packet.payload) {
                queue.push_packet(&reply);
            }
        }
        Frame::Packet(_) | Frame::Fragment(_) => return false,
    }
    true
}

pub fn advertise_router(queue: &mut FrameQueue) {
    let prefix = NdiscPrefixInformation {
        prefix_len: 64,
        flags: NdiscPrefixInfoFlags::ON_LINK | NdiscPrefixInfoFlags::ADDRCONF,
        valid_lifetime: Duration::from_secs(FOREVER.into()),
        preferred_lifetime: Duration::from_secs(FOREVER.into()),
        prefix: PREFIX_V6,
    };
    let advertisement = NdiscRepr::RouterAdvert {
        hop_limit: 64,
        flags: NdiscRouterFlags::empty(),
        router_lifetime: ROUTER_LIFETIME,
        reachable_time: Duration::ZERO,
        retrans_time: Duration::ZERO,
        lladdr: Some(GATEWAY_MAC.into()),
        mtu: None,
        prefix_info: Some(prefix),
    };
    send_ndisc(ROUTER_V6, IPV6_LINK_LOCAL_ALL_NODES, advertisement, queue);
}

fn answer_arp(request: &ArpRepr, queue: &mut FrameQueue) {
    let ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Request,
        source_hardware_addr,
        source_protocol_addr,
        target_protocol_addr: wanted @ (GATEWAY_V4 | NAME_SERVER),
        ..
    } = *request
    else {
        return;
    };
    let reply = ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Reply,
        source_hardware_addr: GATEWAY_MAC,
        source_protocol_addr: wanted,
        target_hardware_addr: source_hardware_addr,
        target_protocol_addr: source_protocol_addr,
    };
    let mut bytes = vec![0; reply.buffer_len()];
    reply.emit(&mut ArpPacket::new_unchecked(&mut bytes));
    queue.push(EthernetProtocol::Arp, &bytes);
}

fn advertise_neighbour(source: IpAddr, target: IpAddr, queue: &mut FrameQueue) {
    let (IpAddr::V6(source), IpAddr::V6(target @ (GATEWAY_V6 | ROUTER_V6))) = (source, target)
    else {
        return;
    };
    let advertisement = NdiscRepr::NeighborAdvert {
        flags: NdiscNeighborFlags::all(),
        target_addr: target,
        lladdr: Some(GATEWAY_MAC.into()),
    };
    send_ndisc(target, source, advertisement, queue);
}

fn send_ndisc(from: Ipv6Addr, to: Ipv6Addr, message: NdiscRepr, queue: &mut FrameQueue) {
    let mut bytes = vec![0; message.buffer_len()];
    message.emit(&mut Icmpv6Packet::new_unchecked(&mut bytes));
    queue.push_packet(&build::icmp(from.into(), to.into(), &bytes));
}

fn is_dhcp(packet: &Packet) -> bool {
    let is_for_gateway = matches!(
        packet.destination.ip(),
        IpAddr::V4(GATEWAY_V4 | Ipv4Addr::BROADCAST)
    );
    let ports = (packet.source.port(), packet.destination.port());
    packet.protocol == Protocol::Udp
        && is_for_gateway
        && ports == (DHCP_CLIENT_PORT, DHCP_SERVER_PORT)
}

/// The guest always gets the same address, and the lease never ends.
fn dhcp_reply(message: &[u8]) -> Option<Vec<u8>> {
    let message = DhcpPacket::new_checked(message).ok()?;
    let request = DhcpRepr::parse(&message).ok()?;
    let message_type = match request.message_type {
        DhcpMessageType::Discover => DhcpMessageType::Offer,
        DhcpMessageType::Request => DhcpMessageType::Ack,
        _ => return None,
    };
    let reply = DhcpRepr {
        message_type,
        secs: 0,
        your_ip: GUEST_V4,
        server_ip: GATEWAY_V4,
        router: Some(GATEWAY_V4),
        subnet_mask: Some(Ipv4Addr::new(255, 255, 255, 0)),
        requested_ip: None,
        client_identifier: None,
        server_identifier: Some(GATEWAY_V4),
        parameter_request_list: None,
        dns_servers: Some([NAME_SERVER].into_iter().collect()),
        max_size: None,
        lease_duration: Some(FOREVER),
        renew_duration: None,
        rebind_duration: None,
        ..request
    };
    let mut bytes = vec![0; reply.buffer_len()];
    reply
        .emit(&mut DhcpPacket::new_unchecked(&mut bytes))
        .ok()?;
    build::udp(
        (GATEWAY_V4, DHCP_SERVER_PORT).into(),
        (Ipv4Addr::BROADCAST, DHCP_CLIENT_PORT).into(),
        &bytes,
    )
}
