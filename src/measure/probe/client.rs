//! The host's connection to the probe server, which runs as root in the guest.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

use super::image;
use super::shared::{ServerRequest, Source, Task};
use crate::host::instance::Jail;
use crate::host::instance::setup::with_inputs;
use crate::policy::Endpoint;
use crate::protocol::agents::AGENT_PATH;
use crate::protocol::control::{
    AS_USER, Call, DescribeNetwork, ListRuleset, NetworkFacts, RunNft, SystemRequest,
    container_name, parse_reply,
};
use crate::util::process::{Output, Session};
use crate::util::{crypto, progress};

const SCRIPT_TIMEOUT: Duration = Duration::from_secs(300);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(900);
/// Listing the ruleset takes less than this on an idle host, even under emulation.
const USUAL_LATENCY: Duration = Duration::from_millis(500);
const MAX_TIMEOUT_FACTOR: f64 = 20.0;

/// Deletes the trace's tables however the server ends, so that none is left in a live jail.
const RUN_SERVER: &str = r#"cd /
trap '' HUP
"$HELPER" probe-server
ended=$?
for use in once repeated; do nft delete table inet "${TRACE}_$use"; done >/dev/null 2>&1
exit $ended"#;

/// Drop the client after an error, because a late reply could be taken for the next request's.
/// Dropping it ends the probe server and everything that the server started.
pub struct ProbeClient {
    session: Session,
    /// The sources that have a prober.
    sources: BTreeSet<Source>,
    has_image: bool,
    /// The start of the names of the trace's nftables tables, which are deleted when the probe
    /// server exits.
    pub trace_prefix: String,
    requests: u64,
    pub facts: NetworkFacts,
    /// How long the latest [`Self::timed_ruleset`] took.
    latency: Duration,
}

/// A [`ProbeClient`] that connects on first use, and again after each disconnect.
#[derive(Default)]
pub struct LazyClient {
    client: Option<ProbeClient>,
    earlier_requests: u64,
}

impl ProbeClient {
    /// Starts the probe server, and reads the guest's facts.
    pub fn connect(jail: &Jail) -> Result<Self> {
        let trace_prefix = format!("lever_trace_{}", crypto::random_hex::<4>());
        let helper = jail.helper_path()?;
        let script = with_inputs(&[("HELPER", &helper), ("TRACE", &trace_prefix)], RUN_SERVER);
        let session = Session::start(jail.root_shell(&script, false)?)?;
        let mut client = Self {
            session,
            sources: BTreeSet::from([Source::Root]),
            has_image: false,
            trace_prefix,
            requests: 0,
            facts: NetworkFacts::default(),
            latency: Duration::ZERO,
        };
        client.facts = client.ask(DescribeNetwork)?;
        Ok(client)
    }

    /// Sends a request of the control protocol over this connection.
    pub fn ask<C: Call<Group = SystemRequest>>(&mut self, request: C) -> Result<C::Reply> {
        self.request(&ServerRequest::Root(request.into_group()))
    }

    /// Makes the change, if there is one, and returns the nftables ruleset as JSON. The time that
    /// this takes is recorded for [`Self::scale_timeout`].
    pub fn timed_ruleset(&mut self, change: Option<RunNft>) -> Result<String> {
        let started = Instant::now();
        if let Some(change) = change {
            self.ask(change)?;
        }
        let ruleset = self.ask(ListRuleset)?;
        self.latency = started.elapsed();
        Ok(ruleset)
    }

    /// Lengthens a timeout in proportion to how much slower than usual the guest is.
    pub fn scale_timeout(&self, timeout: Duration) -> Duration {
        let slowdown = self.latency.div_duration_f64(USUAL_LATENCY);
        timeout.mul_f64(slowdown.clamp(1.0, MAX_TIMEOUT_FACTOR))
    }

    /// Runs the tasks concurrently, and returns their replies in order. It starts any prober that
    /// is not running yet.
    pub fn run_tasks<T: DeserializeOwned>(&mut self, tasks: Vec<(Source, Task)>) -> Result<Vec<T>> {
        for (source, _) in &tasks {
            self.start_prober(*source)?;
        }
        let count = tasks.len();
        let replies: Vec<T> = self.request(&ServerRequest::Tasks(tasks))?;
        ensure!(
            replies.len() == count,
            "the guest answered {} of {count} tasks",
            replies.len()
        );
        Ok(replies)
    }

    pub fn run_task<T: DeserializeOwned>(&mut self, source: Source, task: Task) -> Result<T> {
        Ok(self.run_tasks(vec![(source, task)])?.remove(0))
    }

    /// Runs the task in a running agent's container, and leaves no process there.
    pub fn run_in_agent<T: DeserializeOwned>(&mut self, agent: &str, task: Task) -> Result<T> {
        let container = container_name(agent);
        let argv = [
            AS_USER,
            "podman",
            "exec",
            "--interactive",
            &container,
            AGENT_PATH,
            "source",
        ];
        self.request(&ServerRequest::Once(argv.map(str::to_owned).into(), task))
    }

