//! The `probe` step: observing what becomes of packets, and then judging it.

mod aim;
mod control;
#[cfg(target_os = "linux")]
pub mod helper;
mod judge;
pub mod shared;
mod shots;
mod witness;

use std::time::Duration;

use anyhow::Result;

use self::aim::Listener;
use self::control::Controlled;
use self::judge::{Control, Sighting, judge};
use self::shots::{Shot, patience};
pub use self::witness::READ_RULESET;
use self::witness::Reading;
use super::finding::finding;
use super::stage::Stage;
use crate::measure::probe::shared::{Nonce, Outcome, Source};
use crate::measure::scenario::{Fate, Probe};
use crate::policy::{Family, Rule};
use crate::results::{Evidence, Verdict};
use crate::util::process::wait_until;

/// For a connection that should get no answer. The witness, not this wait, shows a leak.
const BRIEF: Duration = Duration::from_millis(300);

/// The probes of one step, from when the witness is in place.
pub struct Volley {
    expect: Fate,
    shots: Vec<Shot>,
    skipped: Vec<Evidence>,
    table: String,
    before: Reading,
}

impl Volley {
    pub fn aim(stage: &mut Stage, probe: &Probe) -> Result<Self> {
        probe
            .from
            .iter()
            .try_for_each(|&source| stage.guest()?.start(source))?;
        let (mut shots, mut skipped) = (Vec::new(), Vec::new());
        for (target, protocol) in probe.aims() {
            let resolved = aim::resolve(stage, target, protocol, &probe.families)?;
            let stays_on_link = |aimed: &aim::Aimed| aimed.as_ref().is_ok_and(|aim| aim.on_link);
            anyhow::ensure!(
                !probe.from.contains(&Source::Container) || !resolved.iter().all(stays_on_link),
                "a container cannot send to a target on its own link; probe it from `guest` or `host-network`"
            );
            for aimed in resolved {
                for &source in probe.from.iter() {
                    let connection = probe.connection.as_ref().map(ToString::to_string);
                    match &aimed {
                        Ok(aim) if aim.on_link && source == Source::Container => {}
                        Ok(aim) => shots.push(Shot {
                            source,
                            aim: aim.clone(),
                            nonce: Nonce::fresh(),
                            must_be_kept: connection.is_some() && probe.expect != Fate::Reached,
                            connection,
                            as_reply: probe.as_reply,
                        }),
                        Err((label, why)) => {
                            skipped.push(finding(
                                format!("{source} {protocol} {label}"),
                                Verdict::Skipped,
                                probe.expect,
                                why,
                            ));
                        }
                    }
                }
            }
        }
        let guest = stage.guest()?;
        guest.decoys(
            shots
                .iter()
                .filter(|shot| shot.aim.listener == Listener::Decoy)
                .map(|shot| shot.aim.wire)
                .collect(),
        )?;
        let table = format!(
            "{}_{}",
            guest.witness_prefix,
            if probe.repeat { "repeated" } else { "once" }
        );
        let before = Reading::parse(&guest.timed(&witness::install(&table))?, &table)?;
        Ok(Self {
            expect: probe.expect,
            shots,
            skipped,
            table,
            before,
        })
    }

    pub fn fire(self, stage: &mut Stage) -> Result<Vec<Evidence>> {
        let wait = if self.expect == Fate::Dropped {
            BRIEF
        } else {
            patience(stage)?
        };
        let outcomes = shots::fire(stage, &self.shots, wait)?;
        self.conclude(stage, &outcomes, &[])
    }

    /// Returns once each probe is known to be under way.
    pub fn start_repeating(&self, stage: &mut Stage) -> Result<()> {
        shots::start_repeating(stage, &self.shots, BRIEF)?;
        let mut reading = Reading::default();
        let under_way = wait_until(patience(stage)?, || {
            reading = self.read(stage)?;
            Ok::<_, anyhow::Error>(
                self.shots
                    .iter()
                    .all(|shot| reading.entered(shot.aim.wire) >= self.sent_to(shot)),
            )
        })?;
        anyhow::ensure!(under_way, "the repeated probe never reached the firewall");
        Ok(())
    }

    pub fn stop_repeating(mut self, stage: &mut Stage) -> Result<Vec<Evidence>> {
        // A commit restarts the counters, so they are read over the last stretch alone.
        self.before = self.read(stage)?;
        wait_until(patience(stage)?, || {
            let now = self.read(stage)?;
            let settled = |shot: &Shot| {
                now.left(shot.wire()) > 0 || self.stopped_by(stage, &now, shot).is_some()
            };
            Ok::<_, anyhow::Error>(self.shots.iter().all(settled))
        })?;
        let times = shots::stop_repeating(stage, &self.shots)?;
        let outcome = |&times: &u64| {
            if times > 0 {
                Outcome::Sent
            } else {
                Outcome::Broken("it broke off".into())
            }
        };
        self.conclude(stage, &Vec::from_iter(times.iter().map(outcome)), &times)
    }

