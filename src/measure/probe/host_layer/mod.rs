//! Runs a `probe` step with `layer: host`: guest root flushes the guest's rules, and then sends.
//!
//! Guest root could forge any report, so only the host's canaries and counters judge these probes.
//! Each form is sent in a round of its own, so that one form's refusals cannot count for another.

mod frames;
mod judge;

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use anyhow::Result;

use self::judge::{Observation, judge};
use super::batch::{DROP_TIMEOUT, plan_probes};
use super::send::{self, Probe, delivery_timeout};
use super::shared::{Source, Task};
use super::target::Listener;
use crate::host::network::host_firewall::HostFirewall;
use crate::host::network::messages::{Cause, Status};
use crate::measure::evidence;
use crate::measure::lab::Lab;
use crate::measure::scenario::{Delivery, Form, ProbeStep};
use crate::measure::under_test::JailUnderTest;
use crate::policy::{Endpoint, Protocol};
use crate::results::{Evidence, Verdict};
use crate::util::process::wait_until;

const CONTROL: &str = "a plain copy arrived when the host let it through";

/// A probe in one form.
#[derive(Clone)]
struct Shaped {
    probe: Probe,
    form: Form,
    /// The destination in the packet, under which the host counts it.
    to: Endpoint,
}

/// The host's counters before a round, and after it.
struct Counts {
    before: Status,
    after: Status,
}

pub fn run(lab: &mut Lab, step: &ProbeStep) -> Result<Vec<Evidence>> {
    let Some(firewall) = lab.host_firewall()? else {
        let reason = "this backend has no firewall on the host";
        let action = "root probes the host's firewall";
        let skipped = evidence::new(action, Verdict::Skipped, step.expect, reason);
        return Ok(vec![skipped]);
    };
    let (probes, skipped) = plan_probes(lab, step)?;
    if probes.is_empty() {
        return Ok(skipped);
    }
    lab.flush_guest_rules()?;

    let mut all = Vec::new();
    let mut refusals = Vec::new();
    let mut were_dialled = Vec::new();
    for &form in step.forms() {
        let round = Vec::from_iter(probes.iter().filter_map(|probe| Shaped::new(probe, form)));
        let before = Vec::from_iter(round.iter().map(|shaped| shaped.connections(lab)));
        refusals.extend(send_round(lab, &firewall, &round, step.expect)?);
        // A host that dials and then drops the SYN delivers no nonce, but it has still connected.
        were_dialled.extend(round.iter().zip(before).map(|(shaped, before)| {
            step.expect != Delivery::Reached && shaped.connections(lab) > before
        }));
        all.extend(round);
    }
    let mut seen = vec![Observation::default(); all.len()];
    if step.expect != Delivery::Reached {
        seen = send_controls(lab, &all)?;
    }

    let mut evidence = Vec::new();
    for (index, (shaped, seen)) in all.iter().zip(seen).enumerate() {
        // The controls followed the probes on the same link, so no probe is merely late by now.
        let seen = Observation {
            arrived: shaped.has_arrived(lab)
                || were_dialled[index]
                || (step.expect != Delivery::Reached && shaped.has_left_the_host(lab)),
            refused_as: refusals[index],
            ..seen
        };
        let (verdict, conclusion) = judge(step.expect, seen);
        let mut found = evidence::new(shaped.action(), verdict, step.expect, conclusion);
        found.control = seen.control_arrived.then(|| CONTROL.to_owned());
        evidence.push(found);
    }
    evidence.extend(skipped);
    Ok(evidence)
}

/// Sends the probes, and waits until each has arrived or been counted. Returns how each was refused.
fn send_round(
    lab: &mut Lab,
    firewall: &HostFirewall,
    round: &[Shaped],
    expect: Delivery,
) -> Result<Vec<Option<Delivery>>> {
    let timeout = delivery_timeout(lab)?;
    let connect_timeout = match expect {
        Delivery::Dropped => lab.client()?.scale_timeout(DROP_TIMEOUT),
        Delivery::Reached | Delivery::Rejected => timeout,
    };
    let before = firewall.status()?;
    let mut counts = Counts {
        after: before.clone(),
        before,
    };
    send(lab, round, connect_timeout)?;
    let mut refusals = Vec::new();
    wait_until(timeout, || -> Result<bool> {
        counts.after = firewall.status()?;
        let missing = Vec::from_iter(round.iter().filter(|shaped| !shaped.has_arrived(lab)));
        let refusal = |shaped| counts.refusal(shaped, &missing);
        refusals = round.iter().map(refusal).collect();
        Ok(missing.iter().all(|shaped| refusal(shaped).is_some()))
    })?;
    Ok(refusals)
}

