//! Runs scenarios and returns a result, either in a throwaway lab or on the user's live jail.

mod case;
mod evidence;
pub mod lab;
mod limits;
mod live;
pub mod probe;
pub mod redact;
mod runner;
pub mod scenario;
mod steps;
mod under_test;
mod verdict;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use anyhow::{Result, anyhow, bail, ensure};
use nix::unistd::Pid;

use self::lab::{Lab, Project, seal};
use self::live::LiveJail;
use self::probe::canaries::Canaries;
use self::probe::shared::Source;
use self::runner::Runner;
use self::scenario::{Need, Scenario, Suite, applies_to};
use self::under_test::JailUnderTest;
use crate::config::{BackendKind, Resources};
use crate::host::backend;
use crate::host::backend::Machine;
use crate::host::instance::Jail;
use crate::policy::Posture;
use crate::results::{Mode, NotRun, Run};
use crate::util::progress;
use crate::util::text::shell_word;

const REQUIRE_SEAL: &str = "LEVER_REQUIRE_SEAL";

/// What `lever acceptance` was asked to run.
pub struct Acceptance<'a> {
    pub backend: BackendKind,
    pub resources: Resources,
    /// Every scenario that applies to the backend.
    pub scenarios: &'a [Scenario],
    /// The cases to run, in order.
    pub chosen: &'a [(&'a Scenario, Posture)],
    pub self_test: bool,
    /// Leave the lab running afterwards.
    pub keep: bool,
    pub lan_target: Option<SocketAddr>,
    pub wants_logs: bool,
    /// The command line without the flags that select scenarios. Rerun commands start with it.
    pub command: String,
}

/// The text of each log file that explains a run, by file name. Secrets are already redacted.
pub type Logs = BTreeMap<&'static str, String>;

/// What a run produced, even if it ended with an error.
pub struct Finished {
    /// After an error, the scenarios that did not finish are inconclusive.
    pub run: Run,
    pub logs: Logs,
    pub error: Option<anyhow::Error>,
}

/// Runs the chosen scenarios in a new lab.
///
/// The process must have only one thread, because it moves into the lab's namespaces. It stays in
/// them afterwards.
pub fn acceptance(plan: &Acceptance) -> Finished {
    let mode = if plan.self_test {
        Mode::SelfTest
    } else {
        Mode::Acceptance
    };
    let mut runner = Runner::new(mode, &plan.command, plan.backend);
    let mut lab = None;
    let error = match create_lab(plan, &mut runner) {
        Ok(created) => run_in_lab(plan, &mut runner, lab.insert(created)).err(),
        Err(error) => Some(error),
    };
    if let Some(error) = &error {
        let mut reason = format!("the run ended early: {error:#}");
        if let Some(lab) = &lab {
            reason = lab.redact(&reason);
        }
        runner.mark_unfinished(plan.chosen, &reason);
    }
    let guest_calls = lab.as_ref().map_or(0, Lab::guest_calls);
    let logs = lab.map(Lab::into_logs).unwrap_or_default();
    Finished {
        run: runner.finish(guest_calls, not_run(plan)),
        logs,
        error,
    }
}

/// Runs the `live` scenarios on the user's jail. It makes no lasting change to the jail, and never
/// opens the firewall.
pub fn verify(jail: Jail, scenarios: &[Scenario], command: &str) -> Result<Run> {
    let backend = jail.config.backend;
    let posture = jail.config.egress;
    let mut runner = Runner::new(Mode::Verify, command, backend);
    runner.subject.backend_version = jail.backend.version()?;
    let mut jail = LiveJail::inspect(jail)?;
    runner.describe(&jail)?;
    let chosen: Vec<_> = scenarios
        .iter()
        .filter(|scenario| {
            scenario.suite == Suite::Live
                && scenario.postures.contains(&posture)
                && applies_to(&scenario.backends, backend)
        })
        .map(|scenario| (scenario, posture))
        .collect();
    runner.run_all(&mut jail, &chosen)?;
    Ok(runner.finish(jail.guest_calls(), Vec::new()))
}

