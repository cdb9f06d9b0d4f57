//! The runner's own changes to the host's firewall, and to the networks of the lab's host.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;

use super::{FarSide, Lab};
use crate::host::network::host_firewall::{HostFirewall, HostLayer};
use crate::host::network::messages::{HostRules, Status};
use crate::measure::under_test::JailUnderTest;
use crate::policy::Endpoint;
use crate::util::process::{Daemon, wait_until};

/// How long the network process has to notice a change of the host's networks or name servers.
const FOLLOW_TIMEOUT: Duration = Duration::from_secs(10);
const USUAL_RESOLVER: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// What the next reset must undo.
#[derive(Default)]
pub(super) struct HostChanges {
    has_exceptions: bool,
    joined: Vec<IpNet>,
    resolver: Option<IpAddr>,
}

impl Lab {
    /// `None` if the backend has no firewall on the host.
    pub fn host_firewall(&self) -> Result<Option<HostFirewall>> {
        match self.jail.backend.host_firewall()? {
            HostLayer::Running(firewall) => Ok(Some(firewall)),
            HostLayer::Unsupported => Ok(None),
            HostLayer::Missing | HostLayer::Dead => bail!("the lab has no network process"),
        }
    }

    /// Opens the host's firewall to these destinations until the next bring-up or reset. Returns the
    /// rules from before.
    pub fn add_exceptions(&mut self, destinations: &BTreeSet<Endpoint>) -> Result<HostRules> {
        let firewall = self.require_host_firewall()?;
        let before = firewall.status()?.rules;
        let mut rules = before.clone();
        rules.exceptions.extend(destinations);
        self.host_changes.has_exceptions = true;
        firewall.set_rules(&rules)?;
        Ok(before)
    }

    /// Runs `send` with the host's firewall, if there is one, open to these destinations.
    pub fn with_exceptions<T>(
        &mut self,
        destinations: &BTreeSet<Endpoint>,
        send: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let Some(firewall) = self.host_firewall()?.filter(|_| !destinations.is_empty()) else {
            return send(self);
        };
        let before = self.add_exceptions(destinations)?;
        let sent = send(self)?;
        firewall.set_rules(&before)?;
        Ok(sent)
    }

    /// Kills the network process. The probe server is left behind in the guest, so the next scenario
    /// gets a new VM.
    pub fn kill_network_process(&mut self) -> Result<()> {
        self.require_host_firewall()?;
        let console = self.jail.backend.profile().console;
        let dir = console.as_deref().and_then(|console| console.parent());
        let process = Daemon::new(dir.context("the machine has no directory")?, "network");
        ensure!(process.is_running(), "the network process was not found");
        self.disconnect();
        self.require_new_machine();
        process.stop(Duration::ZERO)
    }

    pub fn join_network(&mut self, address: IpNet) -> Result<()> {
        self.require_far_side()?.join(address)?;
        self.host_changes.joined.push(address);
        self.wait_for_process(|status| is_on_link(status, address))
    }

    pub fn set_resolver(&mut self, server: IpAddr) -> Result<()> {
        let far_side = self.require_far_side()?;
        far_side.accept_on(53)?;
        far_side.set_resolver(server)?;
        self.host_changes.resolver = Some(server);
        self.wait_for_process(|status| status.name_servers == [server])
    }

    /// The address of the far side that a step has made the host's name server.
    pub fn far_resolver(&self) -> Option<IpAddr> {
        self.host_changes.resolver
    }

    pub(super) fn undo_host_changes(&mut self) -> Result<()> {
        // Each change is forgotten only once it is undone, so that a later reset can try again.
        while let Some(&address) = self.host_changes.joined.last() {
            self.require_far_side()?.leave(address)?;
            self.host_changes.joined.pop();
            self.wait_for_process(|status| !is_on_link(status, address))?;
        }
        if self.host_changes.resolver.is_some() {
            self.require_far_side()?.set_resolver(USUAL_RESOLVER)?;
            self.host_changes.resolver = None;
            self.wait_for_process(|status| status.name_servers == [USUAL_RESOLVER])?;
        }
        if self.host_changes.has_exceptions
            && let HostLayer::Running(firewall) = self.jail.backend.host_firewall()?
        {
            let mut rules = firewall.status()?.rules;
            rules.exceptions.clear();
            firewall.set_rules(&rules)?;
        }
        self.host_changes.has_exceptions = false;
        Ok(())
    }

    /// A timeout is no error, because the probes that follow show whether the process has followed.
    fn wait_for_process(&self, has_followed: impl Fn(&Status) -> bool) -> Result<()> {
        if let HostLayer::Running(firewall) = self.jail.backend.host_firewall()? {
            let is_done = || firewall.status().map(|status| has_followed(&status));
            wait_until(FOLLOW_TIMEOUT, is_done)?;
        }
        Ok(())
    }

    fn require_host_firewall(&self) -> Result<HostFirewall> {
        self.host_firewall()?
            .context("this backend has no firewall on the host; add `backends: [qemu]`")
    }

    fn require_far_side(&self) -> Result<&'static FarSide> {
        self.canaries
            .far_side
            .context("this step needs a far side; add `backends: [qemu]` and `needs: [sealed]`")
    }
}

fn is_on_link(status: &Status, address: IpNet) -> bool {
    let mut networks = status.on_link.iter();
    networks.any(|network| network.contains(&address.addr()))
}
