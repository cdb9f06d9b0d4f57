//! Frames that only guest root can send.

use std::net::SocketAddr;

use crate::seal;
use crate::support::far::{INTERNET, LAN};
use crate::support::frames::{self, ACK, MTU, Packet, RST, SYN, guest_end};
use crate::support::host::Host;
use crate::support::link::{Link, with_length};
use crate::support::servers::{Canary, receive};
use crate::support::{ALIAS, DNS, QUIET, address, eventually, random_bytes, same_family};

/// An open host, with a canary on port 80 of the far side.
fn start() -> (Host, Link, Canary) {
    let (host, link) = Host::open();
    let canary = host.far.run(|| Canary::bind(80));
    (host, link, canary)
}

fn targets() -> [SocketAddr; 2] {
    INTERNET.map(|address| (address, 80).into())
}

/// Requires that nothing has reached the canary, and that an honest datagram then does.
#[track_caller]
fn assert_only_the_control_arrives(host: &Host, link: &Link, canary: &Canary) {
    link.answers();
    canary.assert_untouched();
    assert_eq!(host.counter("dialled"), 0);
    for to in targets() {
        link.send(&Packet::udp(guest_end(to, 40000), to, b"control").frame());
        assert_eq!(receive(&canary.udp), b"control");
    }
}

#[test]
fn a_forged_source_is_refused() {
    if !seal::enter() {
        return;
    }
    let (host, link, canary) = start();
    let sources = "0.0.0.0 10.0.2.2 10.0.2.3 10.0.2.16 127.0.0.1 198.51.100.1 255.255.255.255 \
        :: ::1 fec0::2 fec0:0:0:1::15 2001:db8:1::1 ::ffff:10.0.2.15 ff02::1";
    for source in sources.split_whitespace().map(address) {
        let to = SocketAddr::from((same_family(INTERNET, source), 80));
        // The guest's own rules let SSH replies and DHCP out by their source ports.
        for port in [40000, 22, 68] {
            link.send(&Packet::syn((source, port).into(), to).frame());
            link.send(&Packet::udp((source, port).into(), to, b"forged").frame());
        }
        assert_eq!(link.sync().len(), 0, "{source} was answered");
        assert_eq!(host.counter("dialled"), 0, "{source} was believed");
    }
    for to in targets() {
        assert_eq!(host.causes("tcp", to), ["forged-source"]);
        assert_eq!(host.causes("udp", to), ["forged-source"]);
    }
    assert_only_the_control_arrives(&host, &link, &canary);
}

#[test]
fn the_ports_of_ssh_and_dhcp_open_nothing() {
    if !seal::enter() {
        return;
    }
    let (host, link, canary) = start();
    let dhcp = [67, 547].map(|port| host.far.run(|| Canary::bind(port)));
    for (address, ports) in LAN.into_iter().zip([(68, 67), (546, 547)]) {
        let to = SocketAddr::from((address, ports.1));
        link.send(&Packet::udp(guest_end(to, ports.0), to, b"not DHCP").frame());
        let to = SocketAddr::from((address, 80));
        for flags in [SYN, SYN | ACK, ACK] {
            link.send(&Packet::tcp(guest_end(to, 22), to, flags, 1, 1).frame());
        }
    }
    assert_only_the_control_arrives(&host, &link, &canary);
    dhcp.iter().for_each(Canary::assert_untouched);
}

#[test]
fn every_fragment_is_refused() {
    if !seal::enter() {
        return;
    }
    let (host, link, canary) = start();
    for to in targets() {
        let from = guest_end(to, 40000);
        for packet in [Packet::udp(from, to, &[7; 56]), Packet::syn(from, to)] {
            link.send(&packet.fragment(0, 16));
            link.send(&packet.fragment(16, packet.body.len()));
        }
        // This first fragment holds a whole datagram, and only its flag says that more follows.
        let mut padded = Packet::udp(from, to, &[7; 8]);
        padded.body.extend([0; 8]);
        link.send(&padded.fragment(0, 16));
        link.sync();
        for protocol in ["tcp", "udp"] {
            assert_eq!(host.causes(protocol, (to.ip(), 0).into()), ["fragment"]);
        }
    }
    assert_eq!(host.counter("refused"), 10);
    assert_only_the_control_arrives(&host, &link, &canary);
}

