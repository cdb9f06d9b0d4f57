//! Asks the running QEMU about its sandbox, its processors and its network.

use std::os::fd::RawFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::findings::{self, Findings};
use super::roles;
use crate::measure::procfs::Process;
use crate::measure::scenario::Role;
use crate::measure::under_test::JailUnderTest;
use crate::results::Evidence;

pub const MONITOR: &str = "qmp.sock";
pub const NO_QEMU: &str = "this VM does not run in QEMU";
/// The groups of system calls that QEMU's sandbox must deny.
const DENIED: [&str; 4] = ["obsolete", "elevateprivileges", "spawn", "resourcecontrol"];

/// What QEMU's user network has open on the host.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Network {
    /// The port that is forwarded to the guest's port 22.
    pub ssh_port: Option<u16>,
    /// The descriptors of the UDP sockets that carry flows from the guest.
    pub udp_flows: Vec<u32>,
}

pub fn check_sandbox(jail: &dyn JailUnderTest) -> Result<Evidence> {
    let action = "the host reads QEMU's seccomp filters and options";
    let Some(qemu) = process(jail)? else {
        return Ok(findings::skipped(action, NO_QEMU));
    };
    // In a container every process inherits a filter, and on the `qemu` backend Lever adds one to
    // each of the VM's processes. So compare QEMU with a process that the same command started.
    let mut others = roles::find(jail, Role::FileServer)?;
    others.extend(roles::find(jail, Role::LimaAgent)?);
    let other = others.pop().unwrap_or(Process::this());
    // Before Linux 5.9 the kernel does not count filters, so QEMU's options have to decide.
    let has_counts = other.status()?.field("Seccomp_filters").is_ok();
    let inherited = if has_counts {
        other.fewest_filters()?
    } else {
        0
    };

    let fewest = qemu.fewest_filters()?;
    let mut faults = Vec::from_iter((fewest <= inherited).then(|| "no filter".to_owned()));
    let allowed = not_denied(&qemu.arguments()?);
    faults.extend(allowed.iter().map(|group| format!("allows {group}")));
    let control = "a process without QEMU's sandbox has fewer filters";
    Ok(Findings::new(faults, control).into_evidence(action, "sandboxed"))
}

pub fn check_nested_virt(jail: &dyn JailUnderTest) -> Result<Evidence> {
    let action = "the host asks QEMU whether the guest can run VMs";
    if process(jail)?.is_none() {
        return Ok(findings::skipped(action, NO_QEMU));
    }
    let dir = roles::machine_dir(jail).context(NO_QEMU)?;
    let mut properties = Vec::new();
    if cfg!(target_arch = "x86_64") {
        let cpus = ask(&dir, "query-cpus-fast", json!({}))?;
        for cpu in cpus.as_array().into_iter().flatten() {
            properties.extend(["vmx", "svm"].map(|flag| (cpu["qom-path"].clone(), flag)));
        }
    } else {
        properties.push((json!("/machine"), "virtualization"));
    }
    ensure!(!properties.is_empty(), "QEMU lists no CPU");
    let mut offered = std::collections::BTreeSet::new();
    for (path, property) in properties {
        let value = ask(&dir, "qom-get", json!({"path": path, "property": property}))?;
        let is_on = value.as_bool();
        if is_on.with_context(|| format!("QEMU's `{property}` is {value}"))? {
            offered.insert(format!("{property} is on"));
        }
    }
    if jail.config().resources.nested_virt {
        offered.clear();
    }
    let found = Findings::new(offered, "QEMU reported each flag");
    Ok(found.into_evidence(action, "only if the config sets nested_virt"))
}

/// Call this only if QEMU has a user network.
pub fn network(jail: &dyn JailUnderTest) -> Result<Network> {
    let dir = roles::machine_dir(jail).context(NO_QEMU)?;
    Ok(parse_network(&run_command(&dir, "info usernet")?))
}

/// Runs a command of QEMU's human monitor, and returns what it prints.
pub fn run_command(dir: &Path, line: &str) -> Result<String> {
    let printed = ask(dir, "human-monitor-command", json!({"command-line": line}))?;
    Ok(printed.as_str().unwrap_or_default().to_owned())
}

/// The uid and gid that QEMU runs as.
pub fn owner(jail: &dyn JailUnderTest) -> Result<(u32, u32)> {
    let status = process(jail)?.context(NO_QEMU)?.status()?;
    let mut ids = status
        .numbers("Uid")?
        .into_iter()
        .zip(status.numbers("Gid")?);
    ids.next().context("the kernel lists no ids")
}

