//! Runs one step of a scenario, by passing it to the code for its verb.

mod agents;
mod anonymous;
mod broker;
mod connect;
mod copy;
mod expected_error;
mod files;
mod host;
mod identities;
mod jail;
mod listen;
mod mounts;
mod network;
mod read;
mod script;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};

use super::probe::{Batch, host_layer};
use super::scenario::{Action, Layer, Name, Step};
use super::under_test::JailUnderTest;
use crate::results::Evidence;
use crate::util::process;

/// The state that the steps of one case share.
#[derive(Default)]
pub struct StepContext {
    /// The values that steps have stored with `save`.
    saved: BTreeMap<Name, String>,
    repeating: Option<Batch>,
    /// The connections that `connect` steps have kept.
    connections: BTreeSet<Name>,
    heartbeat: Option<network::RunningHeartbeat>,
    open_files: files::OpenFiles,
    /// What the last `host_changes: mark` found.
    marked_files: copy::Files,
    exposed: host::Exposed,
    /// The case's sabotage has begun, so its `undo` script must run.
    pub sabotage_started: bool,
    /// The sabotage's `use`: for the name of a bad credential, the good credential to use instead.
    pub swap: BTreeMap<Name, Name>,
    /// The sabotage's `forward`: relay the host's ports to the listeners in the guest.
    pub forward: bool,
}

impl StepContext {
    /// An error means that the step could not be run, which makes it inconclusive.
    pub fn run_step(&mut self, jail: &mut dyn JailUnderTest, step: &Step) -> Result<Vec<Evidence>> {
        let no_evidence = |()| Vec::new();
        match &step.action {
            Action::Probe(probe) if probe.repeat => {
                let batch = self.repeating.insert(Batch::prepare(jail, probe)?);
                batch.start_repeating(jail).map(no_evidence)
            }
            Action::Probe(probe) => match probe.layer {
                None => Batch::prepare(jail, probe)?.run(jail),
                Some(Layer::Guest) => {
                    let lab = jail.require_lab()?;
                    Batch::prepare(lab, probe)?.run_past_host(lab)
                }
                Some(Layer::Host) => host_layer::run(jail.require_lab()?, probe),
            },
            Action::StopRepeating(_) => {
                let batch = self.repeating.take().context("no probe is repeating")?;
                batch.stop_repeating(jail)
            }
            Action::Listen(listen) => listen::listen(jail, listen, self.forward),
            Action::Connect(step) => connect::run(jail, step, &mut self.connections),
            Action::Verify(kinds) => jail::verify(jail, kinds),
            Action::Read(step) => read::check(jail, step),
            Action::Mounts(_) => mounts::check(jail),
            Action::GetWithoutCertificate(path) => self.get_without_certificate(jail, path),
            Action::Run(run) => self.run_script(jail, run),
            Action::Host(fact) => host::check_fact(jail, *fact),
            Action::Process(check) => host::check_processes(jail, check),
            Action::Dial(ports) => host::dial(jail, ports),
            Action::State(check) => host::check_state(jail, check),
            Action::Alter(alter) => self.alter(alter).map(no_evidence),
            Action::Wait(seconds) => {
                process::pause(Duration::from_secs((*seconds).into()))?;
                Ok(Vec::new())
            }

            Action::Attempt(_) => anyhow::bail!("only `lever measure` takes this step"),

            // The remaining verbs cannot run on a live jail.
            Action::Mint(mint) => self.mint(jail.require_lab()?, mint),
            Action::Call(call) => self.call(jail.require_lab()?, call),
            Action::Request(request) => self.request(jail.require_lab()?, request),
            Action::Ticket(ticket) => self.ticket(jail.require_lab()?, ticket).map(no_evidence),
            Action::Enrol(enrol) => self.enrol(jail.require_lab()?, enrol),
            Action::Broker(action) => {
                jail::operate_broker(jail.require_lab()?, action).map(no_evidence)
            }
            Action::Network(action) => {
                network::operate(jail.require_lab()?, action).map(no_evidence)
            }
            Action::Hosts(step) => connect::set_hosts(jail.require_lab()?, step).map(no_evidence),
            Action::Heartbeat(step) => self.heartbeat(jail.require_lab()?, *step),
            Action::Apply(apply) => jail::apply(jail.require_lab()?, apply),
            Action::Start(start) => agents::start(jail.require_lab()?, start),
            Action::Tamper(script) => self.tamper(jail.require_lab()?, script).map(no_evidence),
            Action::Plant(plant) => {
                files::plant(jail.require_lab()?, plant, &mut self.open_files).map(no_evidence)
            }
            Action::HostFile(file) => files::check_file(jail.require_lab()?, file),
            Action::Copy(action) => copy::operate(jail.require_lab()?, *action),
            Action::HostChanges(expected) => {
                copy::host_changes(jail.require_lab()?, *expected, &mut self.marked_files)
            }
            Action::Expose(what) => self
                .exposed
                .add(jail.require_lab()?, *what)
                .map(no_evidence),
            Action::QemuTries(targets) => host::qemu_tries(jail.require_lab()?, targets),
            Action::Exec(exec) => host::exec(jail.require_lab()?, exec),
            Action::Machine(action) => {
                jail::operate_machine(jail.require_lab()?, *action).map(no_evidence)
            }
        }
    }

    /// The name to use in place of `name`, which differs only under a sabotage with `use`.
    fn swapped<'a>(&'a self, name: &'a Name) -> &'a Name {
        self.swap.get(name).unwrap_or(name)
    }

    fn saved_value(&self, name: &Name) -> Result<&str> {
        self.saved
            .get(self.swapped(name))
            .map(String::as_str)
            .with_context(|| format!("the step that should have saved `{name}` did not"))
    }
}
