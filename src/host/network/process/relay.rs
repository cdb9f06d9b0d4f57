//! Copies the bytes of one TCP flow between the guest and a socket on the host, and passes on how
//! each direction ends.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use std::time::Duration;

use smoltcp::socket::tcp::{RecvError, Socket, State};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use super::link::Output;
use super::stream::Stream;
use super::wire::tcp::Connection;
use crate::util::process::check;

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(120);
/// After one end resets a connection, the other has this long to read what came before.
const RESET_GRACE: Duration = Duration::from_secs(10);
/// The guest's own keep-alives end at the gateway, so the host sends its own.
const HOST_KEEP_ALIVE: Duration = Duration::from_secs(120);
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

struct Relay {
    host: TcpStream,
    started: Instant,
    /// The host's peer will send no more.
    host_has_ended: bool,
    /// The guest's FIN has been passed on.
    guest_has_ended: bool,
    /// When the host's socket failed.
    failed: Option<Instant>,
}

/// What a relay waits for, besides a packet from the guest.
struct Wait {
    readable: bool,
    writable: bool,
    /// The link's queue is full.
    room: bool,
    delay: Duration,
}

/// The time, as smoltcp wants it.
pub fn now() -> smoltcp::time::Instant {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    smoltcp::time::Instant::from_micros(START.elapsed().as_micros() as i64)
}

/// If this future is dropped, as when a new policy forbids the flow, the host's peer gets a reset,
/// and whatever the host has not yet sent is discarded.
pub async fn relay(output: &Output, stream: &Stream, host: TcpStream) {
    // These fail only on a connection that is already broken, which the first read then shows.
    let options = SockRef::from(&host);
    let _ = options.set_linger(Some(Duration::ZERO));
    let _ = options.set_tcp_nodelay(true);
    let _ = options.set_tcp_keepalive(&TcpKeepalive::new().with_time(HOST_KEEP_ALIVE));
    let mut relay = Relay {
        host,
        started: Instant::now(),
        host_has_ended: false,
        guest_has_ended: false,
        failed: None,
    };
    while let Some(wait) = relay.step(output, stream) {
        tokio::select! {
            biased;
            () = stream.received.notified() => {}
            _ = relay.host.readable(), if wait.readable => {}
            _ = relay.host.writable(), if wait.writable => {}
            () = output.drained(), if wait.room => {}
            () = sleep(wait.delay), if !wait.room => {}
        }
    }
    if let Some(connection) = stream.connection.take() {
        let _ = relay.finish(connection).await;
    }
}

impl Relay {
    /// Moves what can be moved now. Returns `None` once the guest's side has closed.
    fn step(&mut self, output: &Output, stream: &Stream) -> Option<Wait> {
        let mut connection = stream.connection.borrow_mut();
        let connection = connection.as_mut()?;
        let socket = connection.socket();
        if matches!(socket.state(), State::SynSent | State::SynReceived) {
            if self.started.elapsed() > HANDSHAKE_LIMIT {
                socket.abort();
            }
        } else {
            self.copy_to_host(socket);
            self.copy_to_guest(socket);
            self.pass_on_ends(socket);
        }

        let mut queue = output.queue();
        let due = connection.transmit(&mut queue, now());
        let socket = connection.socket();
        let is_full = !queue.has_room(stream.priority);
        // A closed socket still has an endpoint while its reset waits to be sent.
        let has_closed = match socket.state() {
            State::Closed => socket.remote_endpoint().is_none(),
            State::TimeWait => !is_full,
            // A reset during the handshake makes smoltcp listen again.
            State::Listen => true,
            _ => false,
        };
        let longest = self.failed.map_or(LONGEST_SLEEP, |_| RESET_GRACE);
        (!has_closed).then(|| Wait {
            readable: !self.host_has_ended && socket.can_send(),
            writable: socket.can_recv(),
            room: is_full,
            delay: due.map_or(longest, |due| longest.min(due.into())),
        })
    }

    fn copy_to_host(&mut self, socket: &mut Socket) {
        while socket.can_recv() {
            let written = socket.recv(|data| match self.host.try_write(data) {
                Ok(length) => (length, Ok(())),
                Err(error) if error.kind() == ErrorKind::WouldBlock => (0, Err(error)),
                // Discard the data, so that the guest goes on to read what the peer sent.
                Err(error) => (data.len(), Err(error)),
            });
            match written {
                Ok(Ok(())) => {}
                Ok(Err(error)) if error.kind() != ErrorKind::WouldBlock => self.fail(),
                _ => return,
            }
        }
    }

    fn copy_to_guest(&mut self, socket: &mut Socket) {
        while !self.host_has_ended && socket.can_send() {
            let read = socket.send(|space| {
                let read = self.host.try_read(space);
                (*read.as_ref().unwrap_or(&0), read)
            });
            match read {
                Ok(Ok(length)) => self.host_has_ended = length == 0,
                Ok(Err(error)) if error.kind() != ErrorKind::WouldBlock => {
                    self.host_has_ended = true;
                    self.fail();
                }
                _ => return,
            }
        }
    }

    fn pass_on_ends(&mut self, socket: &mut Socket) {
        if !self.guest_has_ended && has_read_to_fin(socket) {
            self.guest_has_ended = true;
            let _ = SockRef::from(&self.host).shutdown(Shutdown::Write);
        }
        // Once both ends have closed, smoltcp ignores window updates. So it must have sent its data.
        let may_close = socket.state() != State::CloseWait || socket.send_queue() == 0;
        match self.failed {
            None if self.host_has_ended && may_close => socket.close(),
            None => {}
            Some(failed) => {
                let is_delivered = self.host_has_ended && socket.send_queue() == 0;
                if is_delivered || failed.elapsed() >= RESET_GRACE {
                    socket.abort();
                }
            }
        }
    }

    fn fail(&mut self) {
        self.failed.get_or_insert_with(Instant::now);
    }

    /// Delivers the rest of the guest's data, and then closes as the guest did.
    async fn finish(mut self, mut connection: Connection) -> io::Result<()> {
        let socket = connection.socket();
        let mut rest = vec![0; socket.recv_queue()];
        let _ = socket.recv_slice(&mut rest);
        let is_orderly = has_read_to_fin(socket);
        drop(connection);
        if !is_orderly {
            return timeout(RESET_GRACE, self.deliver(&rest)).await?;
        }
        self.deliver(&rest).await?;
        SockRef::from(&self.host).set_linger(None)
    }

    /// Waits until the peer has acknowledged everything. The kernel would go on sending from a
    /// closed socket, where no new policy could stop it and no limit would count it.
    async fn deliver(&mut self, data: &[u8]) -> io::Result<()> {
        self.host.write_all(data).await?;
        let mut delay = Duration::from_millis(1);
        while unacknowledged_bytes(&self.host)? > 0 && self.host.peer_addr().is_ok() {
            sleep(delay).await;
            delay = (2 * delay).min(Duration::from_millis(250));
        }
        Ok(())
    }
}

fn unacknowledged_bytes(socket: &TcpStream) -> io::Result<libc::c_int> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`, and the descriptor is open.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) })?;
    Ok(bytes)
}

fn has_read_to_fin(socket: &mut Socket) -> bool {
    socket.recv_slice(&mut []) == Err(RecvError::Finished)
}
