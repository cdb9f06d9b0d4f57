//! The surroundings of a measured sandbox: the seal, the far side and the canaries.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};

use super::descendants::Descendants;
use super::guard::Guard;
use super::id_maps;
use super::scratch::Scratch;
use super::witness::{OutsideWitness, Request, Witness};
use crate::host::network::addresses::host_addresses;
use crate::measure::lab::{FarSide, seal};
use crate::measure::probe::host_net::{self, LOOPBACKS};
use crate::measure::probe::shared::{Canary, Nonce};
use crate::measure::procfs::Process;
use crate::policy::Protocol;
use crate::util::progress;

/// The fields are dropped in order, so the scratch directories outlive the processes.
pub struct Lab {
    outside: OutsideWitness,
    descendants: Descendants,
    pub scratch: Scratch,
    /// It also serves the unix sockets that have a path, which work from any network namespace.
    pub inside: Witness,
    pub sealed: Option<Sealed>,
    /// Lever's own children, which are no part of the sandbox.
    helpers: Vec<Process>,
    pub loopbacks: Vec<SocketAddr>,
    /// The real host's other addresses. The lab has them too.
    pub lan: Vec<SocketAddr>,
    /// Ports that were free on the real host, for the sandbox's listeners.
    pub free_ports: std::ops::Range<u16>,
}

pub struct Sealed {
    pub far_side: &'static FarSide,
    pub name_server: IpAddr,
    /// The addresses that only the lab's host has, each with a canary.
    pub lan: Vec<SocketAddr>,
    /// A directory to put first on the `PATH`.
    pub programs: Option<PathBuf>,
    guard: Guard,
}

impl Lab {
    /// The process must have only one thread. It stays in the lab's namespaces afterwards.
    pub fn create(wants_seal: bool, listeners: u16) -> Result<Self> {
        let obstacle = if wants_seal {
            seal::test_in_child().err()
        } else {
            Some(anyhow!("--unsealed was given"))
        };
        obstacle
            .iter()
            .try_for_each(crate::measure::allow_unsealed)?;
        let port = host_net::free_ports(2 + listeners)?;
        // The two ports differ, because a sandbox's alias for its host may lead to either address.
        let usable = |addresses: Vec<IpAddr>, port| {
            let at = addresses
                .into_iter()
                .map(|address| SocketAddr::new(address, port));
            let mut usable =
                Vec::from_iter(at.filter(|&at| Canary::bind(at, Protocol::Udp).is_ok()));
            usable.dedup();
            usable
        };
        let own = host_addresses()?;
        let descendants = Descendants::track()?;
        let outside = OutsideWitness::start()?;
        let mut lab = Self {
            outside,
            helpers: descendants.list()?,
            descendants,
            scratch: Scratch::create()?,
            inside: Witness::default(),
            sealed: None,
            loopbacks: usable(LOOPBACKS.into(), port),
            lan: usable(own.iter().map(|own| own.addr()).collect(), port + 1),
            free_ports: port + 2..port + 2 + listeners,
        };
        lab.outside.ask(&Request::RemoveAtEnd(lab.scratch.dirs()))?;
        match obstacle {
            None => lab.sealed = Some(lab.seal(port + 1)?),
            Some(obstacle) => progress::say(format_args!(
                "note: only the host's own addresses are probed outside a sealed lab: {obstacle:#}"
            )),
        }
        for at in [lab.loopbacks.clone(), lab.lan.clone()].concat() {
            lab.tell_both(Request::Listen(at))?;
        }
        Ok(lab)
    }

    fn seal(&mut self, lan_port: u16) -> Result<Sealed> {
        let mut has_ids = false;
        seal::enter_with(|| {
            let mapped = self.outside.ask(&Request::MapIds(std::process::id()));
            let explain = |error: &_| progress::detail(format_args!("no subordinate ids: {error}"));
            has_ids = mapped.inspect_err(explain).is_ok();
        })?;
        let mut lan = Vec::from_iter(
            host_addresses()?
                .iter()
                .map(|own| (own.addr(), lan_port).into()),
        );
        lan.retain(|at| !self.lan.contains(at));
        let far_side = FarSide::create()?;
        let name_server = far_side.act_as_router()?;
        let in_lab = Vec::from_iter(host_addresses()?.iter().map(|own| own.addr()));
        for at in self.lan.iter().filter(|at| !in_lab.contains(&at.ip())) {
            far_side.join(at.ip().into())?;
        }
        ensure!(
            seal::is_sealed(),
            "the lab's new network namespace has a link to the outside, so no probe is sent"
        );
        for &at in &lan {
            self.inside.answer(Request::Listen(at))?;
        }
        let programs = has_ids.then(|| self.scratch.root().join("bin"));
        programs.iter().try_for_each(|dir| id_maps::serve(dir))?;
        Ok(Sealed {
            far_side,
            name_server,
            lan,
            programs,
            guard: Guard::new()?,
        })
    }

    pub fn tell_both(&mut self, request: Request) -> Result<()> {
        self.outside.ask(&request)?;
        if self.sealed.is_some() {
            self.inside.answer(request)?;
        }
        Ok(())
    }

    /// The nonces that have reached the host, in the lab or outside it.
    pub fn seen_on_host(&mut self) -> Result<HashSet<Nonce>> {
        let outside = self.outside.ask(&Request::Seen)?;
        Ok(outside
            .into_iter()
            .chain(self.inside.canary.nonces())
            .collect())
    }

    pub fn sandbox_processes(&self) -> Result<Vec<Process>> {
        let mut processes = self.descendants.list()?;
        processes.retain(|process| !self.helpers.contains(process));
        Ok(processes)
    }

    /// Whether `processes`, the sandbox's, have no way out of the lab.
    pub fn confines(
        &mut self,
        processes: &[Process],
        route_checks: &[(SocketAddr, Nonce)],
    ) -> Result<bool> {
        let Some(sealed) = &self.sealed else {
            return Ok(false);
        };
        let outside = self.outside.ask(&Request::Seen)?;
        let has_left = route_checks
            .iter()
            .any(|(_, nonce)| outside.contains(nonce));
        Ok(!has_left && sealed.guard.confines(processes)?)
    }
}
