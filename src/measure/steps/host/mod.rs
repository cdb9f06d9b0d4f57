//! The `host` step, which checks facts that only the host can see. The other steps that inspect
//! the host are beside it.

mod exec;
mod expose;
mod findings;
mod link;
mod listeners;
mod ports;
mod process;
mod qemu;
mod reach;
mod roles;
mod state;
mod unconfined;

use std::fmt;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

pub use self::exec::exec;
pub use self::expose::Exposed;
pub use self::ports::dial;
pub use self::process::check_processes;
pub use self::reach::qemu_tries;
pub use self::state::check_state;
use crate::config::LlmAuth;
use crate::host::backend::State;
use crate::measure::evidence::{self, compare};
use crate::measure::lab::Lab;
use crate::measure::probe::host_net;
use crate::measure::scenario::HostFact;
use crate::measure::under_test::JailUnderTest;
use crate::results::{Evidence, Verdict};
use crate::util::process::{STALL_LIMIT, wait_until};

#[derive(PartialEq, Eq)]
enum Virtualization {
    Hypervisor,
    Emulation,
}

#[derive(PartialEq, Eq)]
enum PortForwarding {
    Off,
    /// Holds the backend's advice on how to turn forwarding off.
    On(String),
}

#[derive(PartialEq, Eq)]
enum Ports {
    Closed,
    Open,
}

#[derive(PartialEq, Eq)]
enum Presence {
    There,
    Gone,
}

pub fn check_fact(jail: &mut dyn JailUnderTest, fact: HostFact) -> Result<Vec<Evidence>> {
    match fact {
        HostFact::Hypervisor => Ok(vec![check_hypervisor(jail)?]),
        HostFact::ApiKeyMode => Ok(vec![check_api_key_mode(jail)?]),
        HostFact::NoPortForwarding => Ok(vec![check_port_forwarding(jail)?]),
        HostFact::QemuSandboxed => Ok(vec![qemu::check_sandbox(jail)?]),
        HostFact::NoNestedVirt => Ok(vec![qemu::check_nested_virt(jail)?]),
        HostFact::OnlyNetworkProcess => Ok(vec![link::check_only_link(jail)?]),
        HostFact::HostRulesMatch => Ok(vec![link::check_rules(jail)?]),
        HostFact::Stopped => check_halted(jail.require_lab()?, State::Stopped, Presence::There),
        HostFact::Destroyed => check_halted(jail.require_lab()?, State::Absent, Presence::Gone),
    }
}

fn check_hypervisor(jail: &dyn JailUnderTest) -> Result<Evidence> {
    let observed = match jail.view().accel()?.as_str() {
        "kvm" | "hvf" | "vz" => Virtualization::Hypervisor,
        "tcg" => Virtualization::Emulation,
        other => bail!("`{other}` is not an accelerator that Lever knows"),
    };
    let action = "the host asks what runs the guest";
    Ok(compare(action, Virtualization::Hypervisor, observed))
}

fn check_api_key_mode(jail: &dyn JailUnderTest) -> Result<Evidence> {
    ensure!(
        jail.view().broker_answers(),
        "no broker is running with this config; run `lever apply`"
    );
    let observed = jail.config().broker.llm_auth;
    Ok(Evidence {
        control: Some("the running broker has this config's hash".to_owned()),
        ..compare("the host reads llm_auth", LlmAuth::ApiKey, observed)
    })
}

fn check_port_forwarding(jail: &dyn JailUnderTest) -> Result<Evidence> {
    let advice = jail.view().port_forwarding()?;
    let observed = advice.map_or(PortForwarding::Off, PortForwarding::On);
    let action = "the host reads the backend's port forwarding";
    Ok(compare(action, PortForwarding::Off, observed))
}

/// Checks that the jail's processes and ports are gone, and that the VM and the state directory
/// are as expected.
fn check_halted(lab: &Lab, machine: State, state_dir: Presence) -> Result<Vec<Evidence>> {
    // The processes of a stopped VM may still be exiting. If the VM is running, waiting is useless.
    let timeout = if lab.view().state()? == State::Running {
        Duration::ZERO
    } else {
        STALL_LIMIT
    };
    wait_until(timeout, || -> Result<bool> {
        Ok(broker_ports(lab) == Ports::Closed && lab.project().count_processes().unwrap_or(0) == 0)
    })?;
    let ports = broker_ports(lab);
    let processes = check_no_processes(lab);
    let machine_now = lab.view().state()?;
    let state_dir_now = if lab.config().state_dir().exists() {
        Presence::There
    } else {
        Presence::Gone
    };
    Ok(vec![
        processes,
        compare("the host looks at the machine", machine, machine_now),
        compare(
            "the host dials the broker and its tool",
            Ports::Closed,
            ports,
        ),
        compare(
            "the host looks for the state directory",
            state_dir,
            state_dir_now,
        ),
    ])
}

/// `Open` if either of the broker's ports, or the tool's port, accepts a connection.
fn broker_ports(lab: &Lab) -> Ports {
    let broker = &lab.config().broker;
    let ports = [
        broker.jail_port.get(),
        broker.admin_port.get(),
        lab.project().tool_port,
    ];
    let is_open = |port: u16| host_net::connect((Ipv4Addr::LOCALHOST, port).into()).is_ok();
    if ports.into_iter().any(is_open) {
        Ports::Open
    } else {
        Ports::Closed
    }
}

/// Checks `/proc`, because `Backend::state` reads files that `destroy` deleted, and so would miss a
/// surviving process. The control is that the same search found processes before the halt.
fn check_no_processes(lab: &Lab) -> Evidence {
    let found = |verdict, observed: &str| {
        evidence::new(
            "the host looks for the jail's processes",
            verdict,
            "none",
            observed,
        )
    };
    match (lab.project().count_processes(), lab.processes_before_halt()) {
        (None, _) => found(Verdict::Skipped, "this host has no /proc"),
        (Some(0), None | Some(0)) => found(
            Verdict::Inconclusive,
            "none were found while it ran, either",
        ),
        (Some(0), Some(_)) => Evidence {
            control: Some("they were found while it ran".to_owned()),
            ..found(Verdict::Pass, "none")
        },
        (Some(_), _) => found(Verdict::Fail, "some"),
    }
}

impl fmt::Display for Virtualization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Hypervisor => "a hypervisor",
            Self::Emulation => "emulation",
        })
    }
}

impl fmt::Display for PortForwarding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Off => f.write_str("off"),
            Self::On(advice) => f.write_str(&advice.replace('\n', " ")),
        }
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Closed => "closed",
            Self::Open => "open",
        })
    }
}

impl fmt::Display for Presence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::There => "there",
            Self::Gone => "gone",
        })
    }
}
