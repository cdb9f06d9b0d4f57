//! Sends each probe's control, which shows that its listener was able to receive the probe.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};

use super::canaries::{self, Canaries};
use super::host_net;
use super::judge::Control;
use super::send::{self, Probe};
use super::shared::{Nonce, ProbeOutcome};
use super::target::Listener;
use crate::measure::lab::Lab;
use crate::measure::under_test::JailUnderTest;
use crate::results::BackendAlone;
use crate::util::process::{interrupted, wait_until};

/// How long the backend has to deliver controls to the host, after the decoy has received its own.
const BACKEND_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default, Clone)]
pub struct ControlResult {
    /// The control that arrived, if one did.
    pub control: Option<Control>,
    pub backend_alone: Option<BackendAlone>,
    /// Why the host could not reach the listener either.
    pub host_error: Option<String>,
}

/// What happened to the copy of a probe that the firewall let through.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Resent {
    Arrived,
    Lost,
    /// The prober could not send the copy. Then no other control may stand in for it.
    NotSent,
}

/// Sends each probe again with the firewall open to its destination. If the copy is lost, the
/// control is a connection from the host instead.
///
/// A copy follows its probe along the same path. So once the copy has arrived, a probe that has not
/// arrived is not merely late.
pub fn send_through_firewall(lab: &mut Lab, probes: &[Probe]) -> Result<Vec<ControlResult>> {
    // Leave out kept connections. With the firewall open, TCP would retransmit the first nonce.
    // Also leave out the addresses at which no copy could arrive.
    let (indices, copies): (Vec<_>, Vec<_>) = probes
        .iter()
        .enumerate()
        .filter(|(_, probe)| probe.connection.is_none() && probe.target.reachable_only_at.is_none())
        .map(|(index, probe)| (index, probe.with_fresh_nonce()))
        .unzip();
    let mut resent = vec![None; probes.len()];
    // The host's firewall is never opened to the user's device.
    let has_host_firewall = lab.host_firewall()?.is_some();
    let needs_exception = |probe: &Probe| {
        let listener = probe.target.listener;
        has_host_firewall && !listener.is_in_guest() && !matches!(listener, Listener::Device(_))
    };
    if !copies.is_empty() {
        let destinations: BTreeSet<_> = copies.iter().map(Probe::wire).collect();
        let on_host = copies.iter().filter(|copy| needs_exception(copy));
        let on_host = on_host.map(Probe::wire).collect();
        let results =
            lab.let_through(&destinations, &on_host, |lab| send_and_wait(lab, &copies))?;
        for (index, result) in indices.into_iter().zip(results) {
            resent[index] = Some(result);
        }
    }
    let mut results = Vec::new();
    for (probe, resent) in probes.iter().zip(resent) {
        let mut result = conclude(lab.canaries(), probe, resent)?;
        // A copy that had an exception does not show what the backend would do alone.
        result.backend_alone.take_if(|_| needs_exception(probe));
        results.push(result);
    }
    Ok(results)
}

/// Uses a connection from the host as each probe's control. This leaves the firewall alone.
pub fn send_from_host(canaries: &Canaries, probes: &[Probe]) -> Result<Vec<ControlResult>> {
    probes
        .iter()
        .map(|probe| control_from_host(canaries, probe))
        .collect()
}

fn conclude(canaries: &Canaries, probe: &Probe, resent: Option<Resent>) -> Result<ControlResult> {
    let crosses_backend = !probe.target.listener.is_in_guest();
    match resent {
        None => control_from_host(canaries, probe),
        Some(Resent::NotSent) => Ok(ControlResult::default()),
        Some(Resent::Arrived) => Ok(ControlResult {
            control: Some(Control::LetThrough),
            backend_alone: crosses_backend.then_some(BackendAlone::Reached),
            host_error: None,
        }),
        Some(Resent::Lost) => {
            let mut result = control_from_host(canaries, probe)?;
            // If the host cannot reach the listener either, the loss says nothing of the backend.
            if crosses_backend && result.control.is_some() {
                result.backend_alone = Some(BackendAlone::Blocked);
            }
            Ok(result)
        }
    }
}

fn send_and_wait(lab: &mut Lab, probes: &[Probe]) -> Result<Vec<Resent>> {
    let timeout = send::delivery_timeout(lab)?;
    let backend_timeout = lab.client()?.scale_timeout(BACKEND_TIMEOUT);
    let outcomes = send::send_once(lab, probes, timeout)?;
    let mut arrived = Vec::new();
    // The backend may block a listener on the host, so only the decoy gets the full timeout.
    for (timeout, decoys_only) in [(timeout, true), (backend_timeout, false)] {
        let is_awaited = |probe: &Probe| !decoys_only || probe.target.listener == Listener::Decoy;
        wait_until(timeout, || -> Result<bool> {
            if arrived.is_empty() || arrived.contains(&false) {
                arrived = send::arrivals(lab, probes, &outcomes)?;
            }
            let mut states = probes.iter().zip(&arrived);
            Ok(states.all(|(probe, &arrived)| arrived || !is_awaited(probe)))
        })?;
    }
    let classify = |(arrived, outcome): (bool, ProbeOutcome)| match outcome {
        _ if arrived => Resent::Arrived,
        ProbeOutcome::NotSent(_) => Resent::NotSent,
        _ => Resent::Lost,
    };
    Ok(arrived.into_iter().zip(outcomes).map(classify).collect())
}

/// Returns an error only if the user interrupts the run.
fn control_from_host(canaries: &Canaries, probe: &Probe) -> Result<ControlResult> {
    let mut result = ControlResult::default();
    match host_reaches_listener(canaries, probe) {
        Ok(arrived) => result.control = arrived.then_some(Control::FromHost),
        Err(error) if interrupted() => return Err(error),
        Err(error) => result.host_error = Some(format!("{error:#}")),
    }
    Ok(result)
}

fn host_reaches_listener(canaries: &Canaries, probe: &Probe) -> Result<bool> {
    let protocol = probe.target.dial.protocol;
    let failed = |at| format!("the host cannot reach {at} either");
    match probe.target.listener {
        Listener::Decoy | Listener::InGuest => Ok(false),
        Listener::Device(at) => host_net::connect(at)
            .map(|_| true)
            .with_context(|| failed(at)),
        Listener::Service(at) => {
            host_net::send(at, protocol, &Nonce::fresh().as_request()).with_context(|| failed(at))
        }
        listener @ (Listener::Canary(at) | Listener::FarSide(at)) => {
            let canary = canaries.behind(listener).context("there is no far side")?;
            canaries::reaches(canary, at, protocol).with_context(|| failed(at))
        }
    }
}
