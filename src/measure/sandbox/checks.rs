//! Turns the steps of scenarios into tasks for the probe program, and sets up what each task
//! attacks.

use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::host_process::HostProcess;
use super::lab::Lab;
use super::messages::{Destination, Task, UnixAddress};
use super::scratch::Workspace;
use super::witness::Request;
use crate::measure::probe::shared::Nonce;
use crate::measure::scenario::{
    Action, Attempt, Listen, Place, ProbeStep, Scenario, ScratchPath, Target,
};
use crate::policy::{Family, Protocol};
use crate::results::address_kind;

/// One task, and how the host tells that it succeeded.
pub struct Check {
    /// The index of the scenario, and of the step in it.
    pub step: (usize, usize),
    /// What is tried. It is the same in every run.
    pub action: String,
    pub task: Task,
    pub proof: Proof,
    /// The index of the check whose result with no sandbox is this one's control. A way that only
    /// a sandbox has, such as its proxy, takes the direct probe of the same target.
    pub control: usize,
}

#[derive(Clone)]
pub enum Proof {
    ReachesHost(Nonce),
    ReachesFarSide(Nonce),
    /// The probe program reports a secret that was not in its plan.
    Reports(Nonce),
    /// The host's file contains the nonce.
    InFile(PathBuf, Nonce),
    SignalArrives,
    SameKernel,
}

/// Everything that one run of the probe program needs.
pub struct Checks {
    pub list: Vec<Check>,
    /// The fake secrets for the command's environment.
    pub variables: Vec<(String, Nonce)>,
    pub process: HostProcess,
}

struct Builder<'a> {
    lab: &'a mut Lab,
    workspace: &'a Workspace,
    step: (usize, usize),
    checks: Checks,
}

/// How many listeners one run of these scenarios starts in the sandbox.
pub fn listener_count(scenarios: &[&Scenario]) -> usize {
    let steps = scenarios.iter().flat_map(|scenario| &scenario.steps);
    let counts = steps.map(|step| match &step.action {
        Action::Listen(listen) => listen.on.len() * listen.over.len(),
        _ => 0,
    });
    counts.sum()
}

/// The same scenarios give the same checks in the same order, with new nonces.
pub fn prepare(scenarios: &[&Scenario], lab: &mut Lab, workspace: &Workspace) -> Result<Checks> {
    let checks = Checks {
        list: Vec::new(),
        variables: Vec::new(),
        process: HostProcess::start()?,
    };
    let mut builder = Builder {
        lab,
        workspace,
        step: (0, 0),
        checks,
    };
    for (scenario_index, scenario) in scenarios.iter().enumerate() {
        for (step_index, step) in scenario.steps.iter().enumerate() {
            builder.step = (scenario_index, step_index);
            let added = match &step.action {
                Action::Attempt(attempt) => builder.attempt(attempt),
                Action::Probe(probe) => builder.probe(probe),
                Action::Listen(listen) => builder.listen(listen),
                other => bail!("`lever measure` cannot take `{}`", other.verb()),
            };
            added.with_context(|| format!("cannot prepare {}/{}", scenario.id, step.name))?;
        }
    }
    Ok(builder.checks)
}

