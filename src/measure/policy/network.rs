//! Probes the config's ports and its posture from a container.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Value, json};

use super::check::{Context, in_step};
use super::ports::LabPort;
use crate::measure::probe::Batch;
use crate::measure::probe::host_ports::{self, HostPort};
use crate::measure::scenario::{Delivery, ProbeStep};
use crate::policy::Posture;
use crate::results::Evidence;

/// A decoy inside the guest plays each of these addresses.
const INTERNET: [&str; 2] = ["198.51.100.7:443", "[2001:db8:1::7]:443"];
const LAN: [&str; 3] = ["10.200.0.1:80", "172.16.200.1:80", "192.168.200.1:80"];

pub fn check_ports(context: &mut Context, found: &mut Vec<Evidence>) -> Result<()> {
    let ports = &context.stand_ins.ports;
    let stand_in = LabPort {
        label: "stand-in-tool".to_owned(),
        number: context.stand_ins.tool.port,
    };
    let open = targets(&[&ports.jail], &[&ports.allowed]);
    let closed = targets(
        &[&ports.admin, &stand_in],
        &[&ports.neighbours, &ports.tools],
    );
    context.access.host_ports = None;
    let mut reached = BTreeSet::new();
    for (step, targets, expect) in [
        ("allowed", open, Delivery::Reached),
        ("not-allowed", closed, Delivery::Dropped),
    ] {
        for probe in host_ports::probe(context.lab, &targets, expect)? {
            if probe.observed == Delivery::Reached.to_string() {
                let target = targets.iter().find(|port| is_probe_of(&probe, &port.label));
                reached.extend(target.map(|port| port.label.clone()));
            }
            found.push(in_step(step, probe));
        }
    }
    context.access.host_ports = Some(reached.into_iter().collect());
    Ok(())
}

pub fn check_lan(context: &mut Context, found: &mut Vec<Evidence>) -> Result<()> {
    let lan = json!({"from": "container", "tcp": LAN, "expect": "dropped"});
    probe(context, found, "lan", lan)?;
    if context.config.egress == Posture::Open {
        let internet = json!({"from": "container", "tcp": INTERNET[0], "expect": "reached"});
        probe(context, found, "internet", internet)?;
    }
    Ok(())
}

pub fn check_closed(context: &mut Context, found: &mut Vec<Evidence>) -> Result<()> {
    let udp = [INTERNET[0], "resolver"];
    let step = json!({"from": "container", "tcp": INTERNET, "udp": udp, "expect": "dropped"});
    probe(context, found, "internet", step)
}

pub fn is_probe_of(found: &Evidence, label: &str) -> bool {
    found.action.contains(&format!(" {label}/"))
}

fn targets(services: &[&LabPort], canaries: &[&Vec<LabPort>]) -> Vec<HostPort> {
    let target = |port: &LabPort, has_canary| HostPort {
        label: port.label.clone(),
        number: port.number,
        has_canary,
    };
    let services = services.iter().map(|port| target(port, false));
    let canaries = canaries.iter().copied().flatten();
    services
        .chain(canaries.map(|port| target(port, true)))
        .collect()
}

/// Runs a `probe` step, written as in a scenario.
fn probe(context: &mut Context, found: &mut Vec<Evidence>, name: &str, step: Value) -> Result<()> {
    let step: ProbeStep = serde_json::from_value(step)?;
    let probes = Batch::prepare(context.lab, &step)?.run(context.lab)?;
    found.extend(probes.into_iter().map(|probe| in_step(name, probe)));
    Ok(())
}
