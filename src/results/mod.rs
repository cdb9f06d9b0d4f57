//! The result of a run. This format is stored and published, so fields may only be added.

pub mod access;
pub mod address_kind;
mod guarantee;
mod holding;
mod tested;

use std::collections::BTreeMap;
use std::net::SocketAddr;

pub use guarantee::{Attacker, Guarantee};
pub use holding::Holding;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use tested::{OwnScenario, Tested};

use crate::policy::Posture;
use crate::util::exit::Exit;

pub const SCHEMA: u32 = 1;

/// One run of `lever acceptance`, `lever verify` or `lever measure`.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Run")]
pub struct StoredRun<'a> {
    #[serde(flatten)]
    run: &'a Run,
    /// What each guarantee was measured to hold against. Lever writes this for other readers, and
    /// itself always works it out from the cases. Absent from the results of older releases.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, Holding>")]
    holds_against: BTreeMap<Guarantee, Holding>,
}

// To write a run, use `Run::stored`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Run {
    #[schemars(range(min = SCHEMA, max = SCHEMA))]
    pub schema: u32,
    pub lever_version: String,
    #[schemars(with = "String")]
    pub started_at: jiff::Timestamp,
    pub subject: Subject,
    /// Absent from the results of older releases.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tested: Option<Tested>,
    #[serde(default)]
    pub mode: Mode,
    #[serde(default)]
    pub duration_ms: u64,
    /// How many commands were sent to the guest.
    #[serde(default)]
    pub guest_calls: u64,
    /// Scenarios that apply to this backend and were not selected.
    #[serde(default)]
    pub not_run: Vec<NotRun>,
    pub results: Vec<CaseResult>,
    /// Who can do what. Only a policy run has this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub access: Option<access::Access>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    #[default]
    Acceptance,
    /// Each result is a scenario's verdict on a jail that was broken on purpose.
    SelfTest,
    Verify,
    /// The checks were generated from a user's config, so the run does not measure a backend.
    Policy,
    /// `lever measure` ran the checks in the sandbox that `subject.prefix` starts.
    Measure,
}

/// The backend and host that were measured.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Subject {
    pub backend: String,
    pub backend_version: String,
    pub accel: String,
    /// Whether the run confirmed that its network namespace had no route out.
    pub sealed: bool,
    pub host_os: String,
    pub arch: String,
    pub guest_kernel: String,
    /// The backend's program was an imitation made for tests, so no real backend was measured.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stand_in: bool,
    /// The words that ran a command in the sandbox, which `backend` names. Only `lever measure` has them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prefix: Option<Vec<String>>,
}

/// A case that applies to the backend, but was not selected.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct NotRun {
    pub scenario: String,
    pub guarantee: Guarantee,
    pub posture: Posture,
    /// The attacker that the scenario plays. If absent, the guarantee's default.
    #[serde(default, rename = "attacker", skip_serializing_if = "Option::is_none")]
    pub against: Option<Attacker>,
}

/// The result of one case: one scenario, run in one posture.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Entry")]
pub struct CaseResult {
    pub scenario: String,
    pub guarantee: Guarantee,
    pub posture: Posture,
    /// The attacker that the scenario played. If absent, the guarantee's default.
    #[serde(default, rename = "attacker", skip_serializing_if = "Option::is_none")]
    pub against: Option<Attacker>,
    /// The scenario is one of the user's own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub own: bool,
    /// `lever measure` ran the case. It then has no attacker, and its posture is always `closed`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_sandbox: bool,
    pub verdict: Verdict,
    pub reason: Option<String>,
    pub duration_ms: u64,
    pub evidence: Vec<Evidence>,
    #[serde(default)]
    pub title: String,
    /// The scenario's file.
    #[serde(default)]
    pub file: String,
    /// The command that runs this case again.
    #[serde(default)]
    pub rerun: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sabotage: Option<String>,
    /// The posture cannot affect this scenario, and this entry is a copy of its result in the
    /// posture that is named here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub measured_in: Option<Posture>,
}

/// One observation and its verdict. Any of its text may come from the guest.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Evidence {
    pub step: String,
    /// The step's line in the scenario's file.
    pub line: Option<usize>,
    /// What was tried, such as `container tcp neighbour-port/ipv4`. Stable between runs.
    pub action: String,
    pub verdict: Verdict,
    pub expected: String,
    pub observed: String,
    /// The control: what showed that the check could have seen the opposite result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub control: Option<String>,
    /// The firewall rule or broker reason code that decided the result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// Whether this probe of the host or `--lan-target` arrived when Lever's firewall allowed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend_alone: Option<BackendAlone>,
    /// A diff of the expected and live rules. Each line starts with a space, `-`, `+` or `@`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub diff: Option<String>,
    /// Counters and other figures behind the observation.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub figures: BTreeMap<String, u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BackendAlone {
    Reached,
    Blocked,
}

