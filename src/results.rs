//! What a run measured. This is the stored and published format, so fields are only ever added.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::Posture;

pub const SCHEMA: u32 = 1;

/// One run of `lever acceptance` or `lever verify`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Run {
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
    /// What was tried, such as `container tcp host-loopback/ipv4`. The same in every run.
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
    /// What became of this probe of a host canary when Lever's firewall let it through.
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
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Skipped,
    Pass,
    Limit,
    Inconclusive,
    Fail,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Guarantee {
    HypervisorBoundary,
    HostFilesAbsent,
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

crate::text::display_as_serialized!(Verdict, Guarantee, BackendAlone, Mode);
