//! Relays UDP and ping. Each flow has a connected socket, so only its destination can answer.

use std::cell::Cell;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::time::{Instant, timeout_at};

use super::gateway::{FlowKey, Gateway, Receiver, unreachable_because};
use super::wire::build::{self, Quote};
use super::wire::parse::Packet;
use crate::policy::Protocol;

/// A flow ends after this long with no datagram in either direction.
const IDLE_LIMIT: Duration = Duration::from_secs(120);

pub struct Association {
    socket: UdpSocket,
    last_used: Cell<Instant>,
}

impl Association {
    /// Opening a ping socket fails unless the host's `net.ipv4.ping_group_range` allows it.
    pub fn open(to: SocketAddr, protocol: Protocol) -> io::Result<Self> {
        let protocol = match (protocol, to) {
            (Protocol::Icmp, SocketAddr::V4(_)) => socket2::Protocol::ICMPV4,
            (Protocol::Icmp, SocketAddr::V6(_)) => socket2::Protocol::ICMPV6,
            _ => socket2::Protocol::UDP,
        };
        let socket = Socket::new(
            Domain::for_address(to),
            Type::DGRAM.nonblocking(),
            Some(protocol),
        )?;
        socket.connect(&to.into())?;
        Ok(Self {
            socket: UdpSocket::from_std(socket.into())?,
            last_used: Instant::now().into(),
        })
    }

    pub fn send(&self, packet: &Packet) {
        // A datagram that cannot be sent now is lost, as on any network.
        let _ = self.send_data(packet.payload);
    }

    pub fn send_data(&self, data: &[u8]) -> io::Result<()> {
        self.last_used.set(Instant::now());
        SockRef::from(&self.socket).send(data).map(drop)
    }

    /// Waits for a datagram, and returns what `wrap` makes of it.
    pub async fn receive<T>(&self, gateway: &Gateway, wrap: impl Fn(&[u8]) -> T) -> io::Result<T> {
        let read = || {
            let mut scratch = gateway.scratch.borrow_mut();
            let length = (&*SockRef::from(&self.socket)).read(&mut scratch)?;
            self.last_used.set(Instant::now());
            Ok(wrap(&scratch[..length]))
        };
        let interest = Interest::READABLE | Interest::ERROR;
        self.socket.async_io(interest, read).await
    }
}

pub fn dial(gateway: &Rc<Gateway>, key: FlowKey, to: SocketAddr, first: &Packet) {
    let quote = Quote::of(first);
    match Association::open(to, first.protocol) {
        Err(error) => report(gateway, &quote, &error),
        Ok(association) => {
            association.send(first);
            let association = Rc::new(association);
            let replies = relay_replies(gateway.clone(), key, association.clone(), quote);
            gateway.add_flow(key, Receiver::Datagram(association), replies);
        }
    }
}

async fn relay_replies(gateway: Rc<Gateway>, key: FlowKey, flow: Rc<Association>, quote: Quote) {
    let for_guest = |data: &[u8]| match key.remote.protocol {
        Protocol::Icmp => build::echo_reply(key.remote.address, key.guest, data),
        _ => build::udp(key.remote_address(), key.guest, data),
    };
    while flow.last_used.get().elapsed() < IDLE_LIMIT {
        let deadline = flow.last_used.get() + IDLE_LIMIT;
        match timeout_at(deadline, flow.receive(&gateway, for_guest)).await {
            Ok(Ok(packet)) => gateway.output.send(packet),
            Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => {
                return report(&gateway, &quote, &error);
            }
            // The host has learnt the path's MTU, and fragments later datagrams to fit.
            Ok(Err(error)) if error.raw_os_error() == Some(libc::EMSGSIZE) => {}
            Ok(Err(error)) => report(&gateway, &quote, &error),
            Err(_) => {}
        }
    }
}

fn report(gateway: &Gateway, quote: &Quote, error: &io::Error) {
    let message = quote.unreachable(unreachable_because(error));
    gateway.output.send(Some(message));
}
