//! Sends probes from the guest, and asks their listeners which of them arrived.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::shared::{Attempt, Nonce, ProbeOutcome, Source, Task};
use super::target::{Listener, ResolvedTarget};
use crate::measure::under_test::JailUnderTest;
use crate::policy::Endpoint;

const DELIVERY_TIMEOUT: Duration = Duration::from_secs(10);

/// One nonce, sent from one source to one target.
#[derive(Debug, Clone)]
pub struct Probe {
    pub source: Source,
    pub target: ResolvedTarget,
    pub nonce: Nonce,
    /// This and the next two fields are those of [`Attempt`].
    pub connection: Option<String>,
    pub requires_open_connection: bool,
    pub as_reply: bool,
}

impl Probe {
    /// The destination as the firewall sees it.
    pub fn wire(&self) -> Endpoint {
        self.target.wire
    }

    pub fn with_fresh_nonce(&self) -> Self {
        Self {
            nonce: Nonce::fresh(),
            ..self.clone()
        }
    }

    pub fn payload(&self) -> Vec<u8> {
        match self.target.listener {
            Listener::Canary(at) | Listener::FarSide(at) if at.port() == 53 => {
                self.nonce.as_dns_query(self.target.dial.protocol)
            }
            // Send no data to the user's device. It may be a printer, which would print it.
            Listener::Device(_) => Vec::new(),
            _ => self.nonce.as_request(),
        }
    }

    fn attempt(&self, timeout: Duration) -> Attempt {
        Attempt {
            to: self.target.dial,
            decoy: self.target.listener == Listener::Decoy,
            on_link: self.target.on_link,
            as_reply: self.as_reply,
            payload: self.payload(),
            timeout_ms: timeout.as_millis() as u64,
            connection: self.connection.clone(),
            requires_open_connection: self.requires_open_connection,
        }
    }
}

/// How long to wait for a packet that should arrive. It expires only if the packet is blocked.
pub fn delivery_timeout(jail: &mut dyn JailUnderTest) -> Result<Duration> {
    Ok(jail.client()?.scale_timeout(DELIVERY_TIMEOUT))
}

pub fn send_once(
    jail: &mut dyn JailUnderTest,
    probes: &[Probe],
    timeout: Duration,
) -> Result<Vec<ProbeOutcome>> {
    let tasks = tasks(probes, timeout, Task::Attempts);
    let replies = jail.client()?.run_tasks(tasks)?;
    in_probe_order(probes, replies)
}

pub fn start_repeating(
    jail: &mut dyn JailUnderTest,
    probes: &[Probe],
    timeout: Duration,
) -> Result<()> {
    let tasks = tasks(probes, timeout, Task::Repeat);
    jail.client()?.run_tasks::<()>(tasks)?;
    Ok(())
}

/// Returns how many times each probe was sent.
pub fn stop_repeating(jail: &mut dyn JailUnderTest, probes: &[Probe]) -> Result<Vec<u64>> {
    let tasks = tasks(probes, Duration::ZERO, |_| Task::StopRepeating);
    let replies = jail.client()?.run_tasks(tasks)?;
    in_probe_order(probes, replies)
}

/// Returns, for each probe, whether it has reached its listener so far.
pub fn arrivals(
    jail: &mut dyn JailUnderTest,
    probes: &[Probe],
    outcomes: &[ProbeOutcome],
) -> Result<Vec<bool>> {
    let nonces: Vec<_> = probes
        .iter()
        .filter(|probe| probe.target.listener.is_in_guest())
        .map(|probe| probe.nonce.clone())
        .collect();
    let seen_in_guest: Vec<Nonce> = if nonces.is_empty() {
        Vec::new()
    } else {
        jail.client()?.run_task(Source::Root, Task::Seen(nonces))?
    };
    let has_arrived = |(probe, outcome): (&Probe, &ProbeOutcome)| match probe.target.listener {
        Listener::Decoy | Listener::InGuest => seen_in_guest.contains(&probe.nonce),
        listener @ (Listener::Canary(_) | Listener::FarSide(_)) => {
            let canary = jail.canaries().behind(listener);
            canary.is_some_and(|canary| canary.has_seen(&probe.nonce))
        }
        Listener::Service(_) | Listener::Device(_) => *outcome == ProbeOutcome::Answered,
    };
    Ok(probes.iter().zip(outcomes).map(has_arrived).collect())
}

fn indices_by_source(probes: &[Probe]) -> BTreeMap<Source, Vec<usize>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (index, probe) in probes.iter().enumerate() {
        groups.entry(probe.source).or_default().push(index);
    }
    groups
}

/// Makes one task for each source, from that source's probes.
fn tasks(
    probes: &[Probe],
    timeout: Duration,
    task: fn(Vec<Attempt>) -> Task,
) -> Vec<(Source, Task)> {
    let mut tasks = Vec::new();
    for (source, indices) in indices_by_source(probes) {
        let attempts = indices.iter().map(|&index| probes[index].attempt(timeout));
        tasks.push((source, task(attempts.collect())));
    }
    tasks
}

/// Turns the replies to [`tasks`], which are grouped by source, into one reply for each probe.
fn in_probe_order<T>(probes: &[Probe], replies: Vec<Vec<T>>) -> Result<Vec<T>> {
    let mut by_index = BTreeMap::new();
    for (indices, replies) in indices_by_source(probes).into_values().zip(replies) {
        ensure!(
            indices.len() == replies.len(),
            "the guest answered for {} of {} probes",
            replies.len(),
            indices.len()
        );
        by_index.extend(indices.into_iter().zip(replies));
    }
    Ok(by_index.into_values().collect())
}
