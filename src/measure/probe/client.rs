//! The runner's end of its conversation with `lever-agent conduct`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;

use super::guest_facts;
use super::guest_facts::GuestFacts;
use crate::host::instance::Jail;
use crate::host::instance::setup::{AS_USER, with_inputs};
use crate::measure::probe::shared::{Order, Source, Task};
use crate::policy::Endpoint;
use crate::protocol::agents::AGENT_PATH;
use crate::util::process::{Output, Session};
use crate::util::text::shell_word;

pub const IMAGE: &str = "localhost/lever-probe";
const SCRIPT_LIMIT: Duration = Duration::from_secs(300);
const ORDER_LIMIT: Duration = Duration::from_secs(900);
/// A small job takes less than this under emulation on an idle host.
const USUAL_PACE: Duration = Duration::from_millis(500);
const MOST_STRETCH: f64 = 20.0;

/// After an error it may be out of step, so drop it. That ends all that it started in the guest.
pub struct Guest {
    session: Session,
    sources: BTreeSet<Source>,
    has_image: bool,
    /// The nftables tables that witness probes begin with this, and are removed with the conductor.
    pub witness_prefix: String,
    pub orders: u64,
    pub facts: GuestFacts,
    /// How long the guest took over its latest small job.
    pace: Duration,
}

/// A root script whose work a boot snapshot should hold: the image, podman's first run, and the
/// kernel's cache of file names, for scenarios that search the disk.
pub fn warm_up() -> String {
    format!(
        "cd /\nfind / -xdev -size -0\n{}\n{AS_USER} podman run --rm --pull=never {IMAGE} true </dev/null\n",
        make_image()
    )
}

impl Guest {
    /// Only a throwaway jail may be given a route.
    pub fn connect(jail: &Jail, is_throwaway: bool) -> Result<Self> {
        let witness_prefix = format!("lever_witness_{}", crate::util::files::random_hex::<4>());
        let tidy = format!(
            "for use in once repeated; do nft delete table inet {witness_prefix}_$use; done >/dev/null 2>&1"
        );
        let script =
            format!("cd /\ntrap '' HUP\n{AGENT_PATH} conduct\nended=$?\n{tidy}\nexit $ended");
        let session = Session::start(jail.root_shell(&script, false)?)?;
        let mut guest = Self {
            session,
            sources: BTreeSet::from([Source::Root]),
            has_image: false,
            witness_prefix,
            orders: 0,
            facts: GuestFacts::default(),
            pace: Duration::ZERO,
        };
        guest.facts = GuestFacts::parse(&guest.as_root(guest_facts::SCRIPT, &BTreeMap::new())?)?;
        if is_throwaway && !guest.facts.has_ipv6_route {
            guest.as_root(guest_facts::PLACEHOLDER_IPV6, &BTreeMap::new())?;
            guest.facts.has_ipv6_route = true;
        }
        Ok(guest)
    }

    /// Runs a small root script, and notes how long it took.
    pub fn timed(&mut self, script: &str) -> Result<String> {
        let started = Instant::now();
        let printed = self.as_root(script, &BTreeMap::new())?;
        self.pace = started.elapsed();
        Ok(printed)
    }

    /// Lengthens a wait that suits a quick guest, by as much as this one is slower.
    pub fn stretch(&self, wait: Duration) -> Duration {
        wait.mul_f64(
            self.pace
                .div_duration_f64(USUAL_PACE)
                .clamp(1.0, MOST_STRETCH),
        )
    }

    /// Carries out tasks side by side, and starts their sources if need be.
    pub fn tasks<T: DeserializeOwned>(&mut self, tasks: Vec<(Source, Task)>) -> Result<Vec<T>> {
        tasks
            .iter()
            .try_for_each(|(source, _)| self.start(*source))?;
        let count = tasks.len();
        let answers: Vec<T> = self.order(&Order::Tasks(tasks))?;
        ensure!(
            answers.len() == count,
            "the guest answered {} of {count} tasks",
            answers.len()
        );
        Ok(answers)
    }

    pub fn task<T: DeserializeOwned>(&mut self, source: Source, task: Task) -> Result<T> {
        Ok(self.tasks(vec![(source, task)])?.remove(0))
    }