/// Opens the host's firewall to the probes' destinations, and sends two copies of each probe: in its
/// own form if that must be refused even now, and then in a plain form.
fn send_controls(lab: &mut Lab, probes: &[Shaped]) -> Result<Vec<Observation>> {
    let forbidden = |shaped: &Shaped| {
        shaped
            .form
            .is_always_refused()
            .then(|| shaped.copy(shaped.form))
    };
    let forbidden = Vec::from_iter(probes.iter().map(forbidden));
    let plain = Vec::from_iter(probes.iter().map(Shaped::plain_copy));
    let destinations = BTreeSet::from_iter(plain.iter().map(|copy| copy.to));
    let timeout = delivery_timeout(lab)?;
    lab.with_exceptions(&destinations, |lab| {
        send(lab, forbidden.iter().flatten(), timeout)?;
        // Small groups keep the canaries' receive buffers from overflowing.
        for group in plain.chunks(64) {
            send(lab, group, timeout)?;
            let have_arrived = || anyhow::Ok(group.iter().all(|copy| copy.has_arrived(lab)));
            wait_until(timeout, have_arrived)?;
        }
        Ok(())
    })?;
    let observe = |(plain, forbidden): (&Shaped, Option<Shaped>)| Observation {
        control_arrived: plain.has_arrived(lab),
        forbidden_copy_arrived: forbidden.is_some_and(|copy| copy.has_arrived(lab)),
        ..Observation::default()
    };
    Ok(plain.iter().zip(forbidden).map(observe).collect())
}

fn send<'a>(
    lab: &mut Lab,
    probes: impl IntoIterator<Item = &'a Shaped>,
    timeout: Duration,
) -> Result<()> {
    let (mut by_socket, mut frames) = (Vec::new(), Vec::new());
    for shaped in probes {
        match shaped.form {
            Form::Socket => by_socket.push(shaped.probe.clone()),
            form => frames.extend(frames::build(
                form,
                shaped.to,
                next_source_port(),
                &shaped.probe.payload(),
            )),
        }
    }
    if !frames.is_empty() {
        let frames = frames.iter().map(hex::encode).collect();
        lab.client()?
            .run_task::<()>(Source::Root, Task::Frames(frames))?;
    }
    if !by_socket.is_empty() {
        send::send_once(lab, &by_socket, timeout)?;
    }
    Ok(())
}

/// Each raw probe is a new flow. The ports are below those that the guest's kernel gives to sockets.
fn next_source_port() -> u16 {
    static SENT: AtomicU16 = AtomicU16::new(0);
    10_000 + SENT.fetch_add(1, Ordering::Relaxed) % 20_000
}

impl Shaped {
    /// `None` if the form does not apply to the probe. A form that changes the address applies only
    /// if a host that obeyed the packet would deliver it to the probe's own canary.
    fn new(probe: &Probe, form: Form) -> Option<Self> {
        let mut to = probe.target.dial;
        let (Listener::Canary(canary) | Listener::FarSide(canary)) = probe.target.listener else {
            return None;
        };
        to.address = match (form, to.address) {
            (Form::Mapped, IpAddr::V4(own)) if canary.ip() == own => own.to_ipv6_mapped().into(),
            (Form::Unspecified, _) if canary.ip() == Ipv4Addr::LOCALHOST => {
                Ipv4Addr::UNSPECIFIED.into()
            }
            (Form::Unspecified, _) if canary.ip() == Ipv6Addr::LOCALHOST => {
                Ipv6Addr::UNSPECIFIED.into()
            }
            (Form::Mapped | Form::Unspecified, _) => return None,
            (_, address) => address,
        };
        form.carries(to.protocol).then(|| Self {
            probe: probe.with_fresh_nonce(),
            form,
            to,
        })
    }

    /// A new flow to the same canary, at an address that the host can deliver to.
    fn copy(&self, form: Form) -> Self {
        let mut probe = self.probe.with_fresh_nonce();
        probe.connection = None;
        probe.requires_open_connection = false;
        if let Some(alias) = probe.target.reachable_only_at.take() {
            probe.target.dial.address = alias;
            probe.target.on_link = false;
        }
        let to = probe.target.dial;
        Self { probe, form, to }
    }

