//! The gateway: judges each packet from the guest, and keeps the table of open flows.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::Rc;

use tokio::task::AbortHandle;

use super::filter::{Decision, Filter, Route};
use super::host_networks::HostNetworks;
use super::link::Output;
use super::name_servers::MAX_SERVERS;
use super::refusals::Refusals;
use super::wire::build::{self, Quote, Unreachable};
use super::wire::parse::{self, Frame, Packet};
use super::wire::{is_guest_address, services};
use super::{datagram, dns, stream};
use crate::host::network::messages::{Cause, Counters, HostRules, Status};
use crate::policy::{Endpoint, Protocol};

/// The most flows that the guest may have open, counting connections that are being dialled.
const MAX_FLOWS: u64 = 4096;
/// Descriptors that flows may not use, so that Lever's own connections are always accepted.
const SPARE_DESCRIPTORS: u64 = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct FlowKey {
    pub guest: SocketAddr,
    pub remote: Endpoint,
    /// The id of a DNS query, which is a flow of its own. Otherwise 0.
    pub query: u16,
}

/// Takes the later packets of a flow.
pub enum Receiver {
    Stream(Rc<stream::Stream>),
    Datagram(Rc<datagram::Association>),
    /// A DNS query has no later packets.
    Query,
}

/// Dropping a flow ends its task, which closes its socket.
struct Flow {
    receiver: Receiver,
    task: AbortHandle,
}

pub struct Gateway {
    pub output: Output,
    pub name_servers: RefCell<Vec<SocketAddr>>,
    pub host_networks: HostNetworks,
    pub buffers: stream::BufferPool,
    /// Holds one datagram from the host at a time, so that no flow needs a buffer of its own.
    pub scratch: RefCell<Vec<u8>>,
    ssh_port: u16,
    max_flows: usize,
    filter: RefCell<Filter>,
    flows: RefCell<HashMap<FlowKey, Flow>>,
    counters: Cell<Counters>,
    refusals: RefCell<Refusals>,
}

impl Gateway {
    pub fn new(
        host_networks: HostNetworks,
        name_servers: Vec<SocketAddr>,
        ssh_port: u16,
        descriptors: u64,
    ) -> Self {
        // A DNS query has a socket for each server.
        let affordable = descriptors.saturating_sub(SPARE_DESCRIPTORS) / MAX_SERVERS as u64;
        Self {
            output: Output::default(),
            name_servers: name_servers.into(),
            host_networks,
            buffers: stream::BufferPool::default(),
            scratch: vec![0; 1 << 16].into(),
            ssh_port,
            max_flows: affordable.min(MAX_FLOWS) as usize,
            filter: Filter::new(HostRules::closed(), Vec::new()).into(),
            flows: RefCell::default(),
            counters: Cell::default(),
            refusals: RefCell::default(),
        }
    }

    pub fn receive(self: &Rc<Self>, frame: &[u8]) {
        self.count(|counters| counters.frames += 1);
        let Some(frame) = parse::parse(frame) else {
            return self.count(|counters| counters.refused += 1);
        };
        if services::answer(&frame, &mut self.output.queue()) {
            return;
        }
        match frame {
            Frame::Fragment(to) => self.refuse(to, Cause::Fragment),
            Frame::Packet(packet) if !is_guest_address(packet.source.ip()) => {
                self.refuse(packet.endpoint(), Cause::ForgedSource);
            }
            Frame::Packet(packet) => self.forward(&packet),
            _ => {}
        }
    }

    pub fn set_rules(&self, rules: HostRules) {
        let on_link = self.filter.borrow().on_link.clone();
        self.enforce(Filter::new(rules, on_link));
    }

    /// Takes up any change of the host's networks.
    pub fn follow_host(&self) {
        if let Some(on_link) = self.host_networks.read_if_changed() {
            let rules = self.filter.borrow().rules.clone();
            self.enforce(Filter::new(rules, on_link));
        }
    }

    pub fn status(&self) -> Status {
        self.follow_host();
        let filter = self.filter.borrow();
        Status {
            rules: filter.rules.clone(),
            on_link: filter.on_link.clone(),
            name_servers: Vec::from_iter(self.name_servers.borrow().iter().map(SocketAddr::ip)),
            ssh_port: self.ssh_port,
            flows: self.flows.borrow().len(),
            counters: self.counters.get(),
            refusals: self.refusals.borrow().list(),
        }
    }

