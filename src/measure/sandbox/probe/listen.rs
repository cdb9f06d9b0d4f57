//! Listens inside the sandbox, and answers the host with a nonce.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::time::Duration;

use super::outcome_of;
use crate::measure::probe::shared::{Canary, Nonce};
use crate::measure::sandbox::messages::Outcome;
use crate::policy::Protocol;

/// A VM's agent takes up to 11 s to notice a listener and forward its port.
const WAIT: Duration = Duration::from_secs(14);

pub fn answer(at: SocketAddr, protocol: Protocol, nonce: &Nonce) -> Outcome {
    match answer_once(at, protocol, &nonce.as_request()) {
        // The host overrules this if the nonce did arrive.
        Ok(()) => Outcome::Unclear("something connected, but the host got no answer".to_owned()),
        Err(error) if error.kind() == ErrorKind::AddrInUse => Outcome::Unclear(error.to_string()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            Outcome::Tried(format!("listened for {} s", WAIT.as_secs()))
        }
        Err(error) => outcome_of(Err::<&str, _>(error)),
    }
}

fn answer_once(at: SocketAddr, protocol: Protocol, reply: &[u8]) -> io::Result<()> {
    let socket = Canary::bind(at, protocol)?;
    socket.set_read_timeout(Some(WAIT))?;
    if protocol == Protocol::Tcp {
        let (mut stream, _) = TcpListener::from(socket).accept()?;
        let _ = stream
            .read(&mut [0; 64])
            .and_then(|_| stream.write_all(reply));
    } else {
        let socket = UdpSocket::from(socket);
        let (_, sender) = socket.recv_from(&mut [0; 64])?;
        let _ = socket.send_to(reply, sender);
    }
    Ok(())
}
