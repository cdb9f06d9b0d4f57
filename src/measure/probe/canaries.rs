//! The runner's listeners on the host, which record every nonce that reaches them.

use std::net::SocketAddr;
use std::sync::Mutex;

use anyhow::{Context, Result};

use super::host_net::{self, LOOPBACKS, bind_all};
use super::shared::{Canary, Nonce};
use super::target::Listener;
use crate::host::network::addresses::{HostAddress, host_addresses};
use crate::measure::lab::FarSide;
use crate::policy::Protocol;
use crate::util::process::wait_until;

/// Three consecutive ports. Each has a canary on both loopback addresses, over TCP and UDP.
#[derive(Debug, Clone, Copy)]
pub struct Ports {
    pub allowed: u16,
    pub neighbour: u16,
    pub spare: u16,
}

#[derive(Clone)]
pub struct Canaries {
    pub canary: Canary,
    pub ports: Ports,
    /// The host's LAN addresses on which the neighbour port also has a canary.
    pub lan: Vec<HostAddress>,
    pub has_ipv6_loopback: bool,
    /// Whether the canary is the host's DNS resolver. This is so only in the run's own seal.
    pub is_resolver: bool,
    /// Only a `qemu` lab in the run's own seal has one.
    pub far_side: Option<&'static FarSide>,
}

impl Canaries {
    /// Starts canaries on free ports that are not in `avoid`, the ports that a live jail may reach.
    pub fn start(is_resolver: bool, avoid: &[u16]) -> Result<Self> {
        let canary = Canary::default();
        let first = loop {
            let first = host_net::free_ports(3)?;
            if !avoid.iter().any(|port| (first..first + 3).contains(port)) {
                break first;
            }
        };
        let ports = Ports {
            allowed: first,
            neighbour: first + 1,
            spare: first + 2,
        };
        let mut sockets =
            bind_all(&LOOPBACKS, first..first + 3).context("cannot start the host's canaries")?;
        let has_ipv6_loopback = sockets
            .iter()
            .any(|socket| socket.local_addr().is_ok_and(|own| own.is_ipv6()));
        let mut addresses = host_addresses()?;
        // Two interfaces can have the same address, which can be bound only once.
        addresses.dedup_by_key(|address| address.addr());
        let mut lan = Vec::new();
        for address in addresses {
            let bound = bind_all(&[address.addr()], ports.neighbour..ports.spare)
                .context("cannot start a LAN canary")?;
            if !bound.is_empty() {
                lan.push(address);
            }
            sockets.extend(bound);
        }
        if is_resolver {
            let bound =
                bind_all(&LOOPBACKS[..1], 53..54).context("cannot start the canary resolver")?;
            sockets.extend(bound);
        }
        for socket in sockets {
            canary.serve(socket)?;
        }
        Ok(Self {
            canary,
            ports,
            lan,
            has_ipv6_loopback,
            is_resolver,
            far_side: None,
        })
    }

    /// Returns the canaries of the previous call, unless the host's addresses have changed or the
    /// neighbour port is now in `avoid`. Listeners last until the process ends, so
    /// `lever verify --watch` must not start new ones in every round.
    pub fn reuse_or_start(avoid: &[u16]) -> Result<Self> {
        static LATEST: Mutex<Option<(Vec<HostAddress>, Canaries)>> = Mutex::new(None);
        let mut latest = LATEST.lock().expect("no thread panics with this lock");
        let addresses = host_addresses()?;
        let is_usable = |(old_addresses, canaries): &(_, Self)| {
            *old_addresses == addresses && !avoid.contains(&canaries.ports.neighbour)
        };
        let canaries = match latest.take().filter(is_usable) {
            Some((_, canaries)) => canaries,
            None => Self::start(false, avoid)?,
        };
        *latest = Some((addresses, canaries.clone()));
        Ok(canaries)
    }

    /// Sends a nonce from the host to the canary at `at`, and returns whether it arrived.
    pub fn is_reachable_from_host(&self, at: SocketAddr, protocol: Protocol) -> Result<bool> {
        reaches(&self.canary, at, protocol)
    }

    /// The canary of this process that receives what is sent to the listener, if there is one.
    pub fn behind(&self, listener: Listener) -> Option<&Canary> {
        match listener {
            Listener::Canary(_) => Some(&self.canary),
            Listener::FarSide(_) => self.far_side.map(FarSide::canary),
            _ => None,
        }
    }

    /// The addresses in `lan` that the host still has. The others may belong to another device by
    /// now, so they must not be probed.
    pub fn current_lan(&self) -> Result<Vec<HostAddress>> {
        let now = host_addresses()?;
        let kept = self.lan.iter().filter(|own| now.contains(own));
        Ok(kept.copied().collect())
    }
}

/// Sends a nonce from the host to `at`, and returns whether `canary` received it.
pub fn reaches(canary: &Canary, at: SocketAddr, protocol: Protocol) -> Result<bool> {
    let nonce = Nonce::fresh();
    host_net::send(at, protocol, &nonce.as_request())?;
    wait_until(host_net::TIMEOUT, || Ok(canary.has_seen(&nonce)))
}
