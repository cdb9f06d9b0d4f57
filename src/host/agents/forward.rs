//! Passes connections from the host's loopback to a port in an agent's container.
//!
//! Each connection is one command in the guest, so the jail gains no port and no firewall rule.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::process::Child;

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, poll};

use crate::config::Agent;
use crate::host::instance::Instance;
use crate::protocol::agents::Phase;
use crate::util::{process, progress};

/// The guest's SSH server takes 64 commands at once. Further connections wait.
const MAX_CONNECTIONS: usize = 32;
const POLL_MILLISECONDS: u8 = 50;

pub struct Forward<'a> {
    jail: &'a Instance,
    agent: &'a Agent,
    port: u16,
    listener: TcpListener,
    open: Vec<(Child, TcpStream)>,
}

impl<'a> Forward<'a> {
    /// A `host_port` of 0 takes any free port.
    pub fn listen(jail: &'a Instance, agent: &'a Agent, host_port: u16, port: u16) -> Result<Self> {
        let phase = jail.phase(agent)?;
        ensure!(
            phase == Phase::Running,
            "{}",
            jail.not_running(agent, phase)
        );
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, host_port)).with_context(|| {
            format!("cannot listen on port {host_port}; choose another, as in `lever forward 18080:{port}`")
        })?;
        listener.set_nonblocking(true)?;
        Ok(Self {
            jail,
            agent,
            port,
            listener,
            open: Vec::new(),
        })
    }

    pub fn host_port(&self) -> Result<u16> {
        Ok(self.listener.local_addr()?.port())
    }

    /// Returns when Lever is interrupted.
    pub fn serve(mut self) -> Result<()> {
        let command = [
            &self.jail.helper_path()?,
            "forward",
            &self.agent.name,
            &self.port.to_string(),
        ];
        let command = command.map(str::to_owned);
        while !process::interrupted() {
            self.close_finished();
            let has_room = self.open.len() < MAX_CONNECTIONS;
            let events = if has_room {
                PollFlags::POLLIN
            } else {
                PollFlags::empty()
            };
            if !matches!(
                poll(
                    &mut [PollFd::new(self.listener.as_fd(), events)],
                    POLL_MILLISECONDS
                ),
                Ok(1)
            ) {
                continue;
            }
            let stream = match self.listener.accept() {
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::WouldBlock | ErrorKind::ConnectionAborted
                    ) =>
                {
                    continue;
                }
                accepted => accepted?.0,
            };
            stream.set_nonblocking(false)?;
            let _ = stream.set_nodelay(true);
            let in_guest = self.jail.root_command("/", &command, false)?;
            self.open
                .push((in_guest.spawn_on(stream.try_clone()?.into())?, stream));
        }
        Ok(())
    }

    fn close_finished(&mut self) {
        let (name, port) = (&self.agent.name, self.port);
        self.open.retain_mut(|(child, stream)| {
            let Ok(Some(status)) = child.try_wait() else {
                return true;
            };
            if !status.success() && !process::interrupted() {
                progress::say(format_args!(
                    "A connection to port {port} of {name} failed; is a server listening there?"
                ));
            }
            let _ = stream.shutdown(Shutdown::Write);
            false
        });
    }
}

impl Drop for Forward<'_> {
    fn drop(&mut self) {
        for (child, stream) in &mut self.open {
            let _ = (stream.shutdown(Shutdown::Both), child.kill(), child.wait());
        }
    }
}
