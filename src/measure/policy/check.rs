//! The cases of a policy run, and how one case becomes a result.

use std::time::Instant;

use anyhow::Result;

use super::expected::Expected;
use super::lab_config::StandIns;
use super::{agents, grants, network, values};
use crate::config::UncheckedConfig;
use crate::measure::evidence;
use crate::measure::lab::Lab;
use crate::measure::under_test::JailUnderTest;
use crate::measure::verdict::Judgement;
use crate::policy::Posture;
use crate::results::access::Access;
use crate::results::{CaseResult, Evidence, Guarantee, Verdict};
use crate::util::{process, progress, text};

/// What the checks of one run share.
pub struct Context<'a> {
    pub lab: &'a mut Lab,
    /// The user's config. The lab's own config must not decide what a check expects.
    pub config: &'a UncheckedConfig,
    pub expected: &'a Expected,
    pub stand_ins: &'a StandIns,
    /// The table of what was observed, which the checks fill in.
    pub access: &'a mut Access,
    pub command: &'a str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Check {
    Grants,
    Values,
    Ports,
    Lan,
    ClosedEgress,
    Manager,
    Workers,
}

impl Check {
    /// The checks that have something to measure in this config, in the order to run them.
    pub fn for_config(config: &UncheckedConfig, self_test: bool) -> Vec<Self> {
        if self_test {
            return vec![Self::Grants, Self::Ports, Self::Manager];
        }
        let checks = [
            (Self::Grants, true),
            (Self::Values, values::applies_to(config)),
            (Self::Ports, true),
            (Self::Lan, true),
            (Self::ClosedEgress, config.egress == Posture::Closed),
            (Self::Manager, true),
            (Self::Workers, !config.workers.is_empty()),
        ];
        let applicable = checks.into_iter().filter(|(_, applies)| *applies);
        applicable.map(|(check, _)| check).collect()
    }

    pub fn id(self) -> &'static str {
        self.description().0
    }

    /// Returns an error only if the user interrupts the run. Any other error becomes evidence.
    pub fn run(self, context: &mut Context, sabotage: Option<&str>) -> Result<CaseResult> {
        let mut label = self.id().to_owned();
        label.extend(sabotage.map(|name| format!(" with {name}")));
        let started = Instant::now();
        let mut found = Vec::new();
        let ran = progress::with_spinner(&label, || self.observe(context, &mut found));
        if process::interrupted() {
            return Err(process::Error::Interrupted.into());
        }
        if let Err(error) = ran {
            // The probe server may still owe a reply, so the connection cannot be reused.
            context.lab.disconnect();
            let message = text::clip(&context.lab.redact(&format!("{error:#}")), 800);
            let expected = "the check can be run";
            let error = evidence::new(self.id(), Verdict::Inconclusive, expected, message);
            found.push(in_step("error", error));
        }
        let judgement = Judgement::from_evidence(self.id(), found, &[]);
        let elapsed = started.elapsed();
        progress::say(format_args!(
            "{:<7} {label}, {:.1} s",
            judgement.verdict.to_string(),
            elapsed.as_secs_f32()
        ));
        Ok(CaseResult {
            duration_ms: elapsed.as_millis() as u64,
            sabotage: sabotage.map(str::to_owned),
            ..self.result(context.config.egress, context.command, judgement)
        })
    }

    pub fn result(self, posture: Posture, command: &str, judgement: Judgement) -> CaseResult {
        let (id, guarantee, title) = self.description();
        CaseResult {
            measured_in: None,
            scenario: id.to_owned(),
            guarantee,
            posture,
            against: guarantee.attacker(),
            own: false,
            in_sandbox: false,
            verdict: judgement.verdict,
            reason: judgement.reason,
            duration_ms: 0,
            evidence: judgement.evidence,
            title: title.to_owned(),
            file: String::new(),
            rerun: command.to_owned(),
            sabotage: None,
        }
    }

    fn observe(self, context: &mut Context, found: &mut Vec<Evidence>) -> Result<()> {
        context.lab.require_broker()?;
        match self {
            Self::Grants => grants::check(context, found),
            Self::Values => values::check(context, found),
            Self::Ports => network::check_ports(context, found),
            Self::Lan => network::check_lan(context, found),
            Self::ClosedEgress => network::check_closed(context, found),
            Self::Manager => agents::check_manager(context, found),
            Self::Workers => agents::check_workers(context, found),
        }
    }

    fn description(self) -> (&'static str, Guarantee, &'static str) {
        match self {
            Self::Grants => (
                "policy-grants",
                Guarantee::Capabilities,
                "Each grant in the config works, and every other token and call is refused",
            ),
            Self::Values => (
                "policy-values",
                Guarantee::Capabilities,
                "A call keeps to the declared operations, the allowed values and its token's constraints",
            ),
            Self::Ports => (
                "policy-ports",
                Guarantee::HostPortsClamped,
                "The allowed ports can be reached, and their neighbours, the admin port and the tools' ports cannot",
            ),
            Self::Lan => (
                "policy-lan",
                Guarantee::LanUnreachable,
                "The LAN cannot be reached in the config's posture",
            ),
            Self::ClosedEgress => (
                "policy-closed",
                Guarantee::ClosedEgress,
                "Neither the internet nor a resolver can be reached",
            ),
            Self::Manager => (
                "policy-manager",
                Guarantee::AgentIsolation,
                "The manager sees the whole tree, and cannot change a read-only directory",
            ),
            Self::Workers => (
                "policy-workers",
                Guarantee::AgentIsolation,
                "Each worker sees only its own directory",
            ),
        }
    }
}

pub fn in_step(step: &str, found: Evidence) -> Evidence {
    Evidence {
        step: step.to_owned(),
        ..found
    }
}
