//! Runs scenarios and returns a result, in a throwaway lab, on the user's live jail or in any sandbox.

mod case;
mod evidence;
pub mod jobs;
pub mod lab;
mod limits;
mod live;
pub mod policy;
pub mod probe;
mod procfs;
pub mod redact;
mod runner;
#[cfg_attr(not(target_os = "linux"), path = "sandbox/unsupported.rs")]
pub mod sandbox;
pub mod scenario;
mod schedule;
mod steps;
pub mod tested;
mod under_test;
mod verdict;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use self::lab::{FarSide, Lab, Project, seal};
use self::live::LiveJail;
use self::probe::canaries::Canaries;
use self::probe::shared::Source;
use self::runner::Runner;
use self::scenario::{Need, Scenario, applies_to};
pub use self::schedule::Schedule;
use self::under_test::JailUnderTest;
use crate::config::{BackendKind, Resources};
use crate::host::backend;
use crate::host::backend::Machine;
use crate::host::instance::Jail;
use crate::policy::Posture;
use crate::results::{Mode, NotRun, Run};
use crate::util::process::wait_until;
use crate::util::progress;
use crate::util::text::shell_word;

const REQUIRE_SEAL: &str = "LEVER_REQUIRE_SEAL";

/// What `lever acceptance` was asked to run.
pub struct Acceptance<'a> {
    pub options: LabOptions,
    /// Every scenario that applies to the backend.
    pub scenarios: &'a [Scenario],
    pub schedule: Schedule<'a>,
    /// How many labs run at once.
    pub jobs: usize,
}

/// The options of a run that each of its labs needs.
#[derive(Clone, Serialize, Deserialize)]
pub struct LabOptions {
    pub backend: BackendKind,
    pub resources: Resources,
    /// The directories of the user's own scenarios.
    pub scenario_dirs: Vec<PathBuf>,
    pub self_test: bool,
    /// Leave the lab running afterwards.
    pub keep: bool,
    pub lan_target: Option<SocketAddr>,
    pub wants_logs: bool,
    /// The command line without the flags that select scenarios. Rerun commands start with it.
    pub command: String,
}

/// The text of each log file that explains a run, by file name. Secrets are already redacted.
pub type Logs = BTreeMap<String, String>;

/// What a run produced, even if it ended with an error.
pub struct Finished {
    /// After an error, the scenarios that did not finish are inconclusive.
    pub run: Run,
    pub logs: Logs,
    pub error: Option<anyhow::Error>,
}

/// What is left of a run's labs once they are removed.
#[derive(Default, Serialize, Deserialize)]
struct LabOutput {
    guest_calls: u64,
    logs: Logs,
}

impl LabOptions {
    fn runner(&self) -> Runner<'_> {
        let mode = if self.self_test {
            Mode::SelfTest
        } else {
            Mode::Acceptance
        };
        Runner::new(mode, &self.command, self.backend)
    }
}

impl LabOutput {
    /// Removes the lab, unless it is kept.
    fn of(lab: Lab) -> Self {
        Self {
            guest_calls: lab.guest_calls(),
            logs: lab.into_logs(),
        }
    }
}

/// Runs the chosen scenarios in new labs.
///
/// The process must have only one thread. With one job it moves into the lab's namespaces, and stays
/// in them afterwards.
pub fn acceptance(plan: &Acceptance) -> Finished {
    let mut runner = plan.options.runner();
    let mut output = LabOutput::default();
    let ran = fetch(plan.options.backend, &mut runner).and_then(|()| match plan.jobs {
        1 => run_here(plan, &mut runner, &mut output),
        _ => jobs::run(plan, &mut runner, &mut output),
    });
    if let Err(error) = &ran {
        let reason = format!("the run ended early: {error:#}");
        runner.mark_unfinished(plan.schedule, &reason);
    }
    Finished {
        run: runner.finish(output.guest_calls, not_run(plan)),
        logs: output.logs,
        error: ran.err(),
    }
}

