//! The servers behind host names in a sealed lab: the host's canary plays them all.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, ensure};

use super::{Lab, Settings, seal};
use crate::host::network::proxy_process;
use crate::measure::probe::shared::DNS_ANSWER;
use crate::policy::Protocol;

#[derive(Default)]
pub(super) struct NamedHosts {
    /// These addresses lead to the canary until the next reset. A route does that, and not an address
    /// of the host's, which would make them part of its LAN.
    routed: BTreeSet<IpAddr>,
    /// The canary listens on these ports of every address, until the run ends.
    ports: BTreeSet<u16>,
}

impl Lab {
    /// Gives the jail these lists, by a bring-up or, if `live`, as `lever egress allow` does.
    pub fn set_hosts(&mut self, allow: Vec<String>, deny: Vec<String>, live: bool) -> Result<()> {
        let settings = Settings {
            allow_hosts: allow,
            deny_hosts: deny,
            ..self.settings()
        };
        if !live {
            return self.apply(settings).map(drop);
        }
        self.dirty.unapplied = true;
        self.reopen(settings)?;
        let wanted = &self.jail.config.allow_hosts;
        self.jail
            .change_allowed_hosts(|list| list.clone_from(wanted))
    }

    /// Sets the answers of the host's name server. It answers other names as before.
    pub fn set_answers(&mut self, answers: &BTreeMap<String, IpAddr>) -> Result<()> {
        for (name, &address) in answers {
            self.play_address(address)?;
            self.canaries.canary.answer_with(name, address);
        }
        Ok(())
    }

    /// Makes the canary the server on this port of every name. Returns where it can be reached.
    pub fn play_server(&mut self, port: u16) -> Result<Vec<SocketAddr>> {
        self.play_address(DNS_ANSWER.into())?;
        if !self.named_hosts.ports.contains(&port) {
            for any in [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()] {
                let listening = self
                    .canaries
                    .canary
                    .listen(SocketAddr::new(any, port), Protocol::Tcp);
                listening.with_context(|| format!("the canary cannot listen on port {port}"))?;
            }
            self.named_hosts.ports.insert(port);
        }
        let routed = self.named_hosts.routed.iter();
        Ok(routed.map(|&address| (address, port).into()).collect())
    }

    /// Makes `address` lead to the canary.
    pub fn play_address(&mut self, address: IpAddr) -> Result<()> {
        ensure!(
            self.has_own_seal(),
            "this step needs the sealed lab; add `needs: [sealed]`"
        );
        let address = address.to_canonical();
        let is_own = address.is_loopback() || address.is_unspecified();
        if !is_own && !self.named_hosts.routed.contains(&address) {
            seal::run_ip(&local_route("add", address))?;
            self.named_hosts.routed.insert(address);
        }
        Ok(())
    }

    /// Puts the canary in the egress proxy's place, as if the proxy passed on all that it is sent.
    /// The canary keeps the port, so the next bring-up gives the proxy another.
    pub fn bypass_proxy(&mut self) -> Result<()> {
        let port =
            proxy_process::port(&self.jail.config).context("the jail has no egress proxy")?;
        self.dirty.unapplied = true;
        self.jail.egress_proxy().stop()?;
        // Unlike a canary's own socket, this one can bind while the proxy's connections linger.
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
        Ok(self.canaries.canary.serve(listener.into())?)
    }

    pub(super) fn undo_named_hosts(&mut self) -> Result<()> {
        self.canaries.canary.forget_answers();
        while let Some(&address) = self.named_hosts.routed.first() {
            seal::run_ip(&local_route("del", address))?;
            self.named_hosts.routed.remove(&address);
        }
        Ok(())
    }
}

fn local_route(verb: &str, address: IpAddr) -> String {
    format!("route {verb} local {address} dev lo table main\n")
}