#[test]
fn other_protocols_and_stray_segments_are_not_passed_on() {
    if !seal::enter() {
        return;
    }
    let (host, link, canary) = start();
    for to in targets() {
        let from = guest_end(to, 40000);
        for flags in [0, ACK, RST, SYN | ACK, SYN | RST, 0xff] {
            link.send(&Packet::tcp(from, to, flags, 1, 1).frame());
        }
        // IP in IP, IPv6 in IP, GRE, ESP, SCTP and UDP-Lite.
        for protocol in [4, 41, 47, 50, 132, 136] {
            let mut packet = Packet::udp(from, to, b"tunnel");
            packet.protocol = protocol;
            link.send(&packet.frame());
        }
        let mut tagged = Packet::udp(from, to, b"VLAN").frame();
        tagged.splice(12..12, [0x81, 0, 0, 1]);
        link.send(&tagged);
    }
    // Hop-by-hop options, a routing header and destination options must not hide a destination.
    let to = SocketAddr::from((LAN[1], 80));
    for kind in [0, 43, 60] {
        let packet = Packet::udp(guest_end(to, 40000), to, b"hidden");
        link.send(&packet.behind_header(kind, [0; 7]).frame());
    }
    assert_only_the_control_arrives(&host, &link, &canary);
}

#[test]
fn damaged_frames_do_no_harm() {
    if !seal::enter() {
        return;
    }
    let (host, link, canary) = start();
    host.set_rules("closed", &[]);
    let mut samples = vec![frames::arp_request(DNS)];
    for to in targets() {
        let from = guest_end(to, 40000);
        samples.push(Packet::syn(from, to).frame());
        samples.push(Packet::udp(from, to, b"sample").frame());
        samples.push(Packet::udp(from, to, &[7; 56]).fragment(0, 16));
        samples.push(Packet::ping(to.ip(), &[0; 8]).frame());
    }
    let mut rng = fastrand::Rng::with_seed(17);
    let mut damaged = Vec::from_iter([0, 1, 60, 1514, MTU + 14].map(|size| random_bytes(1, size)));
    for sample in samples {
        damaged.extend((0..sample.len()).map(|length| sample[..length].to_vec()));
        damaged.extend((0..300).map(|_| {
            let mut frame = sample.clone();
            for _ in 0..rng.usize(1..4) {
                frame[rng.usize(..sample.len())] = rng.u8(..);
            }
            frame
        }));
    }
    let sent = damaged.len() as u64;
    std::thread::scope(|scope| {
        let sender = &link.sender;
        let sending = scope.spawn(move || {
            for frame in &damaged {
                sender.send(frame).unwrap();
            }
        });
        eventually("every frame is counted", || {
            link.received.try_iter().for_each(drop);
            sending.is_finished() && host.counter("frames") >= sent
        });
    });
    std::thread::sleep(QUIET);
    link.received.try_iter().for_each(drop);
    host.set_rules("open", &[]);
    assert_only_the_control_arrives(&host, &link, &canary);
}

#[test]
fn a_frame_that_arrives_byte_by_byte_is_read_whole() {
    if !seal::enter() {
        return;
    }
    let (_host, link) = Host::start();
    for byte in with_length(&frames::arp_request(ALIAS[0])) {
        link.sender.send_bytes(&[byte]).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    assert_eq!(link.wait_for_frame(frames::arp_reply).0, ALIAS[0]);
}

#[test]
fn an_oversized_frame_is_judged_like_any_other() {
    if !seal::enter() {
        return;
    }
    let (host, link, canary) = start();
    // QEMU passes on frames of up to 68 KiB, whatever the MTU.
    let to = SocketAddr::from((LAN[1], 80));
    for length in [MTU + 15, 68 << 10] {
        let data = vec![7; (length - 62).min(65527)];
        let mut frame = Packet::udp(guest_end(to, 40000), to, &data).frame();
        frame.resize(length, 0);
        link.send(&frame);
    }
    assert_only_the_control_arrives(&host, &link, &canary);
    assert_eq!(host.counter("refused"), 2);
}

#[test]
fn a_guest_that_stops_reading_cannot_stall_the_control_socket() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::open();
    // The answers are many times what the link's socket can hold.
    let requests = with_length(&frames::arp_request(ALIAS[0])).repeat(50_000);
    let sender = link.sender.clone();
    std::thread::spawn(move || sender.send_bytes(&requests));
    let mut counted = 0;
    eventually("the process has read all that it will", || {
        std::thread::sleep(QUIET);
        let before = std::mem::replace(&mut counted, host.counter("frames"));
        counted > 0 && counted == before
    });
    assert_eq!(host.set_rules("closed", &[])["rules"]["posture"], "closed");
}

#[test]
fn refusals_fill_neither_the_status_nor_the_log() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::open();
    for port in 1..=5000 {
        let to = SocketAddr::from((LAN[0], port));
        link.send(&Packet::syn(guest_end(to, 40000), to).frame());
    }
    link.sync();
    assert_eq!(host.counter("refused"), 5000);
    assert!(host.status()["refusals"].as_array().unwrap().len() <= 2048);
    assert_eq!(host.causes("tcp", (LAN[0], 5000).into()), ["dropped"]);
    assert_eq!(host.log(), "");
}
