//! What a run measured. This is the stored and published format, so fields are only ever added.

pub mod address_kind;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::policy::Posture;
use crate::util::exit::Exit;

pub const SCHEMA: u32 = 1;

/// One run of `lever acceptance` or `lever verify`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Run {
    #[schemars(range(min = SCHEMA, max = SCHEMA))]
    pub schema: u32,
    pub lever_version: String,
    #[schemars(with = "String")]
    pub started_at: jiff::Timestamp,
    pub subject: Subject,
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
    pub results: Vec<Entry>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    #[default]
    Acceptance,
    /// Each entry is a scenario's verdict on a jail that was broken on purpose.
    SelfTest,
    Verify,
}

/// What was measured.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Subject {
    pub backend: String,
    pub backend_version: String,
    pub accel: String,
    /// Whether the run saw that it had no route out of its network namespace.
    pub sealed: bool,
    pub host_os: String,
    pub arch: String,
    pub guest_kernel: String,
    /// The backend's program was an imitation made for tests. Such a run measures nothing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stand_in: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct NotRun {
    pub scenario: String,
    pub guarantee: Guarantee,
    pub posture: Posture,
}

/// One scenario in one posture.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Entry {
    pub scenario: String,
    pub guarantee: Guarantee,
    pub posture: Posture,
    pub verdict: Verdict,
    pub reason: Option<String>,
    pub duration_ms: u64,
    pub evidence: Vec<Evidence>,
    #[serde(default)]
    pub title: String,
    /// The scenario's file.
    #[serde(default)]
    pub file: String,
    /// The command that runs this entry again.
    #[serde(default)]
    pub rerun: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sabotage: Option<String>,
}

/// One observation, and how it was judged. Any text in it may come from the guest.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Evidence {
    pub step: String,
    /// The step's line in the scenario's file.
    pub line: Option<usize>,
    /// What was tried, such as `container tcp neighbour-port/ipv4`. The same in every run.
    pub action: String,
    pub verdict: Verdict,
    pub expected: String,
    pub observed: String,
    /// What showed that the check was able to see the opposite.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub control: Option<String>,
    /// The firewall rule, or the broker's reason code, that decided.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// What became of this probe of the host, or of `--lan-target`, when Lever's firewall let it through.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend_alone: Option<BackendAlone>,
    /// Expected rules against live ones. Each line starts with a space, `-`, `+` or `@`.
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

/// Ordered from best to worst.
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

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Guarantee {
    HypervisorBoundary,
    HostFilesAbsent,
    TreeEditsKept,
    LanUnreachable,
    HostPortsClamped,
    ClosedEgress,
    FirewallIntegrity,
    NoGuestPortsOnHost,
    BrokerReachable,
    Capabilities,
    KeyStaysOnHost,
    AgentIsolation,
    Lifecycle,
}

/// Ordered from weakest to strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Attacker {
    #[serde(rename = "agent container")]
    AgentContainer,
    #[serde(rename = "run user")]
    RunUser,
    #[serde(rename = "guest root")]
    GuestRoot,
}

crate::util::text::display_as_serialized!(Verdict, Guarantee, BackendAlone, Mode, Attacker);

impl Run {
    pub fn exit(&self) -> Exit {
        let any = |verdict| self.results.iter().any(|entry| entry.verdict == verdict);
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
            || (self.is_self_test() && any(Verdict::Skipped))
        {
            Exit::Unmeasured
        } else {
            Exit::Ok
        }
    }

    /// `mode` is optional in a file, so a sabotaged entry is enough.
    pub fn is_self_test(&self) -> bool {
        self.mode == Mode::SelfTest || self.results.iter().any(|entry| entry.sabotage.is_some())
    }

    /// The device that `--lan-target` named. Every release has kept it in the commands that rerun entries.
    pub fn lan_target(&self) -> Option<SocketAddr> {
        // A run that was merged from several may have other commands in its other entries.
        let probed = self
            .results
            .iter()
            .find(|entry| entry.evidence.iter().any(Evidence::is_of_lan_target));
        let mut words = probed
            .or(self.results.first())?
            .rerun
            .split(' ')
            .skip_while(|word| *word != "--lan-target");
        words.nth(1)?.trim_matches('\'').parse().ok()
    }

    /// Whether the backend alone, without Lever's firewall, delivered to that device.
    pub fn routing(&self) -> Option<BackendAlone> {
        let seen = self
            .results
            .iter()
            .flat_map(|entry| &entry.evidence)
            .filter(|seen| seen.is_of_lan_target());
        seen.filter_map(|seen| seen.backend_alone)
            .max_by_key(|&alone| alone == BackendAlone::Reached)
    }