pub fn ask(dir: &Path, command: &str, arguments: Value) -> Result<Value> {
    ask_with(dir, command, arguments, &[])
}

/// Gives QEMU a copy of `descriptor`, which later commands know as `name`.
pub fn pass_descriptor(dir: &Path, name: &str, descriptor: RawFd) -> Result<()> {
    ask_with(dir, "getfd", json!({"fdname": name}), &[descriptor]).map(drop)
}

fn process(jail: &dyn JailUnderTest) -> Result<Option<Process>> {
    if cfg!(not(target_os = "linux")) {
        return Ok(None);
    }
    Ok(roles::find(jail, Role::Qemu)?.pop())
}

/// Goes through a descriptor of the directory, because a socket's path is limited to about 100
/// bytes.
#[cfg(target_os = "linux")]
fn ask_with(dir: &Path, command: &str, arguments: Value, files: &[RawFd]) -> Result<Value> {
    use std::os::fd::AsRawFd;

    use crate::host::backend::monitor;

    let dir = std::fs::File::open(dir)?;
    let socket = format!("/proc/self/fd/{}/{MONITOR}", dir.as_raw_fd());
    let stream = monitor::connect(socket.as_ref()).context("cannot reach QEMU's monitor")?;
    monitor::Monitor::new(stream)?.execute_with(command, arguments, files)
}

#[cfg(not(target_os = "linux"))]
fn ask_with(_dir: &Path, _command: &str, _arguments: Value, _files: &[RawFd]) -> Result<Value> {
    anyhow::bail!(NO_QEMU)
}

/// The groups in [`DENIED`] that QEMU's command line leaves allowed.
fn not_denied(arguments: &[String]) -> Vec<&'static str> {
    let values = arguments.windows(2).filter(|pair| pair[0] == "-sandbox");
    let options = Vec::from_iter(values.flat_map(|pair| pair[1].split(',')));
    let is_denied = |group: &str| {
        let mut settings = options.iter().filter_map(|option| option.split_once('='));
        settings.rfind(|(name, _)| *name == group) == Some((group, "deny"))
    };
    Vec::from_iter(DENIED.into_iter().filter(|group| !is_denied(group)))
}

/// A row is `PROTOCOL[STATE]`, a descriptor, and the source and destination addresses and ports.
fn parse_network(table: &str) -> Network {
    let mut network = Network::default();
    for (kind, rest) in table.lines().filter_map(|row| row.trim().split_once(']')) {
        let [descriptor, _, source_port, _, port, ..] = Vec::from_iter(rest.split_whitespace())[..]
        else {
            continue;
        };
        if kind == "TCP[HOST_FORWARD" && port == "22" {
            network.ssh_port = source_port.parse().ok();
        } else if kind.starts_with("UDP[") && kind.ends_with(" sec") {
            network.udp_flows.extend(descriptor.parse::<u32>());
        }
    }
    network
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forwarded_udp_port_is_not_taken_for_a_flow() {
        let table = "Hub -1 (net):\r\n  Protocol[State]    FD  Source Address  Port   Dest. Address  Port RecvQ SendQ\r\n\
                     TCP[ESTABLISHED]   21       127.0.0.1 40001       10.0.2.15    22     0     0\r\n\
                     TCP[HOST_FORWARD]  20       127.0.0.1 40002       10.0.2.15    22     0     0\r\n\
                     TCP[HOST_FORWARD]  22               * 40003       10.0.2.15    80     0     0\r\n\
                     UDP[HOST_FORWARD]  23               * 40004       10.0.2.15     9     0     0\r\n\
                     UDP[236 sec]       24       10.0.2.15 40005        10.0.2.3    53     0     0\r\n";
        let expected = Network {
            ssh_port: Some(40002),
            udp_flows: vec![24],
        };
        assert_eq!(parse_network(table), expected);
    }

    #[test]
    fn each_group_that_the_sandbox_allows_is_named() {
        let allowed = |line: &str| not_denied(&Vec::from_iter(line.split(' ').map(String::from)));
        let full =
            "qemu -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";
        assert_eq!(allowed(full), [""; 0]);
        assert_eq!(allowed(&format!("{full},spawn=allow")), ["spawn"]);
        assert_eq!(allowed("qemu -sandbox on"), DENIED);
    }
}