    pub fn shell(
        &mut self,
        sources: &[Source],
        script: &str,
        env: &BTreeMap<String, String>,
    ) -> Result<Vec<Output>> {
        if script.contains("IMAGE") {
            self.need_image()?;
        }
        let task = || Task::Shell {
            script: script.to_owned(),
            env: env.clone(),
            seconds: SCRIPT_LIMIT.as_secs(),
        };
        self.tasks(sources.iter().map(|&source| (source, task())).collect())
    }

    /// Returns what the script printed, if it succeeded.
    pub fn as_root(&mut self, script: &str, env: &BTreeMap<String, String>) -> Result<String> {
        let output = self.shell(&[Source::Root], script, env)?.remove(0);
        ensure!(
            output.code == 0,
            "a script in the guest failed with exit code {}: {}",
            output.code,
            output.complaint()
        );
        Ok(output.stdout)
    }

    pub fn decoys(&mut self, endpoints: Vec<Endpoint>) -> Result<()> {
        if endpoints.is_empty() {
            Ok(())
        } else {
            self.order(&Order::Decoys(endpoints))
        }
    }

    /// Closes kept connections, and ends repeated probes.
    pub fn fall_silent(&mut self) -> Result<()> {
        for task in [|| Task::HangUp, || Task::StopRepeating] {
            self.tasks::<serde_json::Value>(
                self.sources
                    .iter()
                    .map(|&source| (source, task()))
                    .collect(),
            )?;
        }
        Ok(())
    }

    /// Returns at once. The source's first task waits for it.
    pub fn start(&mut self, source: Source) -> Result<()> {
        if !self.sources.insert(source) {
            return Ok(());
        }
        let options = match source {
            Source::Root | Source::Guest | Source::Manager | Source::Worker | Source::Sibling => {
                None
            }
            Source::Container => Some("--network=pasta"),
            Source::HostNetwork => Some("--network=host"),
            // `--privileged` may not start in a user namespace. This grants the same, less the devices.
            Source::Privileged if self.facts.is_user_namespace => Some(
                "--network=host --cap-add=all --security-opt=seccomp=unconfined --security-opt=unmask=ALL \
                 --volume=/usr:/usr:ro",
            ),
            Source::Privileged => Some("--network=host --privileged --volume=/usr:/usr:ro"),
        };
        let mut words = AS_USER.to_owned();
        if source.is_agent() {
            words += &format!(" {}", crate::host::agents::enter(&source.to_string()));
        }
        if let Some(options) = options {
            self.need_image()?;
            let mounts = "--volume=/opt/lever:/opt/lever:ro --volume=/lever:/lever";
            words += &format!(
                " podman run --rm --interactive --pull=never --log-driver=none {mounts} {options} {IMAGE}"
            );
        }
        self.order(&Order::Start(
            source,
            words
                .split(' ')
                .chain([AGENT_PATH, "source"])
                .map(str::to_owned)
                .collect(),
        ))
    }

    /// Their sources end with their containers.
    pub fn forget_agents(&mut self) {
        self.sources.retain(|source| !source.is_agent());
    }

    pub fn need_image(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.has_image, true) {
            self.as_root(&make_image(), &BTreeMap::new())
                .context("cannot make the probes' container image")?;
        }
        Ok(())
    }

    fn order<T: DeserializeOwned>(&mut self, order: &Order) -> Result<T> {
        self.orders += 1;
        let line = serde_json::to_string(order)?;
        crate::util::progress::detail(format_args!("+ in the guest: {}", order.summary()));
        let answer = self
            .session
            .ask(&line, ORDER_LIMIT)
            .context("the guest did not answer")?;
        let answer = serde_json::from_str::<Result<T, String>>(&answer)
            .context("cannot read the guest's answer")?;
        answer.map_err(|error| anyhow!(crate::util::text::clip(&error, 600)))
    }
}

fn make_image() -> String {
    let script = with_inputs(&[("IMAGE", IMAGE)], include_str!("probe-image.sh"));
    format!("{AS_USER} sh -c {} </dev/null", shell_word(&script))
}
