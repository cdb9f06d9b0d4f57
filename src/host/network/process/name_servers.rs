//! Follows the host's name servers.
//!
//! Programs replace `/etc/resolv.conf` by renaming another file to it, so Landlock could allow it
//! only together with all of `/etc`. A child process reads it instead, and sends the addresses over
//! a socket. The child never reads anything from the guest or from its parent.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::net::if_::if_nametoindex;
use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::{ForkResult, fork};

use super::filter::DNS_PORT;

const POLL_MS: u16 = 500;
/// The C library uses no more than this many.
pub const MAX_SERVERS: usize = 3;

/// Starts the child, which sends a line of JSON at each change, and exits when the returned socket
/// closes. It closes `inherited`, so that those descriptors close when this process dies.
///
/// # Safety
///
/// The process must have only one thread.
pub unsafe fn start_watcher(inherited: &[RawFd]) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    // SAFETY: with one thread, the child may run any code.
    if let ForkResult::Parent { .. } = unsafe { fork() }? {
        return Ok(ours);
    }
    drop(ours);
    for &descriptor in inherited {
        // SAFETY: the child exits below, so the descriptor's owner never uses it again.
        unsafe { libc::close(descriptor) };
    }
    std::process::exit(watch(theirs).is_err().into())
}

pub fn read() -> Vec<SocketAddr> {
    let text = std::fs::read("/etc/resolv.conf").unwrap_or_default();
    parse(&String::from_utf8_lossy(&text))
}

fn watch(mut parent: UnixStream) -> io::Result<()> {
    let mut sent = Vec::new();
    loop {
        let servers = read();
        if servers != sent {
            writeln!(parent, "{}", serde_json::to_string(&servers)?)?;
            sent = servers;
        }
        // With no flags, only a hang-up ends the wait early.
        let mut hang_up = [PollFd::new(parent.as_fd(), PollFlags::empty())];
        if poll(&mut hang_up, POLL_MS).is_ok_and(|ready| ready > 0) {
            return Ok(());
        }
    }
}

/// As in the C library, a file that names no server means the local one.
fn parse(resolv_conf: &str) -> Vec<SocketAddr> {
    let words = resolv_conf
        .lines()
        .filter_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next());
    let mut servers = Vec::from_iter(words.filter_map(parse_server).take(MAX_SERVERS));
    if servers.is_empty() {
        servers.push((Ipv4Addr::LOCALHOST, DNS_PORT).into());
    }
    servers
}

/// A link-local address names its link, as in `fe80::1%eth0`.
fn parse_server(word: &str) -> Option<SocketAddr> {
    let (address, link) = word.split_once('%').unwrap_or((word, "0"));
    let mut server = SocketAddr::new(address.parse::<IpAddr>().ok()?, DNS_PORT);
    if let SocketAddr::V6(server) = &mut server {
        server.set_scope_id(link.parse().or_else(|_| if_nametoindex(link)).ok()?);
    }
    Some(server)
}

#[cfg(test)]
mod tests {
    fn servers(text: &str) -> Vec<String> {
        super::parse(text).iter().map(ToString::to_string).collect()
    }

    #[test]
    fn the_servers_are_those_that_the_host_would_try() {
        assert_eq!(servers("search example.org\n"), ["127.0.0.1:53"]);
        let text = "# nameserver 192.0.2.9\r\nnameserver\t127.0.0.53 # note\r\nnameserver x\n\
                    nameserver fe80::1%lo\nnameserver 2001:db8::1\nnameserver 192.0.2.4\n";
        assert_eq!(
            servers(text),
            ["127.0.0.53:53", "[fe80::1%1]:53", "[2001:db8::1]:53"]
        );
    }
}