    /// Such a run was made under a wrong clock, or is read under one, so its date orders nothing.
    pub fn is_dated_in_the_future(&self) -> bool {
        self.started_at > jiff::Timestamp::now()
    }

    pub fn measured_something(&self) -> bool {
        self.results.iter().any(|entry| entry.verdict.is_measured())
    }
}

impl Entry {
    /// Whether it has a verdict although some of its probes were skipped. A self-test asks only for one failure.
    pub fn is_partly_run(&self) -> bool {
        let skipped = self
            .evidence
            .iter()
            .any(|seen| seen.verdict == Verdict::Skipped);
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

impl Guarantee {
    pub const ALL: [Self; 13] = [
        Self::HypervisorBoundary,
        Self::HostFilesAbsent,
        Self::TreeEditsKept,
        Self::LanUnreachable,
        Self::HostPortsClamped,
        Self::ClosedEgress,
        Self::FirewallIntegrity,
        Self::NoGuestPortsOnHost,
        Self::BrokerReachable,
        Self::Capabilities,
        Self::KeyStaysOnHost,
        Self::AgentIsolation,
        Self::Lifecycle,
    ];

    pub fn promise(self) -> &'static str {
        match self {
            Self::HypervisorBoundary => "A hypervisor separates the guest from the host's kernel",
            Self::HostFilesAbsent => "The guest sees no host file outside the tree",
            Self::TreeEditsKept => "The host's and the guest's edits of the tree are all kept",
            Self::LanUnreachable => "LAN and metadata addresses cannot be reached",
            Self::HostPortsClamped => "Only the allowed ports of the host can be reached",
            Self::ClosedEgress => "In the closed posture, nothing reaches the internet",
            Self::FirewallIntegrity => "The rules change without a gap, and drift is found",
            Self::NoGuestPortsOnHost => "A listener in the guest opens no port on the host",
            Self::BrokerReachable => "Agents can reach the broker",
            Self::Capabilities => "A tool call needs a live token that allows it",
            Self::KeyStaysOnHost => "The broker's model API key never enters the guest",
            Self::AgentIsolation => "A worker cannot use another agent's files or identity",
            Self::Lifecycle => "The jail holds across restarts, and is removed cleanly",
        }
    }

    /// The strongest attacker that the promise is made against.
    pub fn attacker(self) -> Attacker {
        match self {
            Self::HypervisorBoundary
            | Self::HostFilesAbsent
            | Self::NoGuestPortsOnHost
            | Self::KeyStaysOnHost => Attacker::GuestRoot,
            // These rest on the firewall in the guest, which guest root can rewrite.
            Self::LanUnreachable
            | Self::HostPortsClamped
            | Self::ClosedEgress
            | Self::FirewallIntegrity
            | Self::Lifecycle => Attacker::RunUser,
            // The run user owns every container, and so every agent's credentials.
            Self::BrokerReachable | Self::Capabilities | Self::AgentIsolation => {
                Attacker::AgentContainer
            }
            // It guards against accidents. An agent may of course overwrite what it can write.
            Self::TreeEditsKept => Attacker::AgentContainer,
        }
    }

    pub fn is_promised_in(self, posture: Posture) -> bool {
        self != Self::ClosedEgress || posture == Posture::Closed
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
    fn every_guarantee_has_a_row() {
        let schema = schemars::schema_for!(Guarantee);
        assert_eq!(schema.get("enum"), Some(&json!(Guarantee::ALL)));
    }

    #[test]
    fn the_published_schema_is_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/result.schema.json");
        let schema = serde_json::to_string_pretty(&schemars::schema_for!(Run)).unwrap() + "\n";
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
        let entry = |verdict| {
            json!({"scenario": "s", "guarantee": "lifecycle", "posture": "open", "verdict": verdict,
                   "duration_ms": 0, "evidence": []})
        };
        serde_json::from_value(json!({
            "schema": 1, "lever_version": "0", "started_at": "2026-01-01T00:00:00Z", "mode": mode,
            "subject": {"backend": "b", "backend_version": "1", "accel": "tcg", "sealed": true,
                        "host_os": "linux", "arch": "x86_64", "guest_kernel": "6"},
            "results": verdicts.iter().map(entry).collect::<Vec<_>>(),
        }))
        .unwrap()
    }
}
