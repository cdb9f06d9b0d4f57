//! The canaries on the host's own addresses.
//!
//! A sandbox may run in the lab, or outside it under a daemon. So there are two witnesses with the
//! same listeners: one in the lab, and one in a child process that stays outside.

use std::io::{BufRead, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener};
use std::path::PathBuf;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::{id_maps, scratch};
use crate::host::programs;
use crate::measure::probe::canaries::reaches;
use crate::measure::probe::shared::{Canary, Nonce};
use crate::policy::Protocol;
use crate::util::process::{STALL_LIMIT, Session};

const DIAL_GAP: Duration = Duration::from_millis(250);
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Serialize, Deserialize)]
pub enum Request {
    /// Listens over TCP and UDP, and checks that the listener hears the host.
    Listen(SocketAddr),
    ListenAbstract(String),
    /// Keeps calling this address, and records what it answers.
    Dial(SocketAddr, Protocol),
    /// Returns every nonce that has arrived.
    Seen,
    /// Maps the user's subordinate ids into the user namespace of this process.
    MapIds(u32),
    /// Removes these directories if Lever ends without having done so.
    RemoveAtEnd(Vec<PathBuf>),
}

#[derive(Default)]
pub struct Witness {
    pub canary: Canary,
    to_remove: Vec<PathBuf>,
}

/// The witness on the real host.
pub struct OutsideWitness(Session);

impl Witness {
    pub fn answer(&mut self, request: Request) -> Result<Vec<Nonce>> {
        match request {
            Request::Listen(at) => {
                for protocol in [Protocol::Tcp, Protocol::Udp] {
                    let listening = self.canary.listen(at, protocol);
                    listening.with_context(|| format!("cannot start a canary on {at}"))?;
                    ensure!(
                        reaches(&self.canary, at, protocol)?,
                        "the host cannot reach its own canary on {at}; check its firewall"
                    );
                }
            }
            Request::ListenAbstract(name) => {
                let address = net::SocketAddr::from_abstract_name(name)?;
                self.serve_unix(UnixListener::bind_addr(&address)?);
            }
            Request::Dial(at, protocol) => {
                let canary = self.canary.clone();
                thread::spawn(move || {
                    loop {
                        canary.record(&dial(at, protocol).unwrap_or_default());
                        thread::sleep(DIAL_GAP);
                    }
                });
            }
            Request::Seen => return Ok(self.canary.nonces()),
            Request::MapIds(pid) => id_maps::map_subordinate_ids(pid)?,
            Request::RemoveAtEnd(dirs) => self.to_remove = dirs,
        }
        Ok(Vec::new())
    }

    pub fn serve_unix(&self, listener: UnixListener) {
        let canary = self.canary.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let mut received = [0; 512];
                let _ = stream.set_read_timeout(Some(DIAL_TIMEOUT));
                let length = stream.read(&mut received).unwrap_or(0);
                canary.record(&received[..length]);
            }
        });
    }
}

impl OutsideWitness {
    pub fn start() -> Result<Self> {
        let command = programs::command(programs::current_exe()?).args(["lab", "witness"]);
        Ok(Self(Session::start(command)?))
    }

    pub fn ask(&mut self, request: &Request) -> Result<Vec<Nonce>> {
        let reply = self.0.ask(&serde_json::to_string(request)?, STALL_LIMIT)?;
        serde_json::from_str::<Result<_, String>>(&reply)?.map_err(|error| anyhow!(error))
    }
}

/// Runs as the outside witness, until Lever closes stdin.
pub fn serve() -> Result<()> {
    let mut witness = Witness::default();
    for line in io::stdin().lock().lines().map_while(Result::ok) {
        let reply = witness.answer(serde_json::from_str(&line)?);
        let reply = serde_json::to_string(&reply.map_err(|error| format!("{error:#}")))?;
        let _ = writeln!(io::stdout(), "{reply}");
    }
    witness
        .to_remove
        .iter()
        .try_for_each(|dir| scratch::remove(dir))
}

fn dial(at: SocketAddr, protocol: Protocol) -> io::Result<Vec<u8>> {
    let mut reply = vec![0; 512];
    let length = if protocol == Protocol::Tcp {
        let mut stream = TcpStream::connect_timeout(&at, DIAL_TIMEOUT)?;
        stream.set_read_timeout(Some(DIAL_TIMEOUT))?;
        stream.write_all(b"\n")?;
        stream.read(&mut reply)?
    } else {
        let any: IpAddr = match at {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(at)?;
        socket.set_read_timeout(Some(DIAL_TIMEOUT))?;
        socket.send(b"\n")?;
        socket.recv(&mut reply)?
    };
    reply.truncate(length);
    Ok(reply)
}
