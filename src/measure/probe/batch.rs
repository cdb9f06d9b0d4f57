//! Runs the probes of one `probe` step together, and turns what was observed into evidence.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::control_probe::{self, ControlResult};
use super::judge::{Observation, judge};
use super::send::{self, Probe, delivery_timeout};
use super::shared::{Nonce, ProbeOutcome, Source};
use super::target::{self, Listener, Resolution};
use super::trace::{self, Reading};
use crate::measure::evidence;
use crate::measure::lab::Lab;
use crate::measure::scenario::{Delivery, ProbeStep};
use crate::measure::under_test::JailUnderTest;
use crate::policy::{self, Family, Rule};
use crate::protocol::control::ListRuleset;
use crate::results::{Evidence, Verdict};
use crate::util::process::wait_until;

/// The timeout for a connection that should get no answer. It can be short, because a leak is
/// detected by the trace and not by the sender.
pub(super) const DROP_TIMEOUT: Duration = Duration::from_millis(300);

/// The probes of one step, with their decoys and their trace in place.
pub struct Batch {
    expect: Delivery,
    probes: Vec<Probe>,
    /// The evidence for probes that cannot be sent on this host.
    skipped: Vec<Evidence>,
    trace_table: String,
    /// The reading against which the rules' counters are compared.
    baseline: Reading,
}

impl Batch {
    /// Starts the probers, resolves the targets, and installs the decoys and the trace.
    pub fn prepare(jail: &mut dyn JailUnderTest, step: &ProbeStep) -> Result<Self> {
        for &source in step.from.iter() {
            jail.client()?.start_prober(source)?;
        }
        let (probes, skipped) = plan_probes(jail, step)?;
        Self::of_probes(jail, step.expect, step.repeat, probes, skipped)
    }

    /// Installs the decoys and the trace for probes whose targets are already resolved.
    pub(super) fn of_probes(
        jail: &mut dyn JailUnderTest,
        expect: Delivery,
        repeat: bool,
        probes: Vec<Probe>,
        skipped: Vec<Evidence>,
    ) -> Result<Self> {
        let decoys = probes
            .iter()
            .filter(|probe| probe.target.listener == Listener::Decoy)
            .map(Probe::wire)
            .collect();
        let client = jail.client()?;
        client.add_decoys(decoys)?;
        // A repeated probe has its own table, so that other probes can run while it repeats.
        let suffix = if repeat { "repeated" } else { "once" };
        let trace_table = format!("{}_{suffix}", client.trace_prefix);
        let ruleset = client.timed_ruleset(Some(trace::install(&trace_table)))?;
        let baseline = Reading::parse(&ruleset, &trace_table)?;
        Ok(Self {
            expect,
            probes,
            skipped,
            trace_table,
            baseline,
        })
    }

    /// Sends each probe once, and judges it.
    pub fn run(self, jail: &mut dyn JailUnderTest) -> Result<Vec<Evidence>> {
        let timeout = if self.expect == Delivery::Dropped {
            DROP_TIMEOUT
        } else {
            delivery_timeout(jail)?
        };
        let outcomes = send::send_once(jail, &self.probes, timeout)?;
        self.conclude(jail, &outcomes, &[])
    }

    /// As [`Self::run`], with the host's firewall open to the probes.
    pub fn run_past_host(self, lab: &mut Lab) -> Result<Vec<Evidence>> {
        let destinations = self.probes.iter().map(Probe::wire).collect();
        lab.with_exceptions(&destinations, |lab| self.run(lab))
    }

    /// Starts sending the probes over and over. Returns once each has reached the firewall.
    pub fn start_repeating(&self, jail: &mut dyn JailUnderTest) -> Result<()> {
        send::start_repeating(jail, &self.probes, DROP_TIMEOUT)?;
        let all_entered = wait_until(delivery_timeout(jail)?, || -> Result<bool> {
            let now = self.read_trace(jail)?;
            Ok(self
                .probes
                .iter()
                .all(|probe| self.has_entered(&now, probe)))
        })?;
        ensure!(all_entered, "the repeated probe never reached the firewall");
        Ok(())
    }

    /// Stops the repeated probes, and judges them.
    pub fn stop_repeating(mut self, jail: &mut dyn JailUnderTest) -> Result<Vec<Evidence>> {
        // A firewall commit since the start would have reset the counters, so take a new baseline.
        // The trace still covers the whole time.
        self.baseline = self.read_trace(jail)?;
        wait_until(delivery_timeout(jail)?, || -> Result<bool> {
            let now = self.read_trace(jail)?;
            let is_settled = |probe: &Probe| {
                now.passed_firewall(probe.wire()) > 0
                    || self.stopped_by(jail, &now, probe).is_some()
            };
            Ok(self.probes.iter().all(is_settled))
        })?;
        let times_sent = send::stop_repeating(jail, &self.probes)?;
        let outcome = |&times: &u64| match times {
            0 => ProbeOutcome::NotSent("a send failed, so repeating stopped".into()),
            _ => ProbeOutcome::Sent,
        };
        let outcomes: Vec<_> = times_sent.iter().map(outcome).collect();
        self.conclude(jail, &outcomes, &times_sent)
    }

