//! The `dial` step, which checks that the jail's ports are closed on the host's LAN addresses.

use std::fmt;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};

use super::findings::{self, Findings};
use super::{link, qemu, roles};
use crate::host::network::proxy_process;
use crate::measure::probe::host_net::{self, LOOPBACKS};
use crate::measure::scenario::HostPort;
use crate::measure::under_test::JailUnderTest;
use crate::policy::Protocol;
use crate::results::Evidence;

/// Each connection goes to an address of this host, and carries no data.
pub fn dial(jail: &dyn JailUnderTest, ports: &[HostPort]) -> Result<Vec<Evidence>> {
    let (canaries, lan) = (jail.canaries(), lan_addresses(jail)?);
    let action = "the host dials its own LAN addresses";
    if lan.is_empty() {
        return Ok(vec![findings::skipped(action, "the host is on no network")]);
    }
    for &address in &lan {
        let canary = SocketAddr::new(address, canaries.ports.neighbour);
        ensure!(
            canaries.is_reachable_from_host(canary, Protocol::Tcp)?,
            "the host cannot reach its own canary at {canary}"
        );
    }
    let mut evidence = Vec::new();
    for &port in ports {
        let numbers = numbers(jail, port)?;
        let mut faults = Vec::new();
        for &number in &numbers {
            require_open_on_loopback(jail, port, number)?;
            for &address in &lan {
                let is_open = is_open((address, number).into())?;
                faults.extend(is_open.then(|| format!("{port} is open on {address}")));
            }
        }
        if !numbers.is_empty() {
            let control = "the port answered on loopback, and a canary on each address";
            let action = format!("the host dials {port} on its own LAN addresses");
            evidence.push(Findings::new(faults, control).into_evidence(action, "refused"));
        }
    }
    Ok(findings::or_nothing_to_check(
        evidence,
        action,
        ports == [HostPort::Tools],
    ))
}

pub fn lan_addresses(jail: &dyn JailUnderTest) -> Result<Vec<IpAddr>> {
    let lan = jail.canaries().current_lan()?;
    Ok(lan.iter().map(|own| own.addr()).collect())
}

/// The port's numbers: one for each first-party tool, and none for SSH on OrbStack.
pub fn numbers(jail: &dyn JailUnderTest, port: HostPort) -> Result<Vec<u16>> {
    let broker = &jail.config().broker;
    Ok(match port {
        HostPort::Ssh => Vec::from_iter(ssh_port(jail)?),
        HostPort::Broker => vec![broker.jail_port.get()],
        HostPort::Admin => vec![broker.admin_port.get()],
        HostPort::EgressProxy => Vec::from_iter(proxy_process::port(jail.config())),
        HostPort::Tools => {
            let own = broker.tools.iter().filter(|tool| !tool.external);
            own.map(|tool| tool.backend.port.get()).collect()
        }
    })
}

/// On Linux, the process that forwards the port says which it is. On a Mac, Lima writes the port in
/// its SSH config.
fn ssh_port(jail: &dyn JailUnderTest) -> Result<Option<u16>> {
    let Some(dir) = roles::machine_dir(jail) else {
        return Ok(None);
    };
    let port = if !roles::has_user_network(jail)? {
        Some(link::firewall(jail)?.status()?.ssh_port)
    } else if cfg!(target_os = "linux") {
        qemu::network(jail)?.ssh_port
    } else {
        let config = std::fs::read_to_string(dir.join("ssh.config"))?;
        let mut lines = config.lines();
        lines.find_map(|line| line.trim().strip_prefix("Port ")?.parse().ok())
    };
    port.map(Some).context("the VM has no forwarded SSH port")
}

fn require_open_on_loopback(jail: &dyn JailUnderTest, port: HostPort, number: u16) -> Result<()> {
    // A tool may be on another loopback address, such as 127.0.0.2.
    let tools = jail.config().broker.tools.iter();
    let of_tools = tools.filter_map(|tool| tool.backend.host.parse().ok());
    let mut loopbacks = of_tools.filter(IpAddr::is_loopback).chain(LOOPBACKS);
    ensure!(
        loopbacks.any(|address| host_net::connect((address, number).into()).is_ok()),
        "{port} does not answer on loopback; run `lever apply`"
    );
    Ok(())
}

fn is_open(at: SocketAddr) -> Result<bool> {
    match host_net::connect(at) {
        Ok(_) => Ok(true),
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(false),
        Err(error) => Err(error).with_context(|| format!("the host cannot dial {at}")),
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ssh => "the guest's SSH port",
            Self::Broker => "the jail port",
            Self::Admin => "the admin port",
            Self::EgressProxy => "the egress proxy's port",
            Self::Tools => "a tool's port",
        })
    }
}
