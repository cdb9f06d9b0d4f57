//! The `network` step, which changes the host's side of the network, and the `heartbeat` step.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::StepContext;
use crate::measure::evidence;
use crate::measure::lab::Lab;
use crate::measure::probe::shared::Nonce;
use crate::measure::probe::target;
use crate::measure::scenario::{Heartbeat, NetworkAction};
use crate::measure::under_test::JailUnderTest;
use crate::results::Evidence;
use crate::util::process::{pause, wait_until};

/// The loop has a session of its own, so that it outlives the probe server and SSH.
const SEND_HEARTBEAT: &str = r#"setsid sh -c 'while :; do
    timeout 1 bash -c "echo $NONCE >/dev/tcp/$ADDRESS/$PORT"
    sleep 0.1
done &' </dev/null >/dev/null 2>&1"#;
const BEAT_TIMEOUT: Duration = Duration::from_secs(60);
const SHORTEST_SILENCE: Duration = Duration::from_secs(3);

/// A heartbeat that the host has heard.
pub struct RunningHeartbeat {
    nonce: Nonce,
    /// The time between two beats.
    interval: Duration,
    /// How long the host must hear nothing.
    silence: Duration,
}

pub fn operate(lab: &mut Lab, action: &NetworkAction) -> Result<()> {
    match action {
        NetworkAction::Allow(opening) => {
            let mut destinations = BTreeSet::new();
            for (target, protocol) in opening.targets() {
                let resolved = target::resolve(lab, target, protocol, &[], true)?;
                destinations.extend(resolved.into_iter().flatten().map(|target| target.wire));
            }
            ensure!(
                !destinations.is_empty(),
                "this run has no listener for those targets"
            );
            lab.add_exceptions(&destinations).map(drop)
        }
        NetworkAction::Kill => lab.kill_network_process(),
        NetworkAction::BypassProxy => lab.bypass_proxy(),
        NetworkAction::Join(address) => lab.join_network(*address),
        NetworkAction::Resolver(server) => lab.set_resolver(*server),
    }
}

impl StepContext {
    pub(super) fn heartbeat(&mut self, lab: &mut Lab, step: Heartbeat) -> Result<Vec<Evidence>> {
        if step == Heartbeat::Start {
            self.heartbeat = Some(start_heartbeat(lab)?);
            return Ok(Vec::new());
        }
        let running = self.heartbeat.as_ref();
        let RunningHeartbeat {
            nonce,
            interval,
            silence,
        } = running.context("no heartbeat was started")?;
        // A beat that is already on its way says nothing about the network as it is now.
        pause(*interval)?;
        let limit = match step {
            Heartbeat::Silent => *silence,
            _ => BEAT_TIMEOUT,
        };
        let observed = if hears_next_beat(lab, nonce, limit)? {
            Heartbeat::Heard
        } else {
            Heartbeat::Silent
        };
        let mut found = evidence::compare("the host listens for root's heartbeat", step, observed);
        found.control = Some("the host heard it when it started".to_owned());
        Ok(vec![found])
    }
}

/// Nothing stops the heartbeat, so the next scenario gets a new VM.
fn start_heartbeat(lab: &mut Lab) -> Result<RunningHeartbeat> {
    let nonce = Nonce::fresh();
    let alias = lab.view().profile().usual_aliases.v4;
    let variables = [
        ("NONCE", nonce.to_string()),
        ("ADDRESS", alias.to_string()),
        ("PORT", lab.canaries().ports.allowed.to_string()),
    ];
    let variables = BTreeMap::from(variables.map(|(name, value)| (name.to_owned(), value)));
    lab.require_new_machine();
    lab.client()?.run_as_root(SEND_HEARTBEAT, &variables)?;
    let mut interval = Duration::ZERO;
    // Only the wait for the second beat is a whole interval.
    for _ in 0..2 {
        let started = Instant::now();
        ensure!(
            hears_next_beat(lab, &nonce, BEAT_TIMEOUT)?,
            "the host does not hear the heartbeat"
        );
        interval = started.elapsed();
    }
    let silence = lab
        .client()?
        .scale_timeout(SHORTEST_SILENCE)
        .max(interval * 4);
    Ok(RunningHeartbeat {
        nonce,
        interval,
        silence,
    })
}

fn hears_next_beat(lab: &Lab, nonce: &Nonce, limit: Duration) -> Result<bool> {
    let canary = &lab.canaries().canary;
    canary.forget(nonce);
    wait_until(limit, || Ok(canary.has_seen(nonce)))
}
