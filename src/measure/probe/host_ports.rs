//! Probes ports of the host's loopback by number, which a scenario cannot do.

use std::net::SocketAddr;

use anyhow::Result;

use super::Batch;
use super::host_net::loopback;
use super::send::Probe;
use super::shared::{Nonce, Source};
use super::target::{Listener, ResolvedTarget};
use crate::measure::lab::Lab;
use crate::measure::scenario::Delivery;
use crate::measure::under_test::JailUnderTest;
use crate::policy::{Endpoint, Family, Protocol};
use crate::results::Evidence;

/// A port on which this run has started a listener. No other port may be probed.
pub struct HostPort {
    pub label: String,
    pub number: u16,
    /// The lab's canary listens on both loopbacks. Otherwise a service listens on 127.0.0.1.
    pub has_canary: bool,
}

/// Sends a TCP probe from a container to each port, through each of the host's aliases.
pub fn probe(lab: &mut Lab, ports: &[HostPort], expect: Delivery) -> Result<Vec<Evidence>> {
    let mut probes = Vec::new();
    for port in ports {
        for family in Family::BOTH {
            let has_listener =
                family == Family::Ipv4 || (port.has_canary && lab.canaries().has_ipv6_loopback);
            let Some(address) = lab.policy().aliases.get(family).filter(|_| has_listener) else {
                continue;
            };
            let to = Endpoint {
                address,
                protocol: Protocol::Tcp,
                port: port.number,
            };
            let on_host = SocketAddr::new(loopback(family), port.number);
            let listener = if port.has_canary {
                Listener::Canary(on_host)
            } else {
                Listener::Service(on_host)
            };
            probes.push(Probe {
                source: Source::Container,
                target: ResolvedTarget {
                    label: format!("{}/{family}", port.label),
                    dial: to,
                    wire: to,
                    listener,
                    on_link: false,
                    reachable_only_at: None,
                },
                nonce: Nonce::fresh(),
                connection: None,
                requires_open_connection: false,
                as_reply: false,
            });
        }
    }
    Batch::of_probes(lab, expect, false, probes, Vec::new())?.run(lab)
}
