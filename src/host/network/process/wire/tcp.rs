//! The gateway's end of one TCP connection with the guest.
//!
//! Each connection has a smoltcp interface of its own. A shared interface would search all of its
//! sockets for every packet.

use std::net::SocketAddr;

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, Checksum, Device, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{EthernetProtocol, HardwareAddress, IpCidr};

use super::MTU;
use super::queue::{FrameQueue, Priority, ethertype_of};

/// A guest that has forgotten a connection, as after a reboot, answers a keep-alive with a reset.
/// There is no timeout, because a guest may be paused for any length of time.
const KEEP_ALIVE: Duration = Duration::from_secs(120);

/// A larger window needs scaling. smoltcp rounds a scaled window down, so that its edge can move
/// back, and a connection can then lose bytes or hang.
const MAX_WINDOW: usize = u16::MAX as usize;

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub guest: SocketAddr,
    /// The address that the guest sees at the other end. It must be unicast.
    pub remote: SocketAddr,
    /// The size of each direction's buffer. That for the guest's data is at most [`MAX_WINDOW`].
    pub buffer_bytes: usize,
    pub priority: Priority,
    /// Chooses the first sequence number.
    pub seed: u64,
}

pub struct Connection {
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    settings: Settings,
}

impl Connection {
    /// Waits for the guest's SYN, which the caller passes to [`Self::receive`].
    pub fn listen(settings: Settings, queue: &mut FrameQueue, now: Instant) -> Self {
        let mut connection = Self::new(settings, queue, now);
        let listening = connection.socket().listen(settings.remote);
        listening.expect("the socket is new, and the port is not 0");
        connection
    }

    /// Opens a connection to the guest.
    pub fn connect(settings: Settings, queue: &mut FrameQueue, now: Instant) -> Self {
        let mut connection = Self::new(settings, queue, now);
        let socket = connection.sockets.get_mut::<Socket>(connection.handle);
        let context = connection.interface.context();
        let connecting = socket.connect(context, settings.guest, settings.remote);
        connecting.expect("the socket is new, and both ends are specified");
        connection
    }

    pub fn socket(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    /// Takes one IP packet from the guest.
    pub fn receive(&mut self, packet: &[u8], queue: &mut FrameQueue, now: Instant) {
        let mut link = Link::new(&self.settings, Some(packet), queue);
        self.interface
            .poll_ingress_single(now, &mut link, &mut self.sockets);
    }

    /// Queues the segments that are due, as far as the queue has room. Returns the time until the
    /// next one is due.
    pub fn transmit(&mut self, queue: &mut FrameQueue, now: Instant) -> Option<Duration> {
        let mut link = Link::new(&self.settings, None, queue);
        self.interface.poll(now, &mut link, &mut self.sockets);
        self.interface.poll_delay(now, &self.sockets)
    }

    fn new(settings: Settings, queue: &mut FrameQueue, now: Instant) -> Self {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = settings.seed;
        let mut interface = Interface::new(config, &mut Link::new(&settings, None, queue), now);
        interface.update_ip_addrs(|addresses| {
            addresses.extend([IpCidr::new(settings.remote.ip().into(), 0)]);
        });
        let buffer = |bytes| SocketBuffer::new(vec![0; bytes]);
        let received = buffer(settings.buffer_bytes.min(MAX_WINDOW));
        let mut socket = Socket::new(received, buffer(settings.buffer_bytes));
        // The programs at the two real ends have already chosen how to batch their writes.
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        socket.set_keep_alive(Some(KEEP_ALIVE));
        let mut sockets = SocketSet::new(Vec::with_capacity(1));
        Self {
            interface,
            handle: sockets.add(socket),
            sockets,
            settings,
        }
    }
}

/// The link as smoltcp sees it during one call: at most one packet in, and the queue out.
struct Link<'a> {
    incoming: Option<&'a [u8]>,
    queue: &'a mut FrameQueue,
    ethertype: EthernetProtocol,
    priority: Priority,
}

struct Incoming<'a>(&'a [u8]);

/// Has no queue if the queue is full. The segment is then lost, and TCP recovers.
struct Outgoing<'a>(Option<&'a mut FrameQueue>, EthernetProtocol);

impl<'a> Link<'a> {
    fn new(settings: &Settings, incoming: Option<&'a [u8]>, queue: &'a mut FrameQueue) -> Self {
        Self {
            incoming,
            queue,
            ethertype: ethertype_of(settings.guest.ip()),
            priority: settings.priority,
        }
    }

    fn outgoing(&mut self) -> Outgoing<'_> {
        let has_room = self.queue.has_room(self.priority);
        Outgoing(has_room.then_some(self.queue), self.ethertype)
    }
}

impl Device for Link<'_> {
    type RxToken<'a>
        = Incoming<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Outgoing<'a>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Incoming<'_>, Outgoing<'_>)> {
        Some((Incoming(self.incoming.take()?), self.outgoing()))
    }

    fn transmit(&mut self, _: Instant) -> Option<Outgoing<'_>> {
        Some(self.outgoing()).filter(|outgoing| outgoing.0.is_some())
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU;
        capabilities.checksum.ipv4 = Checksum::Tx;
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}

impl phy::RxToken for Incoming<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for Outgoing<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        match self.0 {
            Some(queue) => queue.push_with(self.1, length, fill),
            None => fill(&mut vec![0; length]),
        }
    }
}