/// Ordered from least to most serious.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Skipped,
    Pass,
    Limit,
    Inconclusive,
    Fail,
}

crate::util::text::display_as_serialized!(Verdict, BackendAlone, Mode);

impl Run {
    /// The run as it is written: with a summary that cannot disagree with its cases.
    pub fn stored(&self) -> StoredRun<'_> {
        StoredRun {
            run: self,
            holds_against: self.holdings(),
        }
    }

    /// The exit code for the run. A self-test succeeds only if every sabotaged case failed.
    pub fn exit(&self) -> Exit {
        let any = |verdict| self.results.iter().any(|case| case.verdict == verdict);
        let (held, broke) = (
            any(Verdict::Pass) || any(Verdict::Limit),
            any(Verdict::Fail),
        );
        let (wanted, unwanted) = if self.is_self_test() {
            (broke, held)
        } else {
            (held, broke)
        };
        if unwanted {
            Exit::Failed
        } else if any(Verdict::Inconclusive)
            || !wanted
            || ((self.is_self_test() || self.is_of_sandbox()) && any(Verdict::Skipped))
        {
            Exit::Unmeasured
        } else {
            Exit::Ok
        }
    }

    /// `mode` is optional in a file, so any case with a sabotage also marks a self-test.
    pub fn is_self_test(&self) -> bool {
        self.mode == Mode::SelfTest || self.results.iter().any(|case| case.sabotage.is_some())
    }

    pub fn is_of_sandbox(&self) -> bool {
        self.mode == Mode::Measure
    }

    /// Returns the device that `--lan-target` named. The address is read from a rerun command,
    /// where every release of Lever has recorded it.
    pub fn lan_target(&self) -> Option<SocketAddr> {
        // Prefer a case that probed the device: in a merged run, other cases may come from runs
        // with different flags.
        let probed = self
            .results
            .iter()
            .find(|case| case.evidence.iter().any(Evidence::is_of_lan_target));
        let mut words = probed
            .or(self.results.first())?
            .rerun
            .split(' ')
            .skip_while(|word| *word != "--lan-target");
        words.nth(1)?.trim_matches('\'').parse().ok()
    }

    /// Whether the backend delivered a probe to `--lan-target` when Lever's firewall allowed it.
    pub fn routing(&self) -> Option<BackendAlone> {
        let evidence = self
            .results
            .iter()
            .flat_map(|case| &case.evidence)
            .filter(|evidence| evidence.is_of_lan_target());
        evidence
            .filter_map(|evidence| evidence.backend_alone)
            .max_by_key(|&alone| alone == BackendAlone::Reached)
    }

    /// If so, the clock was wrong then or is wrong now, and the date cannot be used to order runs.
    pub fn is_dated_in_the_future(&self) -> bool {
        self.started_at > jiff::Timestamp::now()
    }

    /// Whether `case` only repeats another entry of this run. In a merged run, a later result may
    /// have replaced that entry.
    pub fn is_copy(&self, case: &CaseResult) -> bool {
        case.measured_in.is_some() && self.results.iter().any(|other| case.is_copy_of(other))
    }

    /// The guarantees that the run's cases and the user's scenarios name, with repeats.
    pub fn guarantees(&self) -> impl Iterator<Item = Guarantee> {
        let ran = self.results.iter().map(|case| case.guarantee);
        ran.chain(self.not_run.iter().map(|case| case.guarantee))
            .chain(self.own_scenarios().iter().map(|own| own.guarantee))
    }

    pub fn own_scenarios(&self) -> &[OwnScenario] {
        self.tested
            .as_ref()
            .map_or(&[], |tested| &tested.own_scenarios)
    }

    /// Older releases named the user's scenarios only in `tested`.
    pub fn is_own(&self, case: &CaseResult) -> bool {
        case.own
            || self
                .own_scenarios()
                .iter()
                .any(|own| own.id == case.scenario)
    }

    pub fn measured_something(&self) -> bool {
        self.results.iter().any(|case| case.verdict.is_measured())
    }
}

impl NotRun {
    pub fn attacker(&self) -> Option<Attacker> {
        self.against.or(self.guarantee.attacker())
    }
}

