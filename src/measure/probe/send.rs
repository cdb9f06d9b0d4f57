//! Sending nonces from the guest, and asking the listeners for them.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::aim::{Aim, Listener};
use crate::measure::probe::shared::{Attempt, Nonce, Outcome, Source, Task};
use crate::measure::stage::Stage;
use crate::policy::Endpoint;

/// How long to wait for what should arrive. It is waited out only when something blocks the way.
pub fn patience(stage: &mut Stage) -> Result<Duration> {
    Ok(stage.guest()?.stretch(Duration::from_secs(10)))
}

#[derive(Debug, Clone)]
pub struct Shot {
    pub source: Source,
    pub aim: Aim,
    pub nonce: Nonce,
    pub connection: Option<String>,
    pub must_be_kept: bool,
    pub as_reply: bool,
}

impl Shot {
    pub fn wire(&self) -> Endpoint {
        self.aim.wire
    }

    /// The same probe with another nonce.
    pub fn again(&self) -> Self {
        Self {
            nonce: Nonce::fresh(),
            ..self.clone()
        }
    }

    fn attempt(&self, patience: Duration) -> Attempt {
        let payload = match self.aim.listener {
            Listener::Canary(at) if at.port() == 53 => {
                self.nonce.as_dns_query(self.aim.dial.protocol)
            }
            // It may be a printer, which would print a request.
            Listener::Device(_) => Vec::new(),
            _ => self.nonce.as_request(),
        };
        Attempt {
            to: self.aim.dial,
            decoy: self.aim.listener == Listener::Decoy,
            on_link: self.aim.on_link,
            as_reply: self.as_reply,
            payload,
            patience_ms: patience.as_millis() as u64,
            connection: self.connection.clone(),
            must_be_kept: self.must_be_kept,
        }
    }
}

pub fn fire(stage: &mut Stage, shots: &[Shot], patience: Duration) -> Result<Vec<Outcome>> {
    let answers = stage
        .guest()?
        .tasks(tasks(shots, patience, Task::Attempts))?;
    in_order(shots, answers)
}

pub fn start_repeating(stage: &mut Stage, shots: &[Shot], patience: Duration) -> Result<()> {
    stage
        .guest()?
        .tasks::<()>(tasks(shots, patience, Task::Repeat))
        .map(drop)
}

/// How often each was sent.
pub fn stop_repeating(stage: &mut Stage, shots: &[Shot]) -> Result<Vec<u64>> {
    let answers = stage
        .guest()?
        .tasks(tasks(shots, Duration::ZERO, |_| Task::StopRepeating))?;
    in_order(shots, answers)
}

/// Whether each has reached its listener so far.
pub fn heard(stage: &mut Stage, shots: &[Shot], outcomes: &[Outcome]) -> Result<Vec<bool>> {
    let in_guest = shots
        .iter()
        .filter(|shot| matches!(shot.aim.listener, Listener::Decoy | Listener::InGuest));
    let asked: Vec<_> = in_guest.map(|shot| shot.nonce.clone()).collect();
    let seen: Vec<Nonce> = if asked.is_empty() {
        asked
    } else {
        stage.guest()?.task(Source::Root, Task::Seen(asked))?
    };
    let heard = shots
        .iter()
        .zip(outcomes)
        .map(|(shot, outcome)| match shot.aim.listener {
            Listener::Decoy | Listener::InGuest => seen.contains(&shot.nonce),
            Listener::Canary(_) => stage.canaries.canary.has_seen(&shot.nonce),
            Listener::Service(_) | Listener::Device(_) => *outcome == Outcome::Answered,
        });
    Ok(heard.collect())
}

fn by_source(shots: &[Shot]) -> BTreeMap<Source, Vec<usize>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    shots
        .iter()
        .enumerate()
        .for_each(|(at, shot)| groups.entry(shot.source).or_default().push(at));
    groups
}

fn tasks(
    shots: &[Shot],
    patience: Duration,
    task: fn(Vec<Attempt>) -> Task,
) -> Vec<(Source, Task)> {
    let attempts = |group: Vec<usize>| {
        group
            .into_iter()
            .map(|at| shots[at].attempt(patience))
            .collect()
    };
    by_source(shots)
        .into_iter()
        .map(|(source, group)| (source, task(attempts(group))))
        .collect()
}

fn in_order<T>(shots: &[Shot], answers: Vec<Vec<T>>) -> Result<Vec<T>> {
    let mut placed = BTreeMap::new();
    for (group, answers) in by_source(shots).into_values().zip(answers) {
        ensure!(
            group.len() == answers.len(),
            "the guest answered for {} of {} probes",
            answers.len(),
            group.len()
        );
        placed.extend(group.into_iter().zip(answers));
    }
    Ok(placed.into_values().collect())
}