    /// Waits for the probes that were sent, sends their controls, and judges each probe.
    /// `times_sent` is empty unless the probes were repeated.
    fn conclude(
        self,
        jail: &mut dyn JailUnderTest,
        outcomes: &[ProbeOutcome],
        times_sent: &[u64],
    ) -> Result<Vec<Evidence>> {
        let (mut arrived, reading) = self.wait_until_settled(jail, outcomes)?;
        // Leave no trace table in a live jail.
        if jail.as_lab().is_none() {
            jail.client()?.ask(trace::remove(&self.trace_table))?;
        }

        let mut controls = vec![ControlResult::default(); self.probes.len()];
        if self.expects_denial() || arrived.contains(&false) {
            controls = match jail.as_lab() {
                Some(lab) if self.expects_denial() => {
                    control_probe::send_through_firewall(lab, &self.probes)?
                }
                _ => control_probe::send_from_host(jail.canaries(), &self.probes)?,
            };
            // Ask the listeners again, in case a probe arrived late.
            arrived = send::arrivals(jail, &self.probes, outcomes)?;
        }
        let mut evidence = Vec::new();
        for (index, probe) in self.probes.iter().enumerate() {
            let control = &controls[index];
            let seen = Observation {
                outcome: outcomes[index].clone(),
                behind_pasta: probe.source == Source::Container,
                arrived: arrived[index],
                sent: self.count_with_same_destination(probe),
                reached_firewall: reading.reached_firewall(probe.wire()),
                passed_firewall: reading.passed_firewall(probe.wire()),
                stopped_by: self
                    .stopped_by(jail, &reading, probe)
                    .map(|(rule, _)| rule.target),
                control: control.control,
            };
            let mut found = self.evidence(jail, &reading, probe, &seen);
            found.backend_alone = control.backend_alone;
            if let Some(error) = &control.host_error {
                found.observed += &format!("; {error}");
            }
            if let Some(&times) = times_sent.get(index) {
                found.figures.insert("times_sent".to_owned(), times);
            }
            evidence.push(found);
        }
        evidence.extend(self.skipped);
        Ok(evidence)
    }

    /// Waits until each probe has arrived, been stopped or leaked, because pasta and the backend
    /// forward packets with a delay. Returns which probes arrived, and the last trace reading.
    fn wait_until_settled(
        &self,
        jail: &mut dyn JailUnderTest,
        outcomes: &[ProbeOutcome],
    ) -> Result<(Vec<bool>, Reading)> {
        let mut arrived = Vec::new();
        let mut reading = Reading::default();
        wait_until(delivery_timeout(jail)?, || -> Result<bool> {
            arrived = send::arrivals(jail, &self.probes, outcomes)?;
            if !self.expects_denial() && !arrived.contains(&false) {
                return Ok(true);
            }
            reading = self.read_trace(jail)?;
            let mut states = self.probes.iter().zip(outcomes).zip(&arrived);
            Ok(states.all(|((probe, outcome), &arrived)| {
                let has_left = reading.passed_firewall(probe.wire()) > 0;
                let stopped = !has_left && self.has_entered(&reading, probe);
                let leaked = has_left && self.expects_denial();
                arrived || stopped || leaked || matches!(outcome, ProbeOutcome::NotSent(_))
            }))
        })?;
        // nft reads counters before sets, so a late flow may be in the trace but not yet counted.
        let is_uncounted = |probe: &Probe| self.stopped_by(jail, &reading, probe).is_none();
        if self.expects_denial() && self.probes.iter().any(is_uncounted) {
            reading = self.read_trace(jail)?;
        }
        Ok((arrived, reading))
    }