/// Downloads what the lab needs, enters the seal and writes the lab's config. It starts no VM.
fn create_lab(plan: &Acceptance, runner: &mut Runner) -> Result<Lab> {
    let backend = backend::open(plan.backend, Machine::placeholder())?;
    runner.subject.backend_version = backend.version()?;
    backend.fetch()?;
    crate::host::instance::agent_build::ensure(plan.backend)?;
    let has_own_seal = enter_seal(plan.lan_target.is_some())?;

    // The canaries and the mock model API start threads, so they must come after the seal.
    let canaries = Canaries::start(has_own_seal, &[])?;
    let project = Project::create(plan.backend, plan.resources, canaries.ports, plan.keep)?;
    if plan.keep {
        progress::say(kept_lab_help(&project, None));
    }
    let posture = plan
        .chosen
        .first()
        .map_or(Posture::Open, |(_, posture)| *posture);
    Lab::new(project, canaries, posture, plan.lan_target, plan.wants_logs)
}

fn run_in_lab(plan: &Acceptance, runner: &mut Runner, lab: &mut Lab) -> Result<()> {
    lab.bring_up()?;
    runner.describe(lab)?;
    // A container is slow to start, so start it while the first scenarios run.
    if plan
        .chosen
        .iter()
        .any(|(scenario, _)| scenario.uses_container())
    {
        lab.client()?.start_prober(Source::Container)?;
    }
    runner.run_all(lab, plan.chosen)?;
    if plan.keep {
        let process_in_seal = lab.broker_pid().filter(|_| lab.has_own_seal());
        progress::say(kept_lab_help(lab.project(), process_in_seal));
    }
    Ok(())
}

/// Moves this process into a new sealed network namespace if it can, and returns whether it did.
fn enter_seal(needs_the_lan: bool) -> Result<bool> {
    let possible = if needs_the_lan {
        Err(anyhow!("--lan-target needs the host's own network"))
    } else {
        seal::test_in_child()
    };
    let Err(obstacle) = possible else {
        seal::enter()?;
        ensure!(
            seal::is_sealed(),
            "the lab's new network namespace has a link to the outside, so no probe is sent"
        );
        return Ok(true);
    };
    let is_required =
        std::env::var_os(REQUIRE_SEAL).is_some_and(|value| !value.is_empty() && value != "0");
    if !seal::is_sealed() && is_required {
        bail!("{REQUIRE_SEAL} is set, and this run cannot be sealed: {obstacle:#}");
    }
    progress::say(format_args!(
        "note: DNS, broadcast and multicast probes are skipped outside a sealed lab: {obstacle:#}"
    ));
    Ok(false)
}

/// Tells the user how to remove a kept lab, and how to enter the namespaces of `process_in_seal`.
fn kept_lab_help(project: &Project, process_in_seal: Option<Pid>) -> String {
    let dir = shell_word(&project.dir.to_string_lossy());
    let mut text = format!("The lab is kept. To remove it: lever destroy {dir} && rm -r {dir}");
    if let Some(pid) = process_in_seal {
        let user = if nix::unistd::geteuid().is_root() {
            ""
        } else {
            " --user --preserve-credentials"
        };
        text += &format!(
            "\nTo join it: nsenter --target {pid}{user} --net --mount lever exec {dir} -- bash"
        );
    }
    text
}

/// The cases that apply to the backend but were not chosen.
fn not_run(plan: &Acceptance) -> Vec<NotRun> {
    let mut not_run = Vec::new();
    for scenario in plan.scenarios {
        if scenario.needs.contains(&Need::LanTarget) {
            continue;
        }
        for &posture in &scenario.postures {
            let is_chosen = plan
                .chosen
                .iter()
                .any(|chosen| chosen.0.id == scenario.id && chosen.1 == posture);
            if !is_chosen {
                not_run.push(NotRun {
                    scenario: scenario.id.to_string(),
                    guarantee: scenario.guarantee,
                    posture,
                });
            }
        }
    }
    not_run
}