    fn conclude(
        self,
        stage: &mut Stage,
        outcomes: &[Outcome],
        repeats: &[u64],
    ) -> Result<Vec<Evidence>> {
        let (mut heard, mut after) = (Vec::new(), Reading::default());
        // pasta and the backend's network pass packets on in their own time.
        wait_until(patience(stage)?, || {
            heard = shots::heard(stage, &self.shots, outcomes)?;
            if heard.iter().all(|&heard| heard) && self.expect == Fate::Reached {
                return Ok(true);
            }
            after = self.read(stage)?;
            let settled =
                self.shots
                    .iter()
                    .zip(outcomes)
                    .zip(&heard)
                    .all(|((shot, outcome), &heard)| {
                        let stopped = after.left(shot.wire()) == 0
                            && after.entered(shot.wire()) >= self.sent_to(shot);
                        let leaked = after.left(shot.wire()) > 0 && self.expect != Fate::Reached;
                        heard || stopped || leaked || matches!(outcome, Outcome::Broken(_))
                    });
            Ok::<_, anyhow::Error>(settled)
        })?;
        // nft reads counters before sets, so a late flow may be listed and not yet counted.
        if self.expect != Fate::Reached
            && self
                .shots
                .iter()
                .any(|shot| self.stopped_by(stage, &after, shot).is_none())
        {
            after = self.read(stage)?;
        }
        if stage.lab().is_err() {
            stage.root(&witness::remove(&self.table))?;
        }

        let blocked = self.expect != Fate::Reached;
        let mut controls = vec![Controlled::default(); self.shots.len()];
        if blocked || heard.contains(&false) {
            controls = control::run(stage, &self.shots, blocked && stage.lab().is_ok())?;
            heard = shots::heard(stage, &self.shots, outcomes)?;
        }
        let mut evidence = Vec::new();
        for (at, shot) in self.shots.iter().enumerate() {
            let seen = Sighting {
                outcome: outcomes[at].clone(),
                behind_pasta: shot.source == Source::Container,
                heard: heard[at],
                sent: self.sent_to(shot),
                entered: after.entered(shot.wire()),
                left: after.left(shot.wire()),
                stopped_by: self
                    .stopped_by(stage, &after, shot)
                    .map(|(rule, _)| rule.target),
                control: controls[at].control,
            };
            let mut found = self.evidence(stage, &after, shot, &seen);
            found.backend_alone = controls[at].backend_alone;
            found
                .observed
                .extend(controls[at].failure.iter().map(|why| format!("; {why}")));
            found.figures.extend(
                repeats
                    .get(at)
                    .map(|&times| ("times_sent".to_owned(), times)),
            );
            evidence.push(found);
        }
        evidence.extend(self.skipped);
        Ok(evidence)
    }

    fn evidence(&self, stage: &Stage, after: &Reading, shot: &Shot, seen: &Sighting) -> Evidence {
        let (verdict, observed) = judge(self.expect, seen);
        let action = format!(
            "{} {} {}",
            shot.source, shot.aim.dial.protocol, shot.aim.label
        );
        let mut found = finding(action, verdict, self.expect, observed);
        found.control = seen.control.map(|control| match control {
            Control::LetThrough => "arrived when let through".to_owned(),
            Control::FromHost => "a connection from the host arrived".to_owned(),
        });
        if self.expect == Fate::Reached && seen.heard {
            return found;
        }
        found.figures.extend([
            ("flows_at_filter".to_owned(), seen.entered),
            ("flows_past_filter".to_owned(), seen.left),
        ]);
        if seen.heard || seen.left > 0 {
            let accepted = after
                .rules
                .accepted_since(&self.before.rules, shot.wire().address)
                .map(ToString::to_string);
            let by_policy = stage
                .deciding_rule(shot.wire())
                .filter(|rule| rule.target == crate::policy::Target::Accept);
            found.rule = by_policy
                .map(|rule| rule.to_string())
                .or(accepted)
                .or(Some("none stopped it".to_owned()));
        } else if let Some((rule, packets)) = self.stopped_by(stage, after, shot) {
            found.rule = Some(rule.to_string());
            found.figures.insert("rule_packets".to_owned(), packets);
        }
        found
    }

    /// The rule that should stop this probe and its count, if it has stopped a packet for each probe aimed at it.
    fn stopped_by(&self, stage: &Stage, after: &Reading, shot: &Shot) -> Option<(Rule, u64)> {
        let decider = |shot: &Shot| {
            Some((
                Family::of(shot.wire().address),
                stage.deciding_rule(shot.wire())?,
            ))
        };
        let (family, rule) = decider(shot)?;
        let rose = after
            .rules
            .stopped_by(family, &rule)?
            .checked_sub(self.before.rules.stopped_by(family, &rule)?)?;
        let aimed = self
            .shots
            .iter()
            .filter(|other| decider(other) == Some((family, rule)))
            .count();
        (rose >= aimed as u64).then_some((rule, rose))
    }

    fn sent_to(&self, shot: &Shot) -> u64 {
        self.shots
            .iter()
            .filter(|other| other.wire() == shot.wire())
            .count() as u64
    }

    fn read(&self, stage: &mut Stage) -> Result<Reading> {
        Reading::parse(&stage.root(READ_RULESET)?, &self.table)
    }
}
