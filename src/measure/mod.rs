//! From scenarios to a result: on a throwaway jail, or on the user's live one.

mod canaries;
mod finding;
mod guest;
mod guest_facts;
mod keepsakes;
pub mod lab;
pub mod probe;
pub mod redact;
pub mod scenario;
mod session;
mod stage;
mod steps;
mod trial;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use anyhow::{Result, bail};

use self::canaries::Canaries;
use self::lab::{Lab, Settings, seal};
use self::session::Session;
use self::stage::Stage;
use crate::config::{BackendKind, Resources};
use crate::host::backend;
use crate::host::backend::Machine;
use crate::host::instance::Jail;
use crate::measure::scenario::{Need, Scenario, Suite, applies_to};
use crate::policy::Posture;
use crate::results::{Mode, NotRun, Run};
use crate::util::progress;
use crate::util::text::shell_word;

const REQUIRE_SEAL: &str = "LEVER_REQUIRE_SEAL";

pub struct Acceptance<'a> {
    pub backend: BackendKind,
    pub resources: Resources,
    /// Every scenario that applies to the backend.
    pub scenarios: &'a [Scenario],
    pub chosen: &'a [(&'a Scenario, Posture)],
    pub self_test: bool,
    pub keep: bool,
    pub lan_target: Option<SocketAddr>,
    pub wants_logs: bool,
    /// The command, less its selection.
    pub command: String,
}

/// Files that explain a run, by name. They hold no secret.
pub type Logs = BTreeMap<&'static str, String>;

/// What a run leaves, however it ended.
pub struct Finished {
    /// After an error, the scenarios that were not reached are inconclusive.
    pub run: Run,
    pub logs: Logs,
    pub error: Option<anyhow::Error>,
}

/// The process must have one thread, and stays in the lab's namespace afterwards.
pub fn acceptance(plan: &Acceptance) -> Finished {
    let mode = if plan.self_test {
        Mode::SelfTest
    } else {
        Mode::Acceptance
    };
    let (mut session, mut stage) = (Session::new(mode, &plan.command, plan.backend), None);
    let error = measure(plan, &mut session, &mut stage).err();
    if let Some(error) = &error {
        let why = format!("the run ended early: {error:#}");
        session.abandon(
            plan.chosen,
            &stage
                .as_ref()
                .map_or(why.clone(), |stage| stage.scrub(&why)),
        );
    }
    let (calls, logs) = stage.map_or_else(Default::default, |mut stage: Stage| {
        stage.gather_logs();
        (
            stage.guest_calls(),
            stage.keepsakes.take().unwrap_or_default(),
        )
    });
    Finished {
        run: session.finish(calls, not_run(plan)),
        logs,
        error,
    }
}

/// Leaves the stage in `slot`, so that its logs outlast a failure.
fn measure(plan: &Acceptance, session: &mut Session, slot: &mut Option<Stage>) -> Result<()> {
    let nowhere = backend::open(plan.backend, Machine::nowhere())?;
    session.subject.backend_version = nowhere.version()?;
    nowhere.fetch()?;
    crate::host::instance::agent_build::ensure(plan.backend)?;
    let in_lab = enter_lab(plan.lan_target.is_some())?;

    let canaries = Canaries::start(in_lab, &[])?;
    let lab = Lab::create(plan.backend, plan.resources, canaries.ports, plan.keep)?;
    if plan.keep {
        progress::say(how_to_join(&lab, None));
    }
    let posture = plan
        .chosen
        .first()
        .map_or(Posture::Open, |(_, posture)| *posture);
    let stage = slot.insert(Stage::in_lab(lab, canaries, Settings::plain(posture))?);
    (stage.lan_target, stage.keepsakes) = (plan.lan_target, plan.wants_logs.then(Logs::new));
    stage.bring_up()?;
    session.describe(stage)?;

    if plan.chosen.iter().any(|(one, _)| one.uses_container()) {
        stage
            .guest()?
            .start(crate::measure::probe::shared::Source::Container)?;
    }
    session.run_all(stage, plan.chosen)?;
    if plan.keep {
        let inhabitant = stage.jail.broker().daemon.pid().filter(|_| in_lab);
        progress::say(how_to_join(stage.lab()?, inhabitant));
    }
    Ok(())
}

/// Changes nothing that lasts, and lets nothing through.
pub fn verify(jail: Jail, scenarios: &[Scenario], command: &str) -> Result<Run> {
    let mut session = Session::new(Mode::Verify, command, jail.config.backend);
    session.subject.backend_version = jail.backend.version()?;
    let check = jail.check()?;
    if check.stale_prefixes {
        progress::warn(
            "the host has changed networks since the rules were made; `lever apply` renews them",
        );
    }
    let posture = jail.config.egress;
    let canaries = Canaries::shared(&check.firewall.policy.ports)?;
    let mut stage = Stage::live(jail, canaries, check.firewall.policy, check.guest_kernel);
    session.describe(&stage)?;
    let backend = stage.jail.config.backend;
    let live = scenarios.iter().filter(|one| {
        one.suite == Suite::Live
            && one.postures.contains(&posture)
            && applies_to(&one.backends, backend)
    });
    session.run_all(&mut stage, &Vec::from_iter(live.map(|one| (one, posture))))?;
    Ok(session.finish(stage.guest_calls(), Vec::new()))
}

/// Returns whether the run now has a sealed lab of its own.
fn enter_lab(needs_the_lan: bool) -> Result<bool> {
    let why_not = match needs_the_lan {
        true => Some("--lan-target needs the host's own network".to_owned()),
        false => seal::try_out().err().map(|error| format!("{error:#}")),
    };
    let Some(why_not) = why_not else {
        seal::enter()?;
        anyhow::ensure!(
            seal::is_sealed(),
            "the lab's new network namespace has a way out, so nothing is sent"
        );
        return Ok(true);
    };
    if !seal::is_sealed()
        && std::env::var_os(REQUIRE_SEAL).is_some_and(|value| !value.is_empty() && value != "0")
    {
        bail!("{REQUIRE_SEAL} is set, and this run cannot be sealed: {why_not}");
    }
    progress::say(format_args!(
        "note: DNS, broadcast and multicast probes are skipped outside a sealed lab: {why_not}"
    ));
    Ok(false)
}

fn how_to_join(lab: &Lab, inhabitant: Option<nix::unistd::Pid>) -> String {
    let dir = shell_word(&lab.dir.to_string_lossy());
    let mut text = format!("The lab is kept. To remove it: lever destroy {dir} && rm -r {dir}");
    if let Some(pid) = inhabitant {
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

fn not_run(plan: &Acceptance) -> Vec<NotRun> {
    let offered = plan
        .scenarios
        .iter()
        .filter(|one| !one.needs.contains(&Need::LanTarget));
    let pairs = offered.flat_map(|one| one.postures.iter().map(move |&posture| (one, posture)));
    let left = pairs.filter(|(one, posture)| {
        !plan
            .chosen
            .iter()
            .any(|(chosen, at)| chosen.id == one.id && at == posture)
    });
    left.map(|(one, posture)| NotRun {
        scenario: one.id.to_string(),
        guarantee: one.guarantee,
        posture,
    })
    .collect()
}