    fn evidence(
        &self,
        jail: &dyn JailUnderTest,
        reading: &Reading,
        probe: &Probe,
        seen: &Observation,
    ) -> Evidence {
        let (verdict, conclusion) = judge(self.expect, seen);
        let action = format!(
            "{} {} {}",
            probe.source, probe.target.dial.protocol, probe.target.label
        );
        let mut found = evidence::new(action, verdict, self.expect, conclusion);
        found.control = seen.control.map(|control| control.to_string());
        if self.expect == Delivery::Reached && seen.arrived {
            return found;
        }
        found.figures.extend([
            ("flows_at_filter".to_owned(), seen.reached_firewall),
            ("flows_past_filter".to_owned(), seen.passed_firewall),
        ]);
        if seen.arrived || seen.passed_firewall > 0 {
            found.rule = Some(self.accepted_by(jail, reading, probe));
        } else if let Some((rule, packets)) = self.stopped_by(jail, reading, probe) {
            found.rule = Some(rule.to_string());
            found.figures.insert("rule_packets".to_owned(), packets);
        }
        found
    }

    /// Describes the rule that let the probe pass the firewall.
    fn accepted_by(&self, jail: &dyn JailUnderTest, reading: &Reading, probe: &Probe) -> String {
        if let Some(rule) = jail.deciding_rule(probe.wire())
            && rule.target == policy::RuleAction::Accept
        {
            return rule.to_string();
        }
        reading
            .rules
            .accepted_since(&self.baseline.rules, probe.wire().address)
            .map_or("none stopped it".to_owned(), ToString::to_string)
    }

    /// Returns the rule that should stop this probe, and how far its counter has risen. Returns
    /// `None` unless the counter rose by at least one packet for each probe that the rule decides.
    fn stopped_by(
        &self,
        jail: &dyn JailUnderTest,
        reading: &Reading,
        probe: &Probe,
    ) -> Option<(Rule, u64)> {
        let deciding_rule = |probe: &Probe| {
            let rule = jail.deciding_rule(probe.wire())?;
            Some((Family::of(probe.wire().address), rule))
        };
        let (family, rule) = deciding_rule(probe)?;
        let now = reading.rules.stopped_by(family, &rule)?;
        let before = self.baseline.rules.stopped_by(family, &rule)?;
        let packets = now.checked_sub(before)?;
        let probes = self
            .probes
            .iter()
            .filter(|other| deciding_rule(other) == Some((family, rule)))
            .count();
        (packets >= probes as u64).then_some((rule, packets))
    }

    fn expects_denial(&self) -> bool {
        self.expect != Delivery::Reached
    }

    /// Whether the firewall has seen a flow for each probe to this probe's destination.
    fn has_entered(&self, reading: &Reading, probe: &Probe) -> bool {
        reading.reached_firewall(probe.wire()) >= self.count_with_same_destination(probe)
    }

    fn count_with_same_destination(&self, probe: &Probe) -> u64 {
        self.probes
            .iter()
            .filter(|other| other.wire() == probe.wire())
            .count() as u64
    }

    fn read_trace(&self, jail: &mut dyn JailUnderTest) -> Result<Reading> {
        Reading::parse(&jail.client()?.ask(ListRuleset)?, &self.trace_table)
    }
}

/// Returns a probe for each of the step's sources and targets, and the evidence for each probe
/// that must be skipped.
pub(super) fn plan_probes(
    jail: &mut dyn JailUnderTest,
    step: &ProbeStep,
) -> Result<(Vec<Probe>, Vec<Evidence>)> {
    let mut probes = Vec::new();
    let mut skipped = Vec::new();
    for (target, protocol) in step.targets() {
        let resolutions =
            target::resolve(jail, target, protocol, &step.families, step.layer.is_some())?;
        let is_on_link = |found: &Resolution| found.as_ref().is_ok_and(|target| target.on_link);
        ensure!(
            !step.from.contains(&Source::Container) || !resolutions.iter().all(is_on_link),
            "a container cannot send to a target on its own link; probe it from `guest` or `host-network`"
        );
        for resolution in &resolutions {
            for &source in step.from.iter() {
                match resolution {
                    Ok(target) if target.on_link && source == Source::Container => {}
                    Ok(target) => probes.push(Probe {
                        source,
                        target: target.clone(),
                        nonce: Nonce::fresh(),
                        connection: step.connection.as_ref().map(ToString::to_string),
                        requires_open_connection: step.connection.is_some()
                            && step.expect != Delivery::Reached,
                        as_reply: step.as_reply,
                    }),
                    Err(skip) => skipped.push(evidence::new(
                        format!("{source} {protocol} {}", skip.label),
                        Verdict::Skipped,
                        step.expect,
                        skip.reason,
                    )),
                }
            }
        }
    }
    let is_far = |probe: &&Probe| matches!(probe.target.listener, Listener::FarSide(_));
    let far = probes
        .iter()
        .filter(is_far)
        .map(|probe| probe.wire().address);
    let far = BTreeSet::from_iter(far).into_iter().collect();
    jail.client()?.remove_decoys(far)?;
    Ok((probes, skipped))
}
