//! The scenario format: the YAML files that say what to measure.

mod broker_steps;
mod check;
mod copy_steps;
#[cfg(test)]
mod coverage_tests;
mod host_steps;
mod live;
mod load;
mod name_steps;
mod network_steps;
#[cfg(test)]
mod promise_tests;
mod read_steps;
mod sandbox_steps;
mod selection;
mod steps;
mod targets;
#[cfg(test)]
mod tests;
mod values;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

pub use self::broker_steps::*;
pub use self::copy_steps::{CopyAction, HostChanges};
pub use self::host_steps::*;
pub use self::load::{load, load_for_any_sandbox, load_for_live_jail};
pub use self::name_steps::{Connect, ConnectExpectation, Hello, Hosts, Message, NONCE, Via};
pub use self::network_steps::{Form, Heartbeat, Layer, NetworkAction};
pub use self::read_steps::*;
pub use self::sandbox_steps::{AnySandbox, Attempt, ScratchArea, ScratchPath};
pub use self::selection::Selection;
pub use self::steps::*;
pub use self::targets::{Place, Target, Targets};
pub use self::values::{Area, HostPath, Many, Name};
use crate::config::yaml;
use crate::measure::probe::shared::Source;
use crate::policy::Posture;
use crate::results::{Attacker, Guarantee};

/// One promise, the steps that measure it, and ways to break it.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    pub id: Name,
    pub guarantee: Guarantee,
    pub title: String,
    /// The attacker that the steps play. By default, the guarantee's own.
    pub against: Option<Against>,
    #[serde(default)]
    pub suite: Suite,
    #[serde(default = "both_postures")]
    pub postures: Vec<Posture>,
    /// The posture cannot affect the scenario. So a run measures it in one posture, and counts that
    /// result for both. `--all` still measures it in each.
    #[serde(default)]
    pub any_posture: bool,
    /// The backends on which the scenario runs. By default, all.
    #[serde(default)]
    pub backends: Vec<BackendName>,
    /// The scenario is skipped unless the run has all of these.
    #[serde(default)]
    pub needs: Vec<Need>,
    pub any_sandbox: Option<AnySandbox>,
    pub steps: Vec<Step>,
    /// A script that runs as guest root after the steps, even if a step failed.
    pub cleanup: Option<String>,
    #[serde(default)]
    pub sabotage: Vec<Sabotage>,
    #[serde(skip)]
    pub file: String,
    #[serde(skip)]
    pub built_in: bool,
    /// The hash of the file's text.
    #[serde(skip)]
    pub sha256: String,
}

