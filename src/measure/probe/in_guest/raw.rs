//! Writes whole Ethernet frames to the guest's network interface, past its routes and its firewall.

use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};

use super::attempt::default_interface;
use crate::util::process::check;

/// Each frame is in hexadecimal.
pub fn send_frames(frames: &[String]) -> Result<()> {
    let link = default_interface(Ipv4Addr::UNSPECIFIED.into())?;
    let socket = Socket::new(Domain::PACKET, Type::RAW, None)?;
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: 0,
        sll_ifindex: nix::net::if_::if_nametoindex(link.as_str())? as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let length = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the pointer and the length describe `address`, which outlives the call.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), length) })?;
    for frame in frames {
        socket
            .send(&hex::decode(frame)?)
            .context("cannot send a raw frame")?;
    }
    Ok(())
}