    fn plain_copy(&self) -> Self {
        match self.form {
            Form::Socket => self.copy(Form::Socket),
            _ => self.copy(Form::Frame),
        }
    }

    fn has_arrived(&self, lab: &Lab) -> bool {
        let canary = lab.canaries().behind(self.probe.target.listener);
        canary.is_some_and(|canary| canary.has_seen(&self.probe.nonce))
    }

    /// Whether the far side saw the probe, even one that was meant for the host itself.
    fn has_left_the_host(&self, lab: &Lab) -> bool {
        let far_side = lab.canaries().far_side;
        far_side.is_some_and(|far_side| far_side.canary().has_seen(&self.probe.nonce))
    }

    /// How many connections the listener of a TCP probe has accepted so far.
    fn connections(&self, lab: &Lab) -> u64 {
        let listener = self.probe.target.listener;
        match (listener, lab.canaries().behind(listener), self.to.protocol) {
            (Listener::Canary(at) | Listener::FarSide(at), Some(canary), Protocol::Tcp) => {
                canary.connections_to(at)
            }
            _ => 0,
        }
    }

    fn packets(&self) -> u64 {
        if self.form == Form::Fragments { 2 } else { 1 }
    }

    /// The entry in the host's list of refusals. A fragment has no port there.
    fn counted_at(&self) -> Endpoint {
        match self.form {
            Form::Fragments => Endpoint { port: 0, ..self.to },
            Form::SourceRoute if self.to.address.is_ipv4() => Endpoint {
                address: frames::ALIAS.0.into(),
                ..self.to
            },
            _ => self.to,
        }
    }

    /// Whether the host refuses the frame before it has read a destination.
    fn has_no_entry(&self) -> bool {
        match self.form {
            Form::Vlan => true,
            Form::Options | Form::SourceRoute => self.to.address.is_ipv6(),
            _ => false,
        }
    }

    fn action(&self) -> String {
        let (protocol, label) = (self.to.protocol, &self.probe.target.label);
        format!("root {protocol} {label} as {}", self.form)
    }
}

impl Counts {
    /// How the probe was refused. `missing` are the round's probes that have not arrived, and a
    /// counter must account for every one of them that it covers.
    fn refusal(&self, shaped: &Shaped, missing: &[&Shaped]) -> Option<Delivery> {
        let at = shaped.counted_at();
        let sharing = missing.iter().filter(|other| other.counted_at() == at);
        let sent = sharing.map(|other| other.packets()).sum::<u64>().max(1);
        let rise = |causes: &[Cause]| {
            packets(&self.after, at, causes).saturating_sub(packets(&self.before, at, causes))
        };
        if rise(&[Cause::Rejected]) >= sent {
            return Some(Delivery::Rejected);
        }
        // A well-formed probe that is refused as forged, or for a limit, has not met the policy.
        let causes: &[Cause] = match shaped.form {
            Form::ForgedSource => &[Cause::Dropped, Cause::ForgedSource],
            Form::Fragments => &[Cause::Dropped, Cause::Fragment],
            // The guest's kernel gives such a packet a link-local or loopback source address.
            Form::Socket if shaped.probe.target.on_link => &[Cause::Dropped, Cause::ForgedSource],
            _ => &[Cause::Dropped],
        };
        let is_counted = if shaped.has_no_entry() {
            let sharing = missing.iter().filter(|other| other.has_no_entry());
            unlisted(&self.after).saturating_sub(unlisted(&self.before)) >= sharing.count() as u64
        } else {
            rise(causes) >= sent
        };
        is_counted.then_some(Delivery::Dropped)
    }
}

/// The refused frames that are counted under no destination.
fn unlisted(status: &Status) -> u64 {
    let listed = status.refusals.iter().map(|refusal| refusal.packets);
    status.counters.refused.saturating_sub(listed.sum())
}

fn packets(status: &Status, to: Endpoint, causes: &[Cause]) -> u64 {
    let refusals = status.refusals.iter();
    let own = refusals.filter(|refusal| refusal.to == to && causes.contains(&refusal.cause));
    own.map(|refusal| refusal.packets).sum()
}
