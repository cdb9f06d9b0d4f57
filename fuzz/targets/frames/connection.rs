//! One TCP connection with a guest that sends any segments, in any order, at any time.
//!
//! In both directions each byte is a function of its place in the stream. So whatever arrives, at
//! either end, must be those bytes.

use std::net::{IpAddr, SocketAddr};

use lever_fuzz::host::network::process::wire::parse::{Frame, parse};
use lever_fuzz::host::network::process::wire::queue::{FrameQueue, Priority};
use lever_fuzz::host::network::process::wire::tcp::{Connection, Settings};
use lever_fuzz::host::network::process::wire::{GATEWAY_V4, GUEST_V4};
use smoltcp::socket::tcp::State;
use smoltcp::time::{Duration, Instant};

use crate::output::{self, QUEUE, array};

const GUEST: SocketAddr = SocketAddr::new(IpAddr::V4(GUEST_V4), 22);
const REMOTE: SocketAddr = SocketAddr::new(IpAddr::V4(GATEWAY_V4), 40000);
/// The guest's SYN has this number, so that its sequence numbers soon wrap around.
const GUEST_SYN: u32 = u32::MAX - 100;
const FIN: u8 = 1;
const SYN: u8 = 2;
const ACK: u8 = 0x10;

struct Model {
    connection: Connection,
    now: Instant,
    /// The number of the gateway's SYN.
    gateway_syn: u32,
    /// What the guest would put in its next segment, if it were honest.
    sequence: u32,
    acknowledgement: u32,
    read: u32,
    written: u32,
}

fn byte_at(offset: u32) -> u8 {
    (offset % 251) as u8
}

pub fn run(steps: &[u8], is_inward: bool) {
    let settings = Settings {
        guest: GUEST,
        remote: REMOTE,
        buffer_bytes: 4096,
        priority: Priority::Normal,
        seed: 1,
    };
    let open = [Connection::listen, Connection::connect][usize::from(is_inward)];
    QUEUE.with_borrow_mut(|queue| {
        let mut model = Model {
            connection: open(settings, queue, Instant::ZERO),
            now: Instant::ZERO,
            gateway_syn: 0,
            sequence: GUEST_SYN.wrapping_add(1),
            acknowledgement: 0,
            read: 0,
            written: 0,
        };
        model.transmit(queue);
        let mut steps = steps.iter().copied();
        while model.step(&mut steps, queue).is_some() {
            model.transmit(queue);
            // The process forgets a connection in these states.
            let state = model.connection.socket().state();
            if matches!(state, State::Closed | State::Listen | State::TimeWait) {
                return;
            }
        }
    });
}

impl Model {
    fn step(&mut self, input: &mut impl Iterator<Item = u8>, queue: &mut FrameQueue) -> Option<()> {
        let socket = self.connection.socket();
        match input.next()? % 5 {
            0 => {
                // smoltcp passes on data that follows a FIN, and such data has no place in the stream.
                let has_ended = matches!(
                    socket.state(),
                    State::CloseWait | State::LastAck | State::Closing
                );
                let frame = self.segment(input, !has_ended)?;
                if let Some(Frame::Packet(packet)) = parse(&frame) {
                    self.connection.receive(packet.bytes, queue, self.now);
                }
            }
            1 => {
                let mut data = [0; 1024];
                let length = socket.recv_slice(&mut data).unwrap_or(0);
                let expected = (self.read..).map(byte_at).take(length);
                assert!(
                    expected.eq(data[..length].iter().copied()),
                    "wrong data for the host"
                );
                self.read += length as u32;
            }
            2 => {
                let length = 16 * usize::from(input.next()?);
                let data = Vec::from_iter((self.written..).map(byte_at).take(length));
                self.written += socket.send_slice(&data).unwrap_or(0) as u32;
            }
            3 => self.now += Duration::from_millis(u64::from(input.next()?).pow(2) * 4),
            _ if socket.may_send() => socket.close(),
            _ => {}
        }
        Some(())
    }

    /// A frame whose numbers are near the honest ones, or a multiple of 2^24 away.
    fn segment(&self, input: &mut impl Iterator<Item = u8>, has_data: bool) -> Option<Vec<u8>> {
        let mut fields = [0; 6];
        for field in &mut fields {
            *field = input.next()?;
        }
        let [flags, sequence, acknowledgement, window, length, words] = fields;
        let length = if has_data { length } else { 0 };
        let near = |honest: u32, distance: u8| match distance.cast_signed() {
            near @ -100..=100 => honest.wrapping_add_signed(near.into()),
            _ => honest.wrapping_add(u32::from(distance) << 24),
        };
        let is_syn = flags & SYN != 0;
        let sequence = if is_syn {
            GUEST_SYN
        } else {
            near(self.sequence, sequence)
        };
        let first = sequence
            .wrapping_add(is_syn.into())
            .wrapping_sub(GUEST_SYN + 1);
        let data = (0..u32::from(length)).map(|index| byte_at(first.wrapping_add(index)));
        let words = words % 11;
        let mut options = Vec::from_iter(input.take(4 * usize::from(words)));
        options.resize(4 * usize::from(words), 0);
        let total = 40 + options.len() as u16 + u16::from(length);
        let parts: [&[u8]; 13] = [
            &[0; 12],
            &[8, 0, 0x45, 0],
            &total.to_be_bytes(),
            &[0, 0, 0, 0, 64, 6, 0, 0],
            &GUEST_V4.octets(),
            &GATEWAY_V4.octets(),
            &GUEST.port().to_be_bytes(),
            &REMOTE.port().to_be_bytes(),
            &sequence.to_be_bytes(),
            &near(self.acknowledgement, acknowledgement).to_be_bytes(),
            &[(5 + words) << 4, flags],
            &u16::from(window).pow(2).to_be_bytes(),
            &[0; 4],
        ];
        Some([parts.concat(), options, data.collect()].concat())
    }

    fn transmit(&mut self, queue: &mut FrameQueue) {
        self.connection.transmit(queue, self.now);
        for sent in output::take(queue) {
            assert_eq!((sent.from, sent.to), (REMOTE.ip(), GUEST.ip()));
            let [sequence, acknowledged] =
                [4, 8].map(|at| u32::from_be_bytes(array(&sent.body, at)));
            let (flags, data) = (
                sent.body[13],
                &sent.body[4 * usize::from(sent.body[12] >> 4)..],
            );
            if flags & SYN != 0 {
                self.gateway_syn = sequence;
            }
            if flags & ACK != 0 {
                self.sequence = acknowledged;
            }
            let length = data.len() as u32 + u32::from(flags & (SYN | FIN) != 0);
            self.acknowledgement = sequence.wrapping_add(length);
            // A keep-alive repeats the number of a byte that has already arrived, and holds a zero.
            if !matches!(data, [] | [0]) {
                let first = sequence.wrapping_sub(self.gateway_syn).wrapping_sub(1);
                assert!(u64::from(first) + data.len() as u64 <= self.written.into());
                let expected = (first..).map(byte_at).take(data.len());
                assert!(
                    expected.eq(data.iter().copied()),
                    "wrong data for the guest"
                );
            }
        }
    }
}
