//! Listeners for the guest to reach, or to fail to reach.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};

use socket2::SockRef;

use super::LIMIT;

/// A TCP listener and a UDP socket on one port of every address, in the calling thread's namespace.
pub struct Canary {
    pub tcp: TcpListener,
    pub udp: UdpSocket,
}

impl Canary {
    pub fn bind(port: u16) -> Self {
        let udp = UdpSocket::bind(("::", port)).unwrap();
        udp.set_read_timeout(Some(LIMIT)).unwrap();
        Self {
            tcp: listen(port),
            udp,
        }
    }

    #[track_caller]
    pub fn assert_untouched(&self) {
        self.tcp.set_nonblocking(true).unwrap();
        self.udp.set_nonblocking(true).unwrap();
        let errors = [self.tcp.accept().err(), self.udp.recv(&mut [0]).err()];
        let kinds = errors.map(|error| error.map(|error| error.kind()));
        assert_eq!(kinds, [Some(ErrorKind::WouldBlock); 2], "[TCP, UDP]");
        self.tcp.set_nonblocking(false).unwrap();
        self.udp.set_nonblocking(false).unwrap();
    }
}

/// Listens on every address of both families. `accept` fails after [`LIMIT`].
pub fn listen(port: u16) -> TcpListener {
    let listener = TcpListener::bind(("::", port)).unwrap();
    let socket = SockRef::from(&listener);
    socket.set_read_timeout(Some(LIMIT)).unwrap();
    listener
}

/// Fills the listener's queue, so that the kernel ignores further SYNs until the next `accept`.
/// Call this in the listener's namespace, and keep the connection that it returns.
pub fn fill_queue(listener: &TcpListener) -> TcpStream {
    SockRef::from(listener).listen(0).unwrap();
    TcpStream::connect(("127.0.0.1", listener.local_addr().unwrap().port())).unwrap()
}

#[track_caller]
pub fn accept(listener: &TcpListener) -> TcpStream {
    with_limits(listener.accept().expect("nothing connected").0)
}

pub fn with_limits(stream: TcpStream) -> TcpStream {
    stream.set_read_timeout(Some(LIMIT)).unwrap();
    stream.set_write_timeout(Some(LIMIT)).unwrap();
    stream
}

/// The address that a connection to a listener was made to.
pub fn dialled_address(accepted: &TcpStream) -> IpAddr {
    accepted.local_addr().unwrap().ip().to_canonical()
}

/// Answers each datagram with a copy.
pub fn echo_udp(address: SocketAddr) {
    let socket = UdpSocket::bind(address).unwrap();
    std::thread::spawn(move || {
        let mut data = vec![0; 1 << 16];
        while let Ok((length, client)) = socket.recv_from(&mut data) {
            socket.send_to(&data[..length], client).unwrap();
        }
    });
}

#[track_caller]
pub fn receive(socket: &UdpSocket) -> Vec<u8> {
    let mut data = vec![0; 1 << 16];
    let length = socket.recv(&mut data).expect("no datagram");
    data.truncate(length);
    data
}

#[track_caller]
pub fn assert_echoes(socket: &UdpSocket, data: &[u8]) {
    socket.send(data).unwrap();
    assert!(receive(socket) == data, "the echo differs");
}

/// Sends the data from one end of a connection, and requires that the other end reads it.
#[track_caller]
pub fn assert_carries(mut from: &TcpStream, mut to: &TcpStream, data: &[u8]) {
    let mut arrived = vec![0; data.len()];
    let read = std::thread::scope(|scope| {
        scope.spawn(move || from.write_all(data).unwrap());
        to.read_exact(&mut arrived)
    });
    read.expect("the data did not arrive");
    assert!(arrived == data, "the data changed on its way");
}

#[track_caller]
pub fn assert_connected(one: &TcpStream, other: &TcpStream) {
    assert_carries(one, other, b"there");
    assert_carries(other, one, b"and back");
}

/// Reads one byte. `Ok(0)` is the end of the stream.
pub fn next_read(mut stream: &TcpStream) -> Result<usize, ErrorKind> {
    stream.read(&mut [0]).map_err(|error| error.kind())
}
