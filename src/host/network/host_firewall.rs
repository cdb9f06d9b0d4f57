//! The host's firewall, as the rest of Lever sees it: a client of the network process.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::messages::{HostRules, Request, Status};
use crate::util::process::STALL_LIMIT;

/// The name of the network process's control socket, in the machine's directory.
pub const SOCKET: &str = "network.sock";
const MAX_REPLY_BYTES: u64 = 4 << 20;

/// Whether a machine's packets pass a firewall on the host.
pub enum HostLayer {
    /// The backend has only the guest's firewall.
    Unsupported,
    /// An earlier release started the machine, with QEMU's user network.
    Missing,
    /// The network process has died, so the guest has no network.
    Dead,
    Running(HostFirewall),
}

#[derive(Debug, Clone)]
pub struct HostFirewall {
    machine_dir: PathBuf,
}

impl HostFirewall {
    pub fn new(machine_dir: &Path) -> Self {
        Self {
            machine_dir: machine_dir.to_owned(),
        }
    }

    pub fn status(&self) -> Result<Status> {
        self.ask(&Request::Status)
    }

    /// Returns once the rules are in force, and the flows that they forbid are closed.
    pub fn set_rules(&self, rules: &HostRules) -> Result<Status> {
        self.ask(&Request::SetRules(rules.clone()))
    }

    fn ask(&self, request: &Request) -> Result<Status> {
        self.exchange(request)
            .context("the network process does not answer; run `lever apply`")
    }

    fn exchange(&self, request: &Request) -> Result<Status> {
        // A socket's path is limited to about 100 bytes, and the directory's path may be longer.
        let dir = File::open(&self.machine_dir)?;
        let mut stream =
            UnixStream::connect(format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()))?;
        stream.set_read_timeout(Some(STALL_LIMIT))?;
        stream.set_write_timeout(Some(STALL_LIMIT))?;
        stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes())?;
        let mut reply = String::new();
        BufReader::new(stream.take(MAX_REPLY_BYTES)).read_line(&mut reply)?;
        Ok(serde_json::from_str(&reply)?)
    }
}
