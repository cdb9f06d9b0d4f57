//! Scenarios: what one says, where they come from, and which are wanted.

mod check;
mod steps;
mod targets;
#[cfg(test)]
mod tests;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use schemars::JsonSchema;
use serde::Deserialize;

pub use self::steps::*;
pub use self::targets::{Place, Target};
pub use self::values::{HostPath, Many, Name};
use crate::config::yaml;
use crate::config::yaml::Source;
use crate::policy::Posture;
use crate::results::Guarantee;
use crate::util::exit::BadInput;
use crate::util::text;

const BUILT_IN: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/scenarios.rs"));
const MAX_FILES: usize = 1000;

/// One promise, the steps that measure it, and ways to break it.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    pub id: Name,
    pub guarantee: Guarantee,
    pub title: String,
    #[serde(default)]
    pub suite: Suite,
    #[serde(default = "both_postures")]
    pub postures: Vec<Posture>,
    /// The backends that it applies to. By default, all.
    #[serde(default)]
    pub backends: Vec<BackendName>,
    /// Without these it is skipped.
    #[serde(default)]
    pub needs: Vec<Need>,
    pub steps: Vec<Step>,
    /// A script for guest root that runs last, however the steps ended.
    pub cleanup: Option<String>,
    #[serde(default)]
    pub sabotage: Vec<Sabotage>,
    #[serde(skip)]
    pub file: String,
    #[serde(skip)]
    pub built_in: bool,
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
    /// Run by `lever acceptance`.
    Gate,
    /// Run by `lever verify` on a live jail, and by `--all`.
    Live,
    /// Run by `--all`.
    #[default]
    Full,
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
    /// A lab with no way out, and a canary as its resolver.
    Sealed,
    /// A device named with `--lan-target`. Without one the scenario is not selected.
    LanTarget,
}

/// A way to break what a scenario protects, from outside the product.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sabotage {
    pub name: Name,
    /// The step that must then fail.
    pub breaks: Name,
    /// The step before which it is done. By default, the one that it breaks.
    pub at: Option<Name>,
    #[serde(default = "both_postures")]
    pub postures: Vec<Posture>,
    #[serde(default)]
    pub backends: Vec<BackendName>,
    /// Without these it is skipped.
    #[serde(default)]
    pub needs: Vec<Need>,
    /// A script for guest root.
    pub guest_root: Option<String>,
    /// A script for guest root that runs last. The firewall is renewed without one.
    pub undo: Option<String>,
    /// Ways in which to widen the jail's config.
    #[serde(default)]
    pub config: Vec<Widening>,
    /// From the name of a bad credential to that of a good one, which takes its place.
    #[serde(default, rename = "use")]
    pub swap: BTreeMap<Name, Name>,
    /// A step to leave out.
    pub skip: Option<Name>,
    /// Steps to add.
    #[serde(default)]
    pub steps: Vec<Step>,
    /// Relays the host's ports to the listeners of a `listen` step.
    #[serde(default)]
    pub forward: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Widening {
    /// `egress: open`, whatever the posture.
    OpenEgress,
    /// `neighbour-port` joins `allow_ports`.
    AllowNeighbourPort,
    /// `spare-port` joins `allow_ports`.
    AllowSparePort,
    /// Table C joins `allowed_values`.
    AllowTableC,
    /// The worker may obtain and delegate `db.read`.
    GrantWorker,
    /// The tree's parent is mounted in its place. This makes a new jail.
    MountParent,
    /// `llm_auth: subscription`, with a fake token. It needs the open posture.
    Subscription,
}

/// Which scenarios a run is for.
#[derive(Default)]
pub struct Selection {
    pub all: bool,
    /// Patterns for ids and guarantees.
    pub only: Vec<String>,
    pub posture: Option<Posture>,
    pub lan_target: bool,
}

crate::util::text::display_as_serialized!(Suite);

impl Scenario {
    pub fn read(source: &Source, file: &str) -> Result<Self, yaml::Error> {
        let mut scenario: Self = source.parse()?;
        for (index, step) in scenario.steps.iter_mut().enumerate() {
            step.line = source.line_of(&["steps", &index.to_string()]);
        }
        scenario.file = file.to_owned();
        let problems = check::problems(&scenario, source);
        if problems.is_empty() {
            Ok(scenario)
        } else {
            Err(source.error(problems))
        }
    }

    pub fn uses_container(&self) -> bool {
        self.steps.iter().any(|step| match &step.action {
            Action::Probe(Probe { from, .. }) | Action::Run(Run { from, .. }) => {
                from.contains(&crate::measure::probe::shared::Source::Container)
            }
            action => action.answer().is_some(),
        })
    }

    /// Whether one of its own steps runs a script as guest root.
    pub fn runs_root_scripts(&self) -> bool {
        let as_root = |step: &Step| match &step.action {
            Action::Run(run) => run
                .from
                .contains(&crate::measure::probe::shared::Source::Root),
            action => matches!(action, Action::Tamper(_)),
        };
        self.cleanup.is_some() || self.steps.iter().any(as_root)
    }

    /// Whether it stops or replaces the guest, which takes a boot.
    pub fn is_slow(&self) -> bool {
        self.steps
            .iter()
            .any(|step| matches!(step.action, Action::Machine(_)))
    }
}

