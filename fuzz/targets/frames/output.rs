//! Checks what the process would write to the link.

use std::cell::RefCell;
use std::net::IpAddr;

use lever_fuzz::host::network::process::wire::queue::FrameQueue;
use lever_fuzz::host::network::process::wire::{GATEWAY_MAC, GUEST_MAC, MTU};

thread_local! {
    /// Making a queue for each input would take most of the time.
    pub static QUEUE: RefCell<FrameQueue> = RefCell::default();
}

pub struct Sent {
    pub from: IpAddr,
    pub to: IpAddr,
    pub body: Vec<u8>,
}

/// Empties the queue, and returns its IP packets. Each frame must be whole, and each checksum right.
pub fn take(queue: &mut FrameQueue) -> Vec<Sent> {
    let (mut rest, mut packets) = (queue.pending(), Vec::new());
    while !rest.is_empty() {
        let (frame, after) = rest[4..].split_at(u32::from_be_bytes(array(rest, 0)) as usize);
        assert!(frame.len() <= 14 + MTU);
        assert_eq!(frame[..12], [GUEST_MAC.0, GATEWAY_MAC.0].concat());
        if frame[12..14] != [8, 6] {
            packets.push(check_packet(array(frame, 12), &frame[14..]));
        }
        rest = after;
    }
    queue.consume(queue.pending().len());
    packets
}

fn check_packet(ethertype: [u8; 2], ip: &[u8]) -> Sent {
    let (addresses, protocol, body) = if ethertype == [8, 0] {
        assert_eq!((ip[0], number(ip, 2)), (0x45, ip.len()));
        assert_eq!(sum(&ip[..20]) % 0xffff, 0, "the header's checksum");
        (&ip[12..20], ip[9], &ip[20..])
    } else {
        assert_eq!((ethertype, ip[0] >> 4), ([0x86, 0xdd], 6));
        assert_eq!(number(ip, 4), ip.len() - 40);
        (&ip[8..40], ip[6], &ip[40..])
    };
    let pseudo_header = match protocol {
        1 => 0,
        _ => sum(addresses) + usize::from(protocol) + body.len(),
    };
    assert_eq!((pseudo_header + sum(body)) % 0xffff, 0, "the checksum");
    let (from, to) = addresses.split_at(addresses.len() / 2);
    Sent {
        from: address(from),
        to: address(to),
        body: body.to_vec(),
    }
}

fn sum(bytes: &[u8]) -> usize {
    let word = |pair: &[u8]| usize::from(pair[0]) << 8 | usize::from(*pair.get(1).unwrap_or(&0));
    bytes.chunks(2).map(word).sum()
}

pub fn address(bytes: &[u8]) -> IpAddr {
    match bytes.len() {
        4 => array::<4>(bytes, 0).into(),
        _ => array::<16>(bytes, 0).into(),
    }
}

pub fn array<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..][..N].try_into().unwrap()
}

/// The 16-bit number at this offset.
pub fn number(bytes: &[u8], at: usize) -> usize {
    u16::from_be_bytes(array(bytes, at)).into()
}