    /// Runs the script in all of the sources at once.
    pub fn run_script(
        &mut self,
        sources: &[Source],
        script: &str,
        env: &BTreeMap<String, String>,
    ) -> Result<Vec<Output>> {
        // A scenario's script can name the image as `$IMAGE`.
        if script.contains("IMAGE") {
            self.ensure_image()?;
        }
        let task = || Task::Shell {
            script: script.to_owned(),
            env: env.clone(),
            seconds: SCRIPT_TIMEOUT.as_secs(),
        };
        self.run_tasks(sources.iter().map(|&source| (source, task())).collect())
    }

    /// Returns what the script printed. A nonzero exit code is an error.
    pub fn run_as_root(&mut self, script: &str, env: &BTreeMap<String, String>) -> Result<String> {
        let output = self.run_script(&[Source::Root], script, env)?.remove(0);
        ensure!(
            output.code == 0,
            "a script in the guest failed with exit code {}: {}",
            output.code,
            output.stderr_tail()
        );
        Ok(output.stdout)
    }

    /// Routes these endpoints to the decoy, and makes the decoy listen on them.
    pub fn add_decoys(&mut self, endpoints: Vec<Endpoint>) -> Result<()> {
        if endpoints.is_empty() {
            return Ok(());
        }
        self.request(&ServerRequest::Decoys(endpoints))
    }

    /// Lets packets for these addresses leave the guest, so they must be the far side's.
    pub fn remove_decoys(&mut self, addresses: Vec<IpAddr>) -> Result<()> {
        if addresses.is_empty() {
            return Ok(());
        }
        self.request(&ServerRequest::RemoveDecoys(addresses))
    }

    /// Closes kept connections, and stops repeated probes.
    pub fn stop_all_probes(&mut self) -> Result<()> {
        for task in [|| Task::CloseConnections, || Task::StopRepeating] {
            let tasks = self.sources.iter().map(|&source| (source, task()));
            self.run_tasks::<serde_json::Value>(tasks.collect())?;
        }
        Ok(())
    }

    /// Starts the source's prober, if it has none. This does not wait until the prober is ready;
    /// its first task does.
    pub fn start_prober(&mut self, source: Source) -> Result<()> {
        if !self.sources.insert(source) {
            return Ok(());
        }
        let mut command = AS_USER.to_owned();
        if source.is_agent() {
            command += &format!(
                " podman exec --interactive {}",
                container_name(&source.to_string())
            );
        }
        if let Some(options) = self.podman_options(source) {
            self.ensure_image()?;
            let mounts = "--volume=/opt/lever:/opt/lever:ro --volume=/lever:/lever";
            command += &format!(
                " podman run --rm --interactive --pull=never --log-driver=none {mounts} {options} {}",
                image::NAME
            );
        }
        let argv = command.split(' ').chain([AGENT_PATH, "source"]);
        self.request(&ServerRequest::Start(
            source,
            argv.map(str::to_owned).collect(),
        ))
    }

    pub fn ensure_image(&mut self) -> Result<()> {
        if self.has_image {
            return Ok(());
        }
        // Set the flag first. The build script mentions `IMAGE`, so `run_script` calls this again.
        self.has_image = true;
        self.run_as_root(&image::build_script(), &BTreeMap::new())
            .context("cannot make the probes' container image")?;
        Ok(())
    }

    /// The options for the source's new container, or `None` if the source needs no new container.
    fn podman_options(&self, source: Source) -> Option<&'static str> {
        match source {
            Source::Root | Source::Guest | Source::Manager | Source::Worker | Source::Sibling => {
                None
            }
            Source::Container => Some("--network=pasta"),
            Source::HostNetwork => Some("--network=host"),
            // A `--privileged` container may fail to start if the guest is a user namespace. These
            // options grant the same rights, except for devices.
            Source::Privileged if self.facts.is_user_namespace => Some(
                "--network=host --cap-add=all --security-opt=seccomp=unconfined --security-opt=unmask=ALL \
                 --volume=/usr:/usr:ro",
            ),
            Source::Privileged => Some("--network=host --privileged --volume=/usr:/usr:ro"),
        }
    }

    fn request<T: DeserializeOwned>(&mut self, request: &ServerRequest) -> Result<T> {
        self.requests += 1;
        let line = serde_json::to_string(request)?;
        progress::detail(format_args!("+ in the guest: {}", request.summary()));
        let reply = self
            .session
            .ask(&line, REQUEST_TIMEOUT)
            .context("the guest did not answer")?;
        parse_reply(&reply)
    }
}

impl LazyClient {
    pub fn get(
        &mut self,
        connect: impl FnOnce() -> Result<ProbeClient>,
    ) -> Result<&mut ProbeClient> {
        match &mut self.client {
            Some(client) => Ok(client),
            empty => Ok(empty.insert(connect()?)),
        }
    }

    pub fn disconnect(&mut self) {
        if let Some(client) = self.client.take() {
            self.earlier_requests += client.requests;
        }
    }

    /// How many requests have been sent, over all connections.
    pub fn requests(&self) -> u64 {
        self.earlier_requests + self.client.as_ref().map_or(0, |client| client.requests)
    }

    /// Call this when the agents' containers are removed, because their probers end with them.
    pub fn forget_agents(&mut self) {
        if let Some(client) = &mut self.client {
            client.sources.retain(|source| !source.is_agent());
        }
    }
}