/// An empty list stands for every backend.
pub fn applies_to(backends: &[BackendName], backend: crate::config::BackendKind) -> bool {
    use crate::config::BackendKind::{Lima, Orbstack, Qemu};
    let name = match backend {
        Qemu => BackendName::Qemu,
        Lima => BackendName::Lima,
        Orbstack => BackendName::Orbstack,
    };
    backends.is_empty() || backends.contains(&name)
}

/// The built-in scenarios and those under `dirs`, in the order in which they run.
pub fn load(dirs: &[PathBuf]) -> Result<Vec<Scenario>> {
    let mut scenarios = Vec::new();
    for (file, text) in BUILT_IN {
        scenarios.push(Scenario {
            built_in: true,
            ..Scenario::read(&Source::new(file, text), file)?
        });
    }
    let mut errors = Vec::new();
    for path in dirs
        .iter()
        .map(|dir| files_in(dir))
        .collect::<Result<Vec<_>>>()
        .map_err(BadInput::new)?
        .concat()
    {
        let read = Source::read(&path).and_then(|source| {
            let scenario = Scenario::read(&source, &path.display().to_string())?;
            let taken = scenarios.iter().find(|other| other.id == scenario.id);
            let clash = taken.map(|other| {
                (
                    &["id"],
                    format!("{} has that id too; choose another", other.file),
                )
            });
            let live = (scenario.suite == Suite::Live).then(|| {
                (
                    &["suite"],
                    "`live` is for built-in scenarios; use `gate` or `full`".into(),
                )
            });
            match clash.or(live) {
                Some((key, message)) => Err(source.error([source.problem(key, message)])),
                None => Ok(scenario),
            }
        });
        match read {
            Ok(scenario) => scenarios.push(scenario),
            Err(error) => errors.push(error.to_string()),
        }
    }
    if !errors.is_empty() {
        bail!(BadInput::new(errors.join("\n")));
    }
    // Those that use no container go first, and so give it time to start.
    scenarios.sort_by_key(|scenario| {
        (
            scenario.is_slow(),
            scenario.suite,
            scenario.uses_container(),
        )
    });
    Ok(scenarios)
}

impl Selection {
    /// Each selected scenario with each of its selected postures. A user's own are selected with the gate.
    pub fn apply<'a>(
        &self,
        scenarios: &'a [Scenario],
    ) -> Result<Vec<(&'a Scenario, Posture)>, BadInput> {
        let candidates: Vec<_> = scenarios
            .iter()
            .filter(|one| self.lan_target || !one.needs.contains(&Need::LanTarget))
            .collect();
        let mut matched = Vec::new();
        for pattern in &self.only {
            let glob = globset::Glob::new(pattern)
                .map_err(|error| BadInput::new(format!("--only: {error}")))?
                .compile_matcher();
            let hits = candidates
                .iter()
                .filter(|one| glob.is_match(&*one.id) || glob.is_match(one.guarantee.to_string()));
            let hits: Vec<_> = hits.map(|one| &one.id).collect();
            if hits.is_empty() {
                let near = text::nearest(pattern, candidates.iter().map(|one| &*one.id));
                let hint = near.map_or("`--list --all` shows them".to_owned(), |id| {
                    format!("did you mean `{id}`?")
                });
                return Err(BadInput::new(format!(
                    "--only {pattern} matches no scenario of this backend; {hint}"
                )));
            }
            matched.extend(hits);
        }
        let wanted = |one: &Scenario| match self.only.is_empty() {
            true => {
                self.all
                    || one.suite == Suite::Gate
                    || !one.built_in
                    || one.needs.contains(&Need::LanTarget)
            }
            false => matched.contains(&&one.id) || one.needs.contains(&Need::LanTarget),
        };
        let mut chosen = Vec::new();
        for posture in both_postures()
            .into_iter()
            .filter(|&posture| self.posture.is_none_or(|only| only == posture))
        {
            let applies = candidates
                .iter()
                .filter(|one| wanted(one) && one.postures.contains(&posture));
            chosen.extend(applies.map(|&one| (one, posture)));
        }
        if chosen.is_empty() {
            return Err(BadInput::new(
                "none of the selected scenarios runs in that posture; leave out --posture",
            ));
        }
        chosen.sort_by_key(|(one, _)| one.is_slow());
        Ok(chosen)
    }
}

pub fn schema() -> schemars::Schema {
    schemars::schema_for!(Scenario)
}

fn both_postures() -> Vec<Posture> {
    vec![Posture::Open, Posture::Closed]
}

fn files_in(dir: &Path) -> Result<Vec<PathBuf>> {
    let (mut files, mut dirs) = (Vec::new(), vec![dir.to_owned()]);
    while let Some(next) = dirs.pop() {
        let entries = next
            .read_dir()
            .and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
        let entries = entries.map_err(|error| {
            anyhow::anyhow!(
                "--scenarios: cannot read the directory {}: {error}",
                next.display()
            )
        })?;
        for entry in entries
            .into_iter()
            .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
        {
            let path = entry.path();
            if entry.file_type()?.is_dir() {
                dirs.push(path);
            } else if path.extension().is_some_and(|end| {
                end.eq_ignore_ascii_case("yaml") || end.eq_ignore_ascii_case("yml")
            }) {
                files.push(path);
            }
        }
        anyhow::ensure!(
            files.len() <= MAX_FILES,
            "--scenarios: {} holds over {MAX_FILES} YAML files",
            dir.display()
        );
    }
    anyhow::ensure!(
        !files.is_empty(),
        "--scenarios: {} holds no .yaml file",
        dir.display()
    );
    files.sort();
    Ok(files)
}
