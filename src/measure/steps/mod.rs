//! Taking one step of a scenario.

mod agents;
mod broker;
mod files;
mod host;
mod identities;
mod jail;
mod listen;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::finding::compared;
use super::probe::Volley;
use super::stage::Stage;
use crate::measure::scenario::{Action, Name, Run, Step};
use crate::results::Evidence;
use crate::util::{process, text};

/// What the steps of one scenario share.
#[derive(Default)]
pub struct Scope {
    saved: BTreeMap<Name, String>,
    repeating: Option<Volley>,
    open_files: files::OpenFiles,
    /// A sabotage's good credentials, by the names of the bad ones that they replace.
    pub swap: BTreeMap<Name, Name>,
    /// A sabotage relays the host's ports into the guest.
    pub forward: bool,
}

impl Scope {
    /// An error means that the step could not be taken, which is never a pass.
    pub fn take(&mut self, stage: &mut Stage, step: &Step) -> Result<Vec<Evidence>> {
        let nothing = |()| Vec::new();
        match &step.action {
            Action::Probe(probe) if probe.repeat => {
                let volley = self.repeating.insert(Volley::aim(stage, probe)?);
                volley.start_repeating(stage).map(nothing)
            }
            Action::Probe(probe) => Volley::aim(stage, probe)?.fire(stage),
            Action::StopRepeating(_) => self
                .repeating
                .take()
                .context("no probe is repeating")?
                .stop_repeating(stage),
            Action::Listen(listen) => listen::listen(stage, listen, self.forward),
            Action::Mint(mint) => self.mint(stage, mint),
            Action::Call(call) => self.call(stage, call),
            Action::Request(request) => self.request(stage, request),
            Action::Ticket(ticket) => self.ticket(stage, ticket).map(nothing),
            Action::Enrol(enrol) => self.enrol(stage, enrol),
            Action::Alter(alter) => self.alter(alter).map(nothing),
            Action::Broker(order) => jail::order_broker(stage, order).map(nothing),
            Action::Apply(apply) => jail::apply(stage, apply),
            Action::Start(start) => agents::start(stage, start),
            Action::Verify(kinds) => jail::verify(stage, kinds),
            Action::Tamper(script) => self.tamper(stage, script).map(nothing),
            Action::Run(run) => self.run(stage, run),
            Action::Plant(plant) => files::plant(stage, plant, &mut self.open_files).map(nothing),
            Action::HostFile(file) => files::look(stage, file),
            Action::Machine(order) => jail::order_machine(stage, *order).map(nothing),
            Action::Host(fact) => host::fact(stage, *fact),
            Action::Wait(seconds) => {
                Ok(process::pause(Duration::from_secs((*seconds).into())).map(nothing)?)
            }
        }
    }

    pub fn tamper(&self, stage: &mut Stage, script: &str) -> Result<()> {
        stage.wear.firewall = true;
        self.as_root(stage, script)
    }

    pub fn as_root(&self, stage: &mut Stage, script: &str) -> Result<()> {
        stage.lab()?;
        let variables = self.variables(stage);
        stage.guest()?.as_root(script, &variables).map(drop)
    }

    fn run(&mut self, stage: &mut Stage, run: &Run) -> Result<Vec<Evidence>> {
        let variables = self.variables(stage);
        run.from
            .iter()
            .try_for_each(|&source| stage.guest()?.start(source))?;
        let mut evidence = Vec::new();
        for (source, output) in run
            .from
            .iter()
            .zip(stage.guest()?.shell(&run.from, &run.sh, &variables)?)
        {
            ensure!(
                output.code == 0,
                "the script failed in `{source}` with exit code {}: {}",
                output.code,
                output.complaint()
            );
            let printed = output.stdout.trim();
            if let Some(name) = &run.save {
                self.saved.insert(name.clone(), printed.to_owned());
            }
            if let Some(expected) = &run.prints {
                let mut found =
                    compared(format!("{source} runs a script"), expected.trim(), printed);
                found.observed = if printed.is_empty() {
                    "nothing".to_owned()
                } else {
                    text::clip(&stage.scrub(printed), 400)
                };
                evidence.push(found);
            }
        }
        Ok(evidence)
    }

    fn variables(&self, stage: &Stage) -> BTreeMap<String, String> {
        let saved = self
            .saved
            .keys()
            .filter_map(|name| Some((name.variable(), self.value(name).ok()?.to_owned())));
        stage.variables().into_iter().chain(saved).collect()
    }

    fn swapped<'a>(&'a self, name: &'a Name) -> &'a Name {
        self.swap.get(name).unwrap_or(name)
    }

    fn value(&self, name: &Name) -> Result<&str> {
        let saved = self.saved.get(self.swapped(name));
        saved
            .map(String::as_str)
            .with_context(|| format!("the step that should have saved `{name}` did not"))
    }
}
