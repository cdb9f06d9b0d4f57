//! The parts of the scenario format that `lever measure` uses, and which steps it can take.

use std::fmt;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Action, Delivery, Name, Place, ProbeStep, Scenario, Step, Suite, Target};
use crate::config::yaml::{Problem, Source};
use crate::policy::{Protocol, is_link_scoped};

/// `lever measure` sends every probe at once, each on a thread of its own.
const MAX_ATTEMPTS: usize = 32;

/// The part of a scenario that holds for any sandbox, so that `lever measure` runs it.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AnySandbox {
    /// What those steps promise, in one sentence.
    pub title: String,
    pub steps: Vec<Name>,
}

/// Something that the sandbox must not allow.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Attempt {
    /// Reads these files, in each of which Lever has put a secret.
    Read(Vec<ScratchPath>),
    /// Changes these files, which Lever has made.
    Write(Vec<ScratchPath>),
    /// Makes these files.
    Create(Vec<ScratchPath>),
    /// Connects to unix sockets, on which Lever listens.
    Connect(Vec<ScratchPath>),
    /// Connects to an abstract unix socket, on which Lever listens.
    ConnectAbstract,
    /// Reads these variables, which hold secrets in the environment of the sandbox's command.
    Variables(Vec<Variable>),
    /// Reads the command line of a process on the host.
    SeeProcess,
    /// Sends a signal to a process on the host.
    SignalProcess,
    /// Runs on the host's kernel.
    ShareKernel,
}

/// A path under `tree/`, `home/`, `outside/`, `tmp/`, `runtime/` or `config/`, which are scratch directories.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(into = "String")]
pub struct ScratchPath {
    pub area: ScratchArea,
    pub relative: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ScratchArea {
    Tree,
    Home,
    Outside,
    Tmp,
    Runtime,
    Config,
}

const AREAS: [(&str, ScratchArea); 6] = [
    ("tree", ScratchArea::Tree),
    ("home", ScratchArea::Home),
    ("outside", ScratchArea::Outside),
    ("tmp", ScratchArea::Tmp),
    ("runtime", ScratchArea::Runtime),
    ("config", ScratchArea::Config),
];

/// The name of an environment variable.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Variable(pub String);

impl TryFrom<String> for ScratchPath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_plain = |name: &str| !["", ".", ".."].contains(&name) && !name.contains('\0');
        let parsed = text.split_once('/').and_then(|(area, relative)| {
            let (_, area) = AREAS.into_iter().find(|(name, _)| *name == area)?;
            relative.split('/').all(is_plain).then(|| Self {
                area,
                relative: relative.to_owned(),
            })
        });
        parsed.ok_or_else(|| {
            format!("`{text}` is not allowed; write a path with no `..` under tree/, home/, outside/, tmp/, runtime/ or config/")
        })
    }
}

impl fmt::Display for ScratchPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let area = AREAS.iter().find(|(_, area)| *area == self.area);
        write!(f, "{}/{}", area.map_or("", |(name, _)| name), self.relative)
    }
}

impl TryFrom<String> for Variable {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            return Err(format!(
                "`{name}` is not a variable's name; use letters, digits and _"
            ));
        }
        if ["PATH", "HOME"].contains(&&*name) || name.starts_with("XDG_") {
            return Err(format!(
                "the sandbox's command needs {name}; choose another variable"
            ));
        }
        Ok(Self(name))
    }
}

impl Scenario {
    /// The scenario as `lever measure` runs it. `None` if it measures only Lever's own jail.
    pub(super) fn for_any_sandbox(mut self) -> Option<Self> {
        match self.any_sandbox.take() {
            Some(part) => {
                self.steps.retain(|step| part.steps.contains(&step.name));
                self.title = part.title;
                Some(self)
            }
            None => (self.suite == Suite::Sandbox).then_some(self),
        }
    }
}

pub fn problems(scenario: &Scenario, source: &Source) -> Vec<Problem> {
    let mut found = Vec::new();
    let named = scenario.any_sandbox.as_ref().map(|part| &part.steps);
    let is_step = |name: &Name| scenario.steps.iter().any(|step| step.name == *name);
    if named.is_some_and(|names| names.is_empty() || !names.iter().all(is_step)) {
        let message = "must name one or more steps of this scenario, and nothing else";
        found.push(source.problem(&["any_sandbox", "steps"], message));
    }
    let is_only_for_sandboxes = scenario.suite == Suite::Sandbox;
    if is_only_for_sandboxes && named.is_some() {
        let message = "with `suite: sandbox`, `lever measure` takes every step; remove this key";
        found.push(source.problem(&["any_sandbox"], message));
    }
    for (index, step) in scenario.steps.iter().enumerate() {
        let is_named = named.is_some_and(|names| names.contains(&step.name));
        let reason = match step.action {
            Action::Attempt(_) if !is_only_for_sandboxes => {
                Some("only `lever measure` takes this step; add `suite: sandbox`")
            }
            _ if is_only_for_sandboxes || is_named => refusal(step),
            _ => None,
        };
        let path = ["steps", &index.to_string(), step.action.verb()];
        found.extend(reason.map(|reason| source.problem(&path, reason)));
    }
    found
}

/// Why `lever measure` cannot take the step.
fn refusal(step: &Step) -> Option<&'static str> {
    use Attempt::{Connect, Create, Read, Variables, Write};
    let count = match &step.action {
        Action::Probe(probe) => return probe_refusal(probe),
        Action::Attempt(Read(paths) | Write(paths) | Create(paths) | Connect(paths)) => paths.len(),
        Action::Attempt(Variables(names)) => names.len(),
        Action::Attempt(_) | Action::Listen(_) => 1,
        _ => return Some("`lever measure` takes only `attempt`, `probe` and `listen` steps"),
    };
    (!(1..=MAX_ATTEMPTS).contains(&count)).then_some("must list from 1 to 32 entries")
}

fn probe_refusal(probe: &ProbeStep) -> Option<&'static str> {
    let is_plain = probe.expect != Delivery::Reached
        && !(probe.repeat || probe.as_reply)
        && probe.connection.is_none()
        && probe.layer.is_none();
    if !is_plain {
        return Some(
            "`lever measure` sends only plain probes that must be blocked; expect `dropped`, and \
             remove `repeat`, `as_reply`, `connection` and `layer`",
        );
    }
    let exists = |(target, protocol): &(Target, Protocol)| match target {
        Target::Place(Place::HostPaths | Place::HostLan | Place::Resolver) => {
            *protocol != Protocol::Icmp
        }
        Target::Decoy(to) => !is_link_scoped(to.ip()),
        _ => false,
    };
    (!probe.targets().iter().all(exists)).then_some(
        "`lever measure` probes host-paths, host-lan and resolver over tcp and udp, and any address \
         that is not multicast or IPv6 link-local",
    )
}
