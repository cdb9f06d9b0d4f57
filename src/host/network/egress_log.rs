//! Gathers what the egress proxy and the two firewalls have counted.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::Timestamp;

use super::host_firewall::HostLayer;
use super::proxy::log::{self, Record, Subject};
use crate::host::instance::Instance;
use crate::policy::names::EgressRule;
use crate::policy::{Endpoint, guest_tables};
use crate::protocol::control::ListRuleset;

impl Instance {
    /// The proxy's records outlast the VM.
    pub fn proxy_records(&self) -> Result<Vec<Record>> {
        log::read(&self.config.state_dir())
    }

    /// The machine must be running.
    pub fn host_firewall_records(&self) -> Result<Vec<Record>> {
        let HostLayer::Running(firewall) = self.backend.host_firewall()? else {
            return Ok(Vec::new());
        };
        // The process counts each cause apart.
        let mut totals = BTreeMap::<Endpoint, (u64, u64)>::new();
        for refusal in firewall.status()?.refusals {
            let (packets, last) = totals.entry(refusal.to).or_default();
            (*packets, *last) = (*packets + refusal.packets, refusal.last.max(*last));
        }
        let totals = totals.into_iter();
        totals
            .map(|(to, (packets, last))| record(to, EgressRule::HostFirewall, packets, last))
            .collect()
    }

    /// The machine must be running. Guest root can forge these records.
    pub fn guest_firewall_records(&self) -> Result<Vec<Record>> {
        let ruleset = serde_json::from_str(&self.ask(ListRuleset)?)?;
        let now = Timestamp::now().as_second().unsigned_abs();
        let dropped = guest_tables::dropped(&ruleset).into_iter();
        dropped
            .map(|own| {
                let last = now.saturating_sub(own.seconds_ago);
                record(own.to, EgressRule::GuestFirewall, own.packets, last)
            })
            .collect()
    }
}

fn record(to: Endpoint, rule: EgressRule, packets: u64, last: u64) -> Result<Record> {
    Ok(Record {
        subject: Subject {
            host: to.address.to_string(),
            port: to.port,
            protocol: to.protocol,
            rule,
        },
        detail: None,
        count: packets,
        last: Timestamp::from_second(last.try_into()?)?,
    })
}