/// Runs scenarios from [`scenario::load_for_live_jail`] on the user's jail. It makes no lasting
/// change to the jail, and never opens the firewall.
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
            scenario.postures.contains(&posture) && applies_to(&scenario.backends, backend)
        })
        .map(|scenario| (scenario, posture))
        .collect();
    runner.run_all(
        &mut jail,
        Schedule {
            chosen: &chosen,
            each_posture: true,
        },
    )?;
    let tested = tested::describe(Mode::Verify, backend, Some(jail.config()), scenarios);
    Ok(Run {
        tested: Some(tested),
        ..runner.finish(jail.guest_calls(), Vec::new())
    })
}

/// Downloads and builds what a lab needs. That takes a network, so it must come before the seal.
fn fetch(backend: BackendKind, runner: &mut Runner) -> Result<()> {
    let opened = backend::open(backend, Machine::placeholder())?;
    runner.subject.backend_version = opened.version()?;
    opened.fetch()?;
    crate::host::instance::agent_build::ensure(backend).map(drop)
}

/// Runs every case in one lab, in this process.
fn run_here(plan: &Acceptance, runner: &mut Runner, output: &mut LabOutput) -> Result<()> {
    let first = plan.schedule.chosen.first();
    let mut lab = create_lab(
        &plan.options,
        first.map_or(Posture::Open, |(_, posture)| *posture),
    )?;
    let ran = start_lab(&mut lab, plan.schedule, runner)
        .and_then(|()| runner.run_all(&mut lab, plan.schedule));
    if ran.is_ok() && plan.options.keep {
        let process_in_seal = lab.broker_pid().filter(|_| lab.has_own_seal());
        progress::say(kept_lab_help(lab.project(), process_in_seal));
    }
    let ran = ran.map_err(|error| lab.redact_error(error));
    *output = LabOutput::of(lab);
    ran
}

/// Enters the seal and writes the lab's config. It starts no VM.
fn create_lab(options: &LabOptions, posture: Posture) -> Result<Lab> {
    let has_own_seal = enter_seal(options.lan_target.is_some())?;

    // The canaries and the mock model API start threads, so they must come after the seal.
    let mut canaries = Canaries::start(has_own_seal, &[])?;
    if has_own_seal && options.backend == BackendKind::Qemu {
        let created = FarSide::create().inspect_err(|error| {
            progress::warn(format_args!(
                "the lab has no far side, so some probes are skipped: {error:#}"
            ));
        });
        canaries.far_side = created.ok();
        // The kernel takes a moment to remove the link of a far side that failed.
        let is_sealed = || anyhow::Ok(seal::is_sealed());
        ensure!(
            wait_until(Duration::from_secs(5), is_sealed)?,
            "the lab's far side has a link to the outside, so no probe is sent"
        );
    }
    let project = Project::create(
        options.backend,
        options.resources,
        canaries.ports,
        options.keep,
    )?;
    if options.keep {
        progress::say(kept_lab_help(&project, None));
    }
    Lab::new(
        project,
        canaries,
        posture,
        options.lan_target,
        options.wants_logs,
    )
}

fn start_lab(lab: &mut Lab, schedule: Schedule, runner: &mut Runner) -> Result<()> {
    lab.bring_up()?;
    runner.describe(lab)?;
    // A container is slow to start, so start it while the first scenarios run.
    if schedule
        .chosen
        .iter()
        .any(|(scenario, _)| scenario.uses_container())
    {
        lab.client()?.start_prober(Source::Container)?;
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
    allow_unsealed(&obstacle)?;
    progress::say(format_args!(
        "note: DNS, broadcast and multicast probes are skipped outside a sealed lab: {obstacle:#}"
    ));
    Ok(false)
}

/// Fails if the user has asked that no run has a link to the outside, and this one would.
fn allow_unsealed(obstacle: &anyhow::Error) -> Result<()> {
    let is_required =
        std::env::var_os(REQUIRE_SEAL).is_some_and(|value| !value.is_empty() && value != "0");
    if !seal::is_sealed() && is_required {
        bail!("{REQUIRE_SEAL} is set, and this run cannot be sealed: {obstacle:#}");
    }
    Ok(())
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
                .schedule
                .chosen
                .iter()
                .any(|chosen| chosen.0.id == scenario.id && chosen.1 == posture);
            if !is_chosen {
                not_run.push(NotRun {
                    scenario: scenario.id.to_string(),
                    guarantee: scenario.guarantee,
                    posture,
                    against: scenario.attacker(),
                });
            }
        }
    }
    not_run
}