#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Deserialize,
    serde::Serialize,
    JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Suite {
    /// Run by `lever acceptance`, even with `--quick`.
    Gate,
    /// Run by `lever verify` on a live jail, and by `lever acceptance`.
    Live,
    /// Run by `lever acceptance`, except with `--quick`.
    #[default]
    Full,
    /// Run only by `lever measure`.
    Sandbox,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Against {
    AgentContainer,
    RunUser,
    GuestRoot,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BackendName {
    Qemu,
    Lima,
    Orbstack,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Need {
    /// A lab in its own closed network namespace, with a canary as its DNS resolver.
    Sealed,
    /// A device named with `--lan-target`. Without that flag the scenario is not selected.
    LanTarget,
    /// The program `git` on the host.
    Git,
}

/// A way to break what a scenario protects, from outside the product.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sabotage {
    pub name: Name,
    /// The step that must fail because of the sabotage.
    pub breaks: Name,
    /// The sabotage is applied just before this step. By default, the step in `breaks`.
    pub at: Option<Name>,
    #[serde(default = "both_postures")]
    pub postures: Vec<Posture>,
    #[serde(default)]
    pub backends: Vec<BackendName>,
    /// The sabotage is skipped unless the run has all of these.
    #[serde(default)]
    pub needs: Vec<Need>,
    /// A script that runs as guest root.
    pub guest_root: Option<String>,
    /// A script that runs as guest root after the steps. The firewall is rebuilt even without it.
    pub undo: Option<String>,
    /// Changes that weaken the jail's config.
    #[serde(default)]
    pub config: Vec<ConfigChange>,
    /// Maps the name of a bad credential to the name of a good credential to use instead.
    #[serde(default, rename = "use")]
    pub swap: BTreeMap<Name, Name>,
    /// A step to leave out.
    pub skip: Option<Name>,
    /// Steps to run when the sabotage is applied.
    #[serde(default)]
    pub steps: Vec<Step>,
    /// Relays the host's ports to the listeners of a `listen` step.
    #[serde(default)]
    pub forward: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ConfigChange {
    /// Sets `egress: open`, whatever the posture.
    OpenEgress,
    /// Adds `neighbour-port` to `allow_ports`.
    AllowNeighbourPort,
    /// Adds `spare-port` to `allow_ports`.
    AllowSparePort,
    /// Adds table C to `allowed_values`.
    AllowTableC,
    /// Lets the worker obtain and delegate `db.read`.
    GrantWorker,
    /// Starts the tool through `env`, with the API key as a variable.
    KeyForTool,
    /// Mounts the tree's parent directory in place of the tree. This replaces the VM.
    MountParent,
    /// Makes `copy: start` mount the tree.
    MountTree,
    /// Sets `hide: []` for a private copy.
    HideNothing,
    /// Sets `llm_auth: subscription`, with a fake token. This needs the open posture.
    Subscription,
}

crate::util::text::display_as_serialized!(Suite);

impl Scenario {
    pub fn read(source: &yaml::Source, file: &str) -> Result<Self, yaml::Error> {
        let mut scenario: Self = source.parse()?;
        for (index, step) in scenario.steps.iter_mut().enumerate() {
            step.line = source.line_of(&["steps", &index.to_string()]);
        }
        scenario.file = file.to_owned();
        scenario.sha256 = crate::util::crypto::digest(source.text().as_bytes());
        let mut problems = check::problems(&scenario, source);
        problems.extend(sandbox_steps::problems(&scenario, source));
        if problems.is_empty() {
            Ok(scenario)
        } else {
            Err(source.error(problems))
        }
    }

    /// The id that the scenario's file gives it, even if [`load`] has renamed a built-in scenario.
    pub fn declared_id(&self) -> &str {
        if !self.built_in {
            return &self.id;
        }
        self.id.trim_start_matches(load::BUILT_IN_PREFIX)
    }

    /// The attacker that the scenario plays. A guarantee of the user's own has no default.
    pub fn attacker(&self) -> Option<Attacker> {
        match self.against {
            Some(Against::AgentContainer) => Some(Attacker::AgentContainer),
            Some(Against::RunUser) => Some(Attacker::RunUser),
            Some(Against::GuestRoot) => Some(Attacker::GuestRoot),
            None => self.guarantee.attacker(),
        }
    }

    pub fn uses_container(&self) -> bool {
        self.steps.iter().any(|step| match &step.action {
            Action::Probe(ProbeStep { from, .. })
            | Action::Run(Run { from, .. })
            | Action::Connect(Connect { from, .. }) => from.contains(&Source::Container),
            action => action.answer().is_some(),
        })
    }

    /// Whether a step or the cleanup runs a script as guest root. Sabotages are not counted.
    pub fn runs_root_scripts(&self) -> bool {
        let as_root = |step: &Step| match &step.action {
            Action::Run(run) => run.from.contains(&Source::Root),
            action => matches!(action, Action::Tamper(_)),
        };
        self.cleanup.is_some() || self.steps.iter().any(as_root)
    }

    /// Whether a step reboots, stops or uses up the VM, so that the guest must boot again.
    pub fn is_slow(&self) -> bool {
        self.steps.iter().any(|step| {
            matches!(
                step.action,
                Action::Machine(_)
                    | Action::Copy(CopyAction::Start)
                    | Action::Heartbeat(_)
                    | Action::Network(NetworkAction::Kill)
            )
        })
    }
}

impl Sabotage {
    /// The step before which the sabotage is applied.
    pub fn start(&self) -> &Name {
        self.at.as_ref().unwrap_or(&self.breaks)
    }
}

/// Whether `backend` is in the list. An empty list means every backend.
pub fn applies_to(backends: &[BackendName], backend: crate::config::BackendKind) -> bool {
    use crate::config::BackendKind::{Lima, Orbstack, Qemu};
    let name = match backend {
        Qemu => BackendName::Qemu,
        Lima => BackendName::Lima,
        Orbstack => BackendName::Orbstack,
    };
    backends.is_empty() || backends.contains(&name)
}

pub fn schema() -> schemars::Schema {
    schemars::schema_for!(Scenario)
}

fn both_postures() -> Vec<Posture> {
    vec![Posture::Open, Posture::Closed]
}
