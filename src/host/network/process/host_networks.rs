//! Follows the networks that the host is attached to, through the kernel's notices.

use std::cell::Cell;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;

use ipnet::IpNet;
use nix::sys::socket::{NetlinkAddr, bind};
use socket2::{SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::net::UdpSocket;

use crate::host::network::addresses;

/// Subscribes to changes of the host's addresses.
pub fn subscribe() -> io::Result<Socket> {
    let route = Some(libc::NETLINK_ROUTE.into());
    let socket = Socket::new(libc::AF_NETLINK.into(), Type::RAW.nonblocking(), route)?;
    let groups = libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR | libc::RTMGRP_LINK;
    bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups as u32))?;
    Ok(socket)
}

pub struct HostNetworks {
    /// The netlink socket. Tokio can wait for it as for any datagram socket.
    notices: UdpSocket,
    is_stale: Cell<bool>,
}

impl HostNetworks {
    pub fn new(notices: Socket) -> io::Result<Self> {
        Ok(Self {
            notices: UdpSocket::from_std(notices.into())?,
            is_stale: true.into(),
        })
    }

    /// Calls `on_notice` now, and again whenever a notice may have come.
    pub async fn watch(&self, on_notice: impl Fn()) -> io::Result<()> {
        let wait_again = || {
            on_notice();
            Err(ErrorKind::WouldBlock.into())
        };
        on_notice();
        self.notices.async_io(Interest::READABLE, wait_again).await
    }

    /// Returns the host's networks, if they may have changed since the last call. If they cannot
    /// be read, every address counts as the host's LAN until a later call succeeds.
    pub fn read_if_changed(&self) -> Option<Vec<IpNet>> {
        loop {
            match (&*SockRef::from(&self.notices)).read(&mut [0]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // The kernel reports lost notices as an error.
                Err(error) if error.raw_os_error() != Some(libc::ENOBUFS) => {
                    self.is_stale.set(true);
                    break;
                }
                _ => self.is_stale.set(true),
            }
        }
        if !self.is_stale.get() {
            return None;
        }
        let read = addresses::on_link();
        self.is_stale.set(read.is_err());
        Some(
            read.unwrap_or_else(|_| {
                vec![IpNet::V4(Default::default()), IpNet::V6(Default::default())]
            }),
        )
    }
}