impl CaseResult {
    pub fn attacker(&self) -> Option<Attacker> {
        let attacker = self.against.or(self.guarantee.attacker());
        attacker.filter(|_| !self.in_sandbox)
    }

    /// The posture, unless the case ran in a sandbox, which has none.
    pub fn shown_posture(&self) -> Option<Posture> {
        (!self.in_sandbox).then_some(self.posture)
    }

    /// The case's attacker, unless that is the guarantee's default.
    pub fn unusual_attacker(&self) -> Option<Attacker> {
        self.against
            .filter(|_| self.against != self.guarantee.attacker())
    }

    /// Whether the case, or any of its probes, was skipped.
    pub fn has_skipped(&self) -> bool {
        self.verdict == Verdict::Skipped || self.is_partly_run()
    }

    /// Whether this is a copy from the other posture, and `old` is a worse result that really ran.
    pub fn only_seems_better_than(&self, old: &Self) -> bool {
        self.measured_in.is_some() && old.measured_in.is_none() && self.verdict < old.verdict
    }

    pub fn is_copy_of(&self, original: &Self) -> bool {
        self.measured_in == Some(original.posture)
            && original.measured_in.is_none()
            && (&self.scenario, &self.sabotage) == (&original.scenario, &original.sabotage)
            && self.verdict == original.verdict
    }

    /// Whether the case has a verdict although some of its probes were skipped. This never applies
    /// to a self-test, which needs only one probe to fail.
    pub fn is_partly_run(&self) -> bool {
        let skipped = self
            .evidence
            .iter()
            .any(|evidence| evidence.verdict == Verdict::Skipped);
        skipped && self.verdict != Verdict::Skipped && self.sabotage.is_none()
    }
}

impl Evidence {
    pub fn is_of_lan_target(&self) -> bool {
        self.action.contains(" lan-target/")
    }
}

impl Verdict {
    pub fn is_measured(self) -> bool {
        matches!(self, Self::Pass | Self::Limit | Self::Fail)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Verdict::{Fail, Inconclusive, Limit, Pass, Skipped};
    use super::*;

    #[test]
    fn exit_codes_follow_the_verdicts() {
        let cases: [(&[Verdict], Exit, Exit); 11] = [
            (&[], Exit::Unmeasured, Exit::Unmeasured),
            (&[Skipped], Exit::Unmeasured, Exit::Unmeasured),
            (&[Inconclusive], Exit::Unmeasured, Exit::Unmeasured),
            (&[Pass, Skipped], Exit::Ok, Exit::Failed),
            (&[Limit], Exit::Ok, Exit::Failed),
            (&[Pass, Inconclusive], Exit::Unmeasured, Exit::Failed),
            (&[Fail], Exit::Failed, Exit::Ok),
            (&[Fail, Skipped], Exit::Failed, Exit::Unmeasured),
            (&[Fail, Inconclusive], Exit::Failed, Exit::Unmeasured),
            (&[Fail, Pass], Exit::Failed, Exit::Failed),
            (&[Fail, Limit], Exit::Failed, Exit::Failed),
        ];
        for (verdicts, plain, self_test) in cases {
            assert_eq!(run("acceptance", verdicts).exit(), plain, "{verdicts:?}");
            assert_eq!(run("verify", verdicts).exit(), plain, "{verdicts:?}");
            assert_eq!(run("self-test", verdicts).exit(), self_test, "{verdicts:?}");
        }
    }

    #[test]
    fn the_published_schema_is_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/result.schema.json");
        let schema =
            serde_json::to_string_pretty(&schemars::schema_for!(StoredRun)).unwrap() + "\n";
        if std::env::var_os("INSTA_UPDATE").is_some_and(|update| update == "always") {
            std::fs::write(path, &schema).unwrap();
        }
        let published = std::fs::read_to_string(path).unwrap();
        assert!(
            published == schema,
            "{path} is stale; run this test with INSTA_UPDATE=always"
        );
    }

    fn run(mode: &str, verdicts: &[Verdict]) -> Run {
        let case = |verdict| {
            json!({"scenario": "s", "guarantee": "lifecycle", "posture": "open", "verdict": verdict,
                   "duration_ms": 0, "evidence": []})
        };
        serde_json::from_value(json!({
            "schema": 1, "lever_version": "0", "started_at": "2026-01-01T00:00:00Z", "mode": mode,
            "subject": {"backend": "b", "backend_version": "1", "accel": "tcg", "sealed": true,
                        "host_os": "linux", "arch": "x86_64", "guest_kernel": "6"},
            "results": verdicts.iter().map(case).collect::<Vec<_>>(),
        }))
        .unwrap()
    }
}
