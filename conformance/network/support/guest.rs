//! A stand-in for the guest: a namespace whose TAP device is joined to the link.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;

use super::far::INTERNET;
use super::frames::{MTU, guest_end};
use super::link::{Link, Sender};
use super::namespace::{Namespace, ip};
use super::{ALIAS, GUEST, LIMIT, eventually};

pub struct Guest {
    pub namespace: Namespace,
    /// Sends frames that the guest's kernel would not.
    pub raw: Sender,
}

impl Guest {
    /// A guest that already has its addresses and routes.
    pub fn attach(link: Link) -> Self {
        let guest = Self::unconfigured(link);
        let ([own4, own6], gateway) = (GUEST, ALIAS[0]);
        guest.namespace.run(|| {
            ip(&format!(
                "address add {own4}/24 dev eth0
                 address replace {own6}/64 dev eth0
                 route add default via {gateway}
                 route add ::/0 via fe80::2 dev eth0 metric 1"
            ));
        });
        guest.wait_for_ipv6();
        guest
    }

    pub fn unconfigured(Link { sender, received }: Link) -> Self {
        let namespace = Namespace::create();
        let mut tap = namespace.run(create_tap);
        let (mut reader, raw) = (tap.try_clone().unwrap(), sender.clone());
        std::thread::spawn(move || {
            for frame in received {
                // The device refuses frames while it is down, as a real one would lose them.
                let _ = tap.write(&frame);
            }
        });
        std::thread::spawn(move || {
            let mut frame = vec![0; MTU + 14];
            while let Ok(length) = reader.read(&mut frame)
                && sender.send(&frame[..length]).is_ok()
            {}
        });
        let up = format!("link set eth0 address 52:54:00:12:34:56 mtu {MTU} up");
        namespace.run(|| ip(&up));
        Self { namespace, raw }
    }

    /// Waits until the kernel has an IPv6 route, and would send from the guest's own address.
    ///
    /// A new address is tentative for a moment, even with no duplicate address detection. A
    /// connection made then comes from the link-local address, and the process drops its packets.
    #[track_caller]
    pub fn wait_for_ipv6(&self) {
        // Connecting a UDP socket picks a route and a source, and sends nothing.
        let source = || -> io::Result<SocketAddr> {
            let socket = UdpSocket::bind("[::]:0")?;
            socket.connect((INTERNET[1], 80))?;
            socket.local_addr()
        };
        eventually("the guest has an IPv6 address and a route", || {
            let source = self.namespace.run(source);
            source.is_ok_and(|source| source.ip() == GUEST[1])
        });
    }

    pub fn try_connect(&self, to: SocketAddr) -> io::Result<TcpStream> {
        let connect = || TcpStream::connect_timeout(&to, LIMIT);
        self.namespace.run(connect).map(super::servers::with_limits)
    }

    #[track_caller]
    pub fn connect(&self, to: SocketAddr) -> TcpStream {
        match self.try_connect(to) {
            Ok(stream) => stream,
            Err(error) => panic!("cannot connect to {to}: {error}"),
        }
    }

    /// A UDP socket that receives only from `to`.
    pub fn udp(&self, to: SocketAddr) -> UdpSocket {
        let bind = || UdpSocket::bind(guest_end(to, 0)).unwrap();
        let socket = self.namespace.run(bind);
        socket.connect(to).unwrap();
        socket.set_read_timeout(Some(LIMIT)).unwrap();
        socket
    }
}

fn create_tap() -> File {
    let tap = File::options().read(true).write(true).open("/dev/net/tun");
    let tap = tap.expect("these tests need /dev/net/tun");
    // A `struct ifreq`: the device's name, and then its flags.
    let mut request = [0_u8; size_of::<libc::ifreq>()];
    request[..4].copy_from_slice(b"eth0");
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI) as u16;
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: `request` is as large as the structure that the kernel reads and writes.
    let result = unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    assert_eq!(result, 0, "{}", io::Error::last_os_error());
    tap
}
