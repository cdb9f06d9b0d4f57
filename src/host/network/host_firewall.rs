//! The host's firewall, as the rest of Lever sees it: a client of the network process.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;

use super::firewall::allowed_ports;
use super::messages::{HostRules, Request, Status};
use crate::config::UncheckedConfig;
use crate::host::backend::RESTART;
use crate::host::instance::Instance;

/// The name of the network process's control socket, in the machine's directory.
pub const SOCKET: &str = "network.sock";
pub const DEAD_MESSAGE: &str =
    "the network process has died, so the guest has no network; run `lever apply`";
const ANSWER_LIMIT: Duration = Duration::from_secs(60);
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

/// The host's firewall of a running machine, compared with its config.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum HostFirewallState {
    Unsupported,
    Missing,
    Dead,
    Differs,
    Verified,
}

#[derive(Debug, Clone)]
pub struct HostFirewall {
    machine_dir: PathBuf,
}

/// The rules that a config asks for.
pub fn rules_for(config: &UncheckedConfig) -> HostRules {
    HostRules {
        posture: config.egress,
        ports: allowed_ports(config),
        denied: config.denied_ranges(),
        exceptions: Vec::new(),
    }
}

impl Instance {
    /// Asks nothing of the guest. The machine must be running.
    pub fn host_firewall_state(&self) -> Result<HostFirewallState> {
        Ok(match self.backend.host_firewall()? {
            HostLayer::Unsupported => HostFirewallState::Unsupported,
            HostLayer::Missing => HostFirewallState::Missing,
            HostLayer::Dead => HostFirewallState::Dead,
            HostLayer::Running(firewall) if firewall.status()?.rules == rules_for(&self.config) => {
                HostFirewallState::Verified
            }
            HostLayer::Running(_) => HostFirewallState::Differs,
        })
    }

    /// Gives the config's rules to the network process, if one is running.
    pub(in crate::host) fn enforce_on_host(&self) -> Result<()> {
        if let HostLayer::Running(firewall) = self.backend.host_firewall()? {
            firewall.set_rules(&rules_for(&self.config))?;
        }
        Ok(())
    }
}

impl HostFirewallState {
    /// Says what the machine's network is.
    pub fn describe(self) -> String {
        match self {
            Self::Unsupported => "filtered only in the guest".to_owned(),
            Self::Missing => format!(
                "not filtered on the host, because an earlier release started this machine, so \
                 guest root can get past the firewall; {RESTART}"
            ),
            Self::Dead => DEAD_MESSAGE.to_owned(),
            Self::Differs => {
                "filtered on the host, but not as the config says; run `lever apply`".to_owned()
            }
            Self::Verified => "filtered on the host, verified".to_owned(),
        }
    }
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
        stream.set_read_timeout(Some(ANSWER_LIMIT))?;
        stream.set_write_timeout(Some(ANSWER_LIMIT))?;
        stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes())?;
        let mut reply = String::new();
        BufReader::new(stream.take(MAX_REPLY_BYTES)).read_line(&mut reply)?;
        Ok(serde_json::from_str(&reply)?)
    }
}