    pub fn has_flow(&self, key: &FlowKey) -> bool {
        self.flows.borrow().contains_key(key)
    }

    /// Adds a flow, which lasts until `relay` returns or a new policy forbids it.
    pub fn add_flow(
        self: &Rc<Self>,
        key: FlowKey,
        receiver: Receiver,
        relay: impl Future<Output = ()> + 'static,
    ) {
        let gateway = self.clone();
        let task = tokio::task::spawn_local(async move {
            relay.await;
            gateway.flows.borrow_mut().remove(&key);
        });
        let task = task.abort_handle();
        self.flows.borrow_mut().insert(key, Flow { receiver, task });
    }

    /// Every flow in the table is allowed by the present policy, so its packets need no decision.
    fn forward(self: &Rc<Self>, packet: &Packet) {
        let key = FlowKey {
            guest: packet.source,
            remote: packet.endpoint(),
            query: 0,
        };
        match self.flows.borrow().get(&key).map(|flow| &flow.receiver) {
            Some(Receiver::Stream(stream)) => return stream.receive(self, packet),
            Some(Receiver::Datagram(association)) => return association.send(packet),
            Some(Receiver::Query) | None => {}
        }
        // The host may have joined a network since the task that watches for that last ran.
        self.follow_host();
        let decision = self.filter.borrow().decide(key.remote);
        match decision {
            Decision::Drop => self.refuse(key.remote, Cause::Dropped),
            Decision::Reject => {
                self.refuse(key.remote, Cause::Rejected);
                self.report_prohibited(packet);
            }
            Decision::Dial(_) if packet.protocol == Protocol::Tcp && !packet.is_syn() => {
                self.output.send(build::reset(packet));
            }
            Decision::Dial(_) if self.flows.borrow().len() >= self.max_flows => {
                self.refuse(key.remote, Cause::OverLimit);
                self.report_prohibited(packet);
            }
            Decision::Dial(route) => self.dial(key, route, packet),
        }
    }

    fn dial(self: &Rc<Self>, key: FlowKey, route: Route, packet: &Packet) {
        self.count(|counters| counters.dialled += 1);
        match (packet.protocol, route) {
            (Protocol::Tcp, Route::Direct(to)) => stream::dial(self, key, vec![to], packet),
            (Protocol::Tcp, Route::NameServers) => {
                stream::dial(self, key, self.name_servers.borrow().clone(), packet);
            }
            (_, Route::Direct(to)) => datagram::dial(self, key, to, packet),
            (_, Route::NameServers) => dns::forward(self, key, packet),
        }
    }

    /// The guest is not told of a flow that is cut. Its later packets are refused like any others.
    fn enforce(&self, filter: Filter) {
        let mut flows = self.flows.borrow_mut();
        let before = flows.len();
        flows.retain(|key, flow| {
            let is_inward = matches!(&flow.receiver, Receiver::Stream(own) if own.is_inward());
            is_inward || matches!(filter.decide(key.remote), Decision::Dial(_))
        });
        self.count(|counters| counters.cut += (before - flows.len()) as u64);
        self.filter.replace(filter);
    }

    fn report_prohibited(&self, packet: &Packet) {
        let error = Quote::of(packet).unreachable(Unreachable::Prohibited);
        self.output.send(Some(error));
    }

    fn refuse(&self, to: Endpoint, cause: Cause) {
        self.count(|counters| counters.refused += 1);
        self.refusals.borrow_mut().count(to, cause);
    }

    fn count(&self, change: impl FnOnce(&mut Counters)) {
        let mut counters = self.counters.get();
        change(&mut counters);
        self.counters.set(counters);
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl FlowKey {
    pub fn remote_address(&self) -> SocketAddr {
        (self.remote.address, self.remote.port).into()
    }
}

/// What to tell the guest when the host could not reach its destination.
pub fn unreachable_because(error: &std::io::Error) -> Unreachable {
    match error.kind() {
        std::io::ErrorKind::ConnectionRefused => Unreachable::Port,
        std::io::ErrorKind::HostUnreachable | std::io::ErrorKind::TimedOut => Unreachable::Host,
        std::io::ErrorKind::PermissionDenied => Unreachable::Prohibited,
        _ => Unreachable::Network,
    }
}
