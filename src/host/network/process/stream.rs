//! Opens TCP flows: outward for the guest, and inward for Lever's SSH connection.

use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::gateway::{FlowKey, Gateway, Receiver, unreachable_because};
use super::relay::{now, relay};
use super::wire::build::{self, Quote};
use super::wire::parse::Packet;
use super::wire::queue::Priority;
use super::wire::tcp::{Connection, Settings};
use super::wire::{GATEWAY_V4, GUEST_V4};
use crate::policy::{Endpoint, Protocol};

/// How many connections may have each size of buffer, in each direction. Any further connection
/// gets the smallest size. With the limit on flows, that bounds all buffers to 56 MiB.
const BUFFER_SIZES: [(usize, usize); 2] = [(32, 256 << 10), (256, 32 << 10)];
const SMALLEST_BUFFER: usize = 4 << 10;
const MAX_INWARD: usize = 32;
const INWARD_BUFFER: usize = 128 << 10;
const INWARD_PORTS: std::ops::Range<u16> = 32_768..61_000;
const SSH_PORT: u16 = 22;
/// A SYN is kept while the host dials. A real one has only headers and options.
const MAX_SYN_BYTES: usize = 160;
const DIAL_LIMIT: Duration = Duration::from_secs(60);
/// The limit for an address that has another to fall back on.
const FALLBACK_DELAY: Duration = Duration::from_secs(3);

/// What a flow's task shares with the task that reads the link.
pub struct Stream {
    /// `None` while the host dials, and again once the guest's side has closed.
    pub connection: RefCell<Option<Connection>>,
    pub received: Notify,
    pub priority: Priority,
}

pub struct BufferPool([(Arc<Semaphore>, usize); 2]);

impl Stream {
    fn new(priority: Priority) -> Rc<Self> {
        Rc::new(Self {
            connection: RefCell::default(),
            received: Notify::new(),
            priority,
        })
    }

    pub fn is_inward(&self) -> bool {
        self.priority == Priority::Control
    }

    pub fn receive(&self, gateway: &Gateway, packet: &Packet) {
        self.receive_bytes(gateway, packet.bytes);
    }

    fn receive_bytes(&self, gateway: &Gateway, packet: &[u8]) {
        if let Some(connection) = &mut *self.connection.borrow_mut() {
            connection.receive(packet, &mut gateway.output.queue(), now());
            self.received.notify_one();
        }
    }

    fn settings(&self, key: &FlowKey, buffer_bytes: usize) -> Settings {
        Settings {
            guest: key.guest,
            remote: key.remote_address(),
            buffer_bytes,
            priority: self.priority,
            seed: random(),
        }
    }
}

impl Default for BufferPool {
    fn default() -> Self {
        Self(BUFFER_SIZES.map(|(count, bytes)| (Arc::new(Semaphore::new(count)), bytes)))
    }
}

impl BufferPool {
    /// Returns the largest size that is free. It stays taken until the permit is dropped.
    fn take(&self) -> (usize, Option<OwnedSemaphorePermit>) {
        let take = |(free, bytes): &(Arc<Semaphore>, usize)| {
            Some((*bytes, Some(free.clone().try_acquire_owned().ok()?)))
        };
        self.0
            .iter()
            .find_map(take)
            .unwrap_or((SMALLEST_BUFFER, None))
    }
}

/// Answers the guest's SYN only once the host has connected to one of `addresses`. So a `connect`
/// in the guest succeeds only if the real one did.
pub fn dial(gateway: &Rc<Gateway>, key: FlowKey, addresses: Vec<SocketAddr>, syn: &Packet) {
    if syn.bytes.len() > MAX_SYN_BYTES {
        return gateway.output.send(build::reset(syn));
    }
    let (reset, quote, syn) = (build::reset(syn), Quote::of(syn), syn.bytes.to_vec());
    let (own, stream) = (gateway.clone(), Stream::new(Priority::Normal));
    gateway.add_flow(key, Receiver::Stream(stream.clone()), async move {
        let host = match connect_to_any(&addresses).await {
            Ok(host) => host,
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                return own.output.send(reset);
            }
            Err(error) => {
                let message = quote.unreachable(unreachable_because(&error));
                return own.output.send(Some(message));
            }
        };
        let (buffer_bytes, _permit) = own.buffers.take();
        let settings = stream.settings(&key, buffer_bytes);
        let connection = Connection::listen(settings, &mut own.output.queue(), now());
        stream.connection.replace(Some(connection));
        stream.receive_bytes(&own, &syn);
        relay(&own.output, &stream, host).await;
    });
}

/// Carries each connection to `listener` to the guest's SSH server. These connections have their
/// own limit, so the guest cannot use it up.
pub async fn carry_inward(gateway: Rc<Gateway>, listener: TcpListener) -> io::Result<()> {
    let free = Arc::new(Semaphore::new(MAX_INWARD));
    // The guest may still remember the ports that an earlier network process used.
    let mut ports = INWARD_PORTS
        .cycle()
        .skip(random() as usize % INWARD_PORTS.len());
    loop {
        let permit = free
            .clone()
            .acquire_owned()
            .await
            .map_err(io::Error::other)?;
        let Ok((host, _)) = listener.accept().await else {
            tokio::time::sleep(super::ACCEPT_RETRY).await;
            continue;
        };
        let mut keys = ports.by_ref().map(inward_key);
        let key = keys.find(|key| !gateway.has_flow(key));
        let key = key.expect("there are more ports than flows");
        let (own, stream) = (gateway.clone(), Stream::new(Priority::Control));
        let settings = stream.settings(&key, INWARD_BUFFER);
        let connection = Connection::connect(settings, &mut gateway.output.queue(), now());
        stream.connection.replace(Some(connection));
        gateway.add_flow(key, Receiver::Stream(stream.clone()), async move {
            relay(&own.output, &stream, host).await;
            drop(permit);
        });
    }
}

fn inward_key(port: u16) -> FlowKey {
    FlowKey {
        guest: (GUEST_V4, SSH_PORT).into(),
        remote: Endpoint {
            address: GATEWAY_V4.into(),
            protocol: Protocol::Tcp,
            port,
        },
        query: 0,
    }
}

async fn connect_to_any(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let (last, others) = addresses.split_last().ok_or(ErrorKind::NotFound)?;
    for address in others {
        if let Ok(Ok(host)) = timeout(FALLBACK_DELAY, TcpStream::connect(address)).await {
            return Ok(host);
        }
    }
    timeout(DIAL_LIMIT, TcpStream::connect(last)).await?
}

fn random() -> u64 {
    RandomState::new().hash_one(())
}
