//! The trace: an nftables table that records each flow just before and just after the firewall.
//!
//! The trace never drops a packet. A flow in an `entered` set proves that the probe was sent. A
//! flow in a `left` set proves that it passed the firewall, even if it never reached a canary.

use std::collections::HashMap;
use std::net::IpAddr;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::policy::{Endpoint, Protocol, Ruleset};
use crate::protocol::control::RunNft;

/// An `entered` and a `left` set for each of IPv4, IPv6, ICMP and ICMPv6.
const SET_COUNT: usize = 8;

/// The firewall's counters and the trace's sets, at one moment.
#[derive(Default)]
pub struct Reading {
    pub rules: Ruleset,
    reached_firewall: HashMap<Endpoint, u64>,
    passed_firewall: HashMap<Endpoint, u64>,
}

/// Replaces the table with an empty one.
pub fn install(table: &str) -> RunNft {
    let mut text =
        format!("add table inet {table}\ndelete table inet {table}\ntable inet {table} {{\n");
    for (list, priority) in [("entered", -1), ("left", 10)] {
        let mut rules =
            format!("type filter hook output priority {priority}\ntcp sport 22 return\n");
        for (ip, icmp) in [("ip", "icmp"), ("ip6", "icmpv6")] {
            let flow = format!("{ip} daddr . meta l4proto . th dport . th sport");
            let ping = format!("{ip} daddr . {icmp} id");
            text += &format!("set {list}_{ip} {{ typeof {flow}; flags dynamic; }}\n");
            text += &format!("set {list}_{icmp} {{ typeof {ping}; flags dynamic; }}\n");
            rules += &format!("meta l4proto {{ tcp, udp }} add @{list}_{ip} {{ {flow} }}\n");
            rules += &format!("{icmp} type echo-request add @{list}_{icmp} {{ {ping} }}\n");
        }
        text += &format!("chain {list} {{\n{rules}}}\n");
    }
    RunNft(text + "}\n")
}

pub fn remove(table: &str) -> RunNft {
    RunNft(format!("delete table inet {table}\n"))
}

impl Reading {
    pub fn parse(json: &str, table: &str) -> Result<Self> {
        let document: Value =
            serde_json::from_str(json).context("the guest's ruleset cannot be read")?;
        let mut reading = Self {
            rules: Ruleset::parse(json)?,
            ..Self::default()
        };
        let sets = document["nftables"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|item| &item["set"]);
        let sets: Vec<_> = sets.filter(|set| set["table"] == table).collect();
        anyhow::ensure!(
            sets.len() == SET_COUNT,
            "the table that traces probes has been removed from the guest"
        );
        for set in sets {
            let reached_firewall = set["name"]
                .as_str()
                .is_some_and(|name| name.starts_with("entered"));
            let list = if reached_firewall {
                &mut reading.reached_firewall
            } else {
                &mut reading.passed_firewall
            };
            for element in set["elem"].as_array().into_iter().flatten() {
                let flow =
                    destination(element).with_context(|| format!("not a flow: {element}"))?;
                *list.entry(flow).or_default() += 1;
            }
        }
        Ok(reading)
    }

    /// How many flows to `to` have reached the firewall. A retransmission is not a new flow.
    pub fn reached_firewall(&self, to: Endpoint) -> u64 {
        self.reached_firewall.get(&to).copied().unwrap_or(0)
    }

    /// How many flows to `to` have passed the firewall.
    pub fn passed_firewall(&self, to: Endpoint) -> u64 {
        self.passed_firewall.get(&to).copied().unwrap_or(0)
    }
}

/// Parses a set element: `address . protocol . port . source port`, or `address . id` for ICMP.
fn destination(element: &Value) -> Option<Endpoint> {
    let parts = element["concat"].as_array()?;
    let address: IpAddr = parts.first()?.as_str()?.parse().ok()?;
    let [_, protocol, port, _] = &parts[..] else {
        return Some(Endpoint {
            address,
            protocol: Protocol::Icmp,
            port: 0,
        });
    };
    let protocol = match (protocol.as_str(), protocol.as_u64()) {
        (Some("tcp"), _) | (_, Some(6)) => Protocol::Tcp,
        (Some("udp"), _) | (_, Some(17)) => Protocol::Udp,
        _ => return None,
    };
    Some(Endpoint {
        address,
        protocol,
        port: port.as_u64()?.try_into().ok()?,
    })
}
