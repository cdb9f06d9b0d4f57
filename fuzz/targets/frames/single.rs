//! One frame. It must be judged by the destination that it really names, and a closed jail must
//! reach only its port on the host's loopback.

use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;

use lever_fuzz::host::network::messages::HostRules;
use lever_fuzz::host::network::process::filter::{Decision, Filter, Route};
use lever_fuzz::host::network::process::wire::build::{self, Quote, Unreachable};
use lever_fuzz::host::network::process::wire::parse::{Frame, Packet, parse};
use lever_fuzz::host::network::process::wire::queue::{FrameQueue, Priority};
use lever_fuzz::host::network::process::wire::tcp::{Connection, Settings};
use lever_fuzz::host::network::process::wire::{is_guest_address, services};
use lever_fuzz::policy::{Posture, Protocol};
use smoltcp::time::Instant;

use crate::output::{self, QUEUE, address, number};

const PORT: u16 = 8443;

static FILTERS: LazyLock<[Filter; 2]> = LazyLock::new(|| {
    [Posture::Closed, Posture::Open].map(|posture| {
        let rules = HostRules {
            posture,
            ports: vec![PORT],
            denied: Vec::new(),
            exceptions: Vec::new(),
        };
        Filter::new(rules, Vec::new())
    })
});

pub fn run(bytes: &[u8]) {
    let Some(frame) = parse(bytes) else { return };
    QUEUE.with_borrow_mut(|queue| {
        let is_answered = services::answer(&frame, queue);
        assert!(output::take(queue).len() <= usize::from(is_answered));
        if let Frame::Packet(packet) = frame {
            compare_with_bytes(&packet, &bytes[14..]);
            if is_guest_address(packet.source.ip()) {
                answer(&packet, queue);
            }
        }
    });
}

/// Reads the packet again, by fixed offsets.
fn compare_with_bytes(packet: &Packet, ip: &[u8]) {
    let (from, to, protocol, body) = if packet.destination.is_ipv4() {
        assert_eq!(number(ip, 6) & 0x3fff, 0, "a fragment passed as a packet");
        let header_length = 4 * usize::from(ip[0] & 15);
        assert!(header_length >= 20, "the ports are inside the IP header");
        (&ip[12..16], &ip[16..20], ip[9], &ip[header_length..])
    } else {
        (&ip[8..24], &ip[24..40], ip[6], &ip[40..])
    };
    let (expected, source_port, port) = match protocol {
        6 => (Protocol::Tcp, number(body, 0), number(body, 2)),
        17 => (Protocol::Udp, number(body, 0), number(body, 2)),
        _ => {
            assert!(matches!((protocol, body[0]), (1, 8) | (58, 128)));
            (Protocol::Icmp, number(body, 4), 0)
        }
    };
    assert_eq!(packet.protocol, expected);
    assert_eq!(packet.source, (address(from), source_port as u16).into());
    assert_eq!(packet.destination, (address(to), port as u16).into());
}

/// Builds every answer that the process might give.
fn answer(packet: &Packet, queue: &mut FrameQueue) {
    let (guest, remote) = (packet.source, packet.destination);
    queue.push_packet(&Quote::of(packet).unreachable(Unreachable::Prohibited));
    if is_ever_dialled(packet) {
        let reply = match packet.protocol {
            Protocol::Tcp => build::reset(packet),
            Protocol::Udp => build::udp(remote, guest, packet.payload),
            Protocol::Icmp => build::echo_reply(remote.ip(), guest, packet.payload),
        };
        reply.inspect(|reply| queue.push_packet(reply));
        if packet.is_syn() {
            let settings = Settings {
                guest,
                remote,
                buffer_bytes: 4096,
                priority: Priority::Normal,
                seed: 1,
            };
            let mut connection = Connection::listen(settings, queue, Instant::ZERO);
            connection.receive(packet.bytes, queue, Instant::ZERO);
            connection.transmit(queue, Instant::ZERO);
        }
    }
    assert!(output::take(queue).iter().all(|sent| sent.to == guest.ip()));
}

fn is_ever_dialled(packet: &Packet) -> bool {
    let [closed, open] = FILTERS.each_ref().map(|own| own.decide(packet.endpoint()));
    let is_own_port = |to: SocketAddr| {
        to.ip().is_loopback() && (packet.protocol, to.port()) == (Protocol::Tcp, PORT)
    };
    if let Decision::Dial(route) = closed {
        assert!(matches!(route, Route::Direct(to) if is_own_port(to)));
    } else if let Decision::Dial(Route::Direct(to)) = open {
        assert_eq!(to, packet.destination);
        assert!(!is_local(to.ip().to_canonical()));
    }
    matches!(open, Decision::Dial(_))
}

fn is_local(address: IpAddr) -> bool {
    let is_private = match address {
        IpAddr::V4(address) => address.is_private() || address.is_link_local(),
        IpAddr::V6(address) => address.is_unique_local() || address.is_unicast_link_local(),
    };
    is_private || address.is_loopback() || address.is_unspecified() || address.is_multicast()
}