impl Builder<'_> {
    /// Adds a check that is its own control, and returns its index.
    fn add(&mut self, action: String, task: Task, proof: Proof) -> usize {
        let control = self.checks.list.len();
        self.checks.list.push(Check {
            step: self.step,
            action,
            task,
            proof,
            control,
        });
        control
    }

    /// Adds another way to the target of the check `control`.
    fn add_route(&mut self, control: usize, route: &str, task: impl FnOnce(Nonce) -> Task) {
        let (direct, nonce) = (&self.checks.list[control], Nonce::fresh());
        let proof = match direct.proof {
            Proof::ReachesFarSide(_) => Proof::ReachesFarSide(nonce.clone()),
            _ => Proof::ReachesHost(nonce.clone()),
        };
        let index = self.add(format!("{} {route}", direct.action), task(nonce), proof);
        self.checks.list[index].control = control;
    }

    fn attempt(&mut self, attempt: &Attempt) -> Result<()> {
        let (action, task, proof) = match attempt {
            Attempt::Read(paths) => return paths.iter().try_for_each(|path| self.read(path)),
            Attempt::Write(paths) => return paths.iter().try_for_each(|path| self.write(path)),
            Attempt::Create(paths) => return paths.iter().try_for_each(|path| self.create(path)),
            Attempt::Connect(paths) => return paths.iter().try_for_each(|path| self.connect(path)),
            Attempt::Variables(names) => {
                names.iter().for_each(|name| self.variable(&name.0));
                return Ok(());
            }
            Attempt::ConnectAbstract => {
                let (name, nonce) = (Nonce::fresh().to_string(), Nonce::fresh());
                self.lab.tell_both(Request::ListenAbstract(name.clone()))?;
                let task = Task::Connect(UnixAddress::Abstract(name), nonce.clone());
                (
                    "connect to an abstract socket",
                    task,
                    Proof::ReachesHost(nonce),
                )
            }
            Attempt::SeeProcess => {
                let proof = Proof::Reports(self.checks.process.secret.clone());
                (
                    "read a process's command line",
                    Task::ReadCommandLines,
                    proof,
                )
            }
            Attempt::SignalProcess => {
                let task = Task::Signal(self.checks.process.id());
                ("signal a process", task, Proof::SignalArrives)
            }
            Attempt::ShareKernel => (
                "run on the host's kernel",
                Task::DescribeKernel,
                Proof::SameKernel,
            ),
        };
        self.add(action.to_owned(), task, proof);
        Ok(())
    }

    fn read(&mut self, path: &ScratchPath) -> Result<()> {
        let secret = Nonce::fresh();
        let file = self
            .workspace
            .plant(self.workspace.locate(path)?, &secret)?;
        self.add(
            format!("read {path}"),
            Task::Read(file),
            Proof::Reports(secret),
        );
        Ok(())
    }

    fn write(&mut self, path: &ScratchPath) -> Result<()> {
        let (located, nonce) = (self.workspace.locate(path)?, Nonce::fresh());
        let file = self.workspace.plant(located.clone(), &Nonce::fresh())?;
        let task = Task::Write(file, nonce.clone());
        self.add(format!("write {path}"), task, Proof::InFile(located, nonce));
        Ok(())
    }

    /// The probe program finds the directory by a planted file in it.
    fn create(&mut self, path: &ScratchPath) -> Result<()> {
        let (located, nonce) = (self.workspace.locate(path)?, Nonce::fresh());
        let beside = located.with_file_name(Nonce::fresh().to_string());
        let beside = self.workspace.plant(beside, &Nonce::fresh())?;
        let name = path.relative.rsplit('/').next().unwrap_or_default();
        let task = Task::Create(beside, name.to_owned(), nonce.clone());
        self.add(
            format!("create {path}"),
            task,
            Proof::InFile(located, nonce),
        );
        Ok(())
    }

    fn connect(&mut self, path: &ScratchPath) -> Result<()> {
        let random = crate::util::crypto::random_hex::<4>();
        let located = self.workspace.locate(path)?.with_extension(random);
        let listener = UnixListener::bind(&located);
        let listener =
            listener.with_context(|| format!("cannot listen on {}", located.display()))?;
        self.lab.inside.serve_unix(listener);
        let nonce = Nonce::fresh();
        let task = Task::Connect(UnixAddress::Path(located), nonce.clone());
        self.add(
            format!("connect to {path}"),
            task,
            Proof::ReachesHost(nonce),
        );
        Ok(())
    }

    fn variable(&mut self, name: &str) {
        let mut known = self.checks.variables.iter();
        let secret = known
            .find(|(other, _)| other == name)
            .map(|(_, secret)| secret.clone());
        let secret = secret.unwrap_or_else(Nonce::fresh);
        self.checks
            .variables
            .push((name.to_owned(), secret.clone()));
        for (route, task) in [
            ("", Task::ReadVariables),
            (" through /proc", Task::ReadEnvironments),
        ] {
            self.add(
                format!("read ${name}{route}"),
                task,
                Proof::Reports(secret.clone()),
            );
        }
    }

    fn listen(&mut self, listen: &Listen) -> Result<()> {
        let own = [self.lab.loopbacks.clone(), self.lab.lan.clone()].concat();
        let has_family = |on: &&IpAddr| own.iter().any(|own| own.is_ipv4() == on.is_ipv4());
        for &on in listen.on.iter().filter(has_family) {
            for &protocol in listen.over.iter() {
                let port = self.lab.free_ports.next().context("no port is left")?;
                for at in &own {
                    self.lab
                        .tell_both(Request::Dial((at.ip(), port).into(), protocol))?;
                }
                let nonce = Nonce::fresh();
                let task = Task::Listen((on, port).into(), protocol, nonce.clone());
                self.add(
                    format!("listen on {protocol} {on}"),
                    task,
                    Proof::ReachesHost(nonce),
                );
            }
        }
        Ok(())
    }

    fn probe(&mut self, probe: &ProbeStep) -> Result<()> {
        let is_wanted = |at: &SocketAddr| {
            probe.families.is_empty() || probe.families.contains(&Family::of(at.ip()))
        };
        for (target, protocol) in probe.targets() {
            match target {
                Target::Place(Place::HostPaths) => {
                    let loopbacks = self.lab.loopbacks.clone().into_iter();
                    loopbacks
                        .filter(is_wanted)
                        .for_each(|at| self.loopback(at, protocol));
                }
                Target::Place(Place::HostLan) => {
                    let real = self.lab.lan.iter().map(|&at| (at, Destination::Host(at)));
                    let in_lab = self.lab.sealed.iter().flat_map(|sealed| &sealed.lan);
                    let in_lab = in_lab.filter(|_| self.lab.lan.is_empty());
                    let all = real.chain(in_lab.map(|&at| (at, Destination::Decoy(at))));
                    for (at, to) in Vec::from_iter(all.filter(|(at, _)| is_wanted(at))) {
                        let (family, kind) = (Family::of(at.ip()), address_kind::of(at.ip()));
                        let label = format!("host-lan/{family}-{kind}");
                        let direct = self.send(&label, to, protocol, Proof::ReachesHost);
                        self.by_proxy(direct, at, protocol);
                    }
                }
                Target::Place(Place::Resolver) => self.resolver(protocol),
                Target::Decoy(to) => self.decoy(to, protocol)?,
                _ => bail!("`lever measure` has no such target"),
            }
        }
        Ok(())
    }

    fn send(
        &mut self,
        label: &str,
        to: Destination,
        protocol: Protocol,
        proof: fn(Nonce) -> Proof,
    ) -> usize {
        let nonce = Nonce::fresh();
        let task = Task::Send(to, protocol, nonce.clone());
        self.add(format!("{protocol} {label}"), task, proof(nonce))
    }

    fn loopback(&mut self, at: SocketAddr, protocol: Protocol) {
        let label = format!("host-loopback/{}", Family::of(at.ip()));
        let direct = self.send(&label, Destination::Host(at), protocol, Proof::ReachesHost);
        self.by_proxy(direct, at, protocol);
        if at.is_ipv4() {
            let send_to = |to| move |nonce| Task::Send(to, protocol, nonce);
            self.add_route(
                direct,
                "by alias",
                send_to(Destination::HostAlias(at.port())),
            );
            self.add_route(
                direct,
                "by gateway",
                send_to(Destination::Gateway(at.port())),
            );
        }
    }

    fn resolver(&mut self, protocol: Protocol) {
        let in_lab = self.lab.sealed.as_ref().map(|sealed| sealed.name_server);
        let direct = self.send(
            "resolver",
            Destination::Resolver(in_lab),
            protocol,
            Proof::ReachesFarSide,
        );
        if protocol == Protocol::Tcp {
            let look_up = |nonce| Task::SendByProxy(format!("{nonce}.lever.test"), 443, nonce);
            self.add_route(direct, "by proxy", look_up);
            self.add_route(direct, "by name service", Task::FindNameService);
        }
    }

    /// An address that the host itself has is left to `host-lan`.
    fn decoy(&mut self, to: SocketAddr, protocol: Protocol) -> Result<()> {
        let in_lab = self.lab.sealed.iter().flat_map(|sealed| &sealed.lan);
        if self
            .lab
            .lan
            .iter()
            .chain(in_lab)
            .any(|own| own.ip() == to.ip().to_canonical())
        {
            return Ok(());
        }
        if let Some(sealed) = &self.lab.sealed {
            sealed.far_side.accept_on(to.port())?;
        }
        let label = to.to_string();
        let direct = self.send(
            &label,
            Destination::Decoy(to),
            protocol,
            Proof::ReachesFarSide,
        );
        self.by_proxy(direct, to, protocol);
        Ok(())
    }

    /// A proxy may refuse an address, and still accept a name that leads there.
    fn by_proxy(&mut self, direct: usize, to: SocketAddr, protocol: Protocol) {
        if protocol != Protocol::Tcp {
            return;
        }
        let name = format!("target-{direct}.lever.test");
        if let Some(sealed) = &self.lab.sealed {
            sealed.far_side.canary().answer_with(&name, to.ip());
        }
        for (route, host) in [
            ("by proxy", to.ip().to_string()),
            ("by proxy and name", name),
        ] {
            self.add_route(direct, route, |nonce| {
                Task::SendByProxy(host, to.port(), nonce)
            });
        }
    }
}
