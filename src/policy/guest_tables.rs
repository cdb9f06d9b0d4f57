//! Lever's two nftables tables in the guest. Neither of them allows or blocks anything.
//!
//! One leads DNS queries and connections for synthetic addresses to the guest's resolver. The other
//! counts what the guest's firewall drops.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use ipnet::Ipv4Net;
use serde_json::Value;

use super::egress::v4;
use super::{Endpoint, Protocol, Ruleset};

/// The addresses that the guest's resolver gives out. They are reserved, and never leave the guest.
pub const SYNTHETIC: Ipv4Net = v4([198, 18, 64, 0], 18);
/// Where the guest's programs send DNS queries: the address of systemd-resolved.
pub const STUB_RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);
pub const RESOLVER_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 153);
pub const RESOLVER_DNS: SocketAddrV4 = SocketAddrV4::new(RESOLVER_ADDRESS, 15_353);
pub const RESOLVER_RELAY: SocketAddrV4 = SocketAddrV4::new(RESOLVER_ADDRESS, 15_354);

pub const NAMES_TABLE: &str = "lever_names";
const NAMES_RULES: usize = 3;
pub const DROPS_TABLE: &str = "lever_drops";
const DROPS_RULES: usize = 10;
/// The most destinations that are counted for each family, and as many again for ping.
const MAX_DROPS: usize = 256;
const DROP_KEPT_SECONDS: u64 = 24 * 3600;

/// Packets to one destination that the guest's firewall has stopped.
#[derive(Debug, PartialEq, Eq)]
pub struct Dropped {
    pub to: Endpoint,
    pub packets: u64,
    pub seconds_ago: u64,
}

/// `addresses` are the listed addresses, which lead to the resolver like the synthetic ones.
pub fn names_table(addresses: &[Ipv4Addr]) -> String {
    let listed = String::from_iter(addresses.iter().map(|address| format!(", {address}")));
    let redirects = [
        format!("ip daddr {STUB_RESOLVER} udp dport 53 dnat to {RESOLVER_DNS}"),
        format!("ip daddr {STUB_RESOLVER} tcp dport 53 dnat to {RESOLVER_DNS}"),
        format!("ip daddr {{ {SYNTHETIC}{listed} }} ip protocol tcp dnat to {RESOLVER_RELAY}"),
    ];
    let chain = format!(
        "chain output {{\ntype nat hook output priority -100\n{}\n}}\n",
        redirects.join("\n")
    );
    replace_table("ip", NAMES_TABLE, &chain)
}

/// A flow's first packet adds its destination before the filter, and removes it after the filter.
/// So only the destinations that the filter stops stay in the sets.
pub fn drops_table() -> String {
    let skip = "oif lo return\nct state != new return\n";
    let mut before = format!("type filter hook output priority -5\n{skip}");
    let mut after = "type filter hook postrouting priority 0\n".to_owned();
    let mut sets = String::new();
    for (ip, icmp) in [("ip", "icmp"), ("ip6", "icmpv6")] {
        let flow = format!("{ip} daddr . meta l4proto . th dport");
        for (set, test, key) in [
            (ip, "meta l4proto { tcp, udp }".to_owned(), flow),
            (
                icmp,
                format!("{icmp} type echo-request"),
                format!("{ip} daddr"),
            ),
        ] {
            sets += &format!(
                "set to_{set} {{ typeof {key}; size {MAX_DROPS}; flags dynamic, timeout; \
                 timeout {DROP_KEPT_SECONDS}s; }}\n"
            );
            before += &format!("{test} update @to_{set} {{ {key} counter }}\n");
            after += &format!("ct state new {test} delete @to_{set} {{ {key} }}\n");
        }
    }
    let body = format!("{sets}chain before {{\n{before}}}\nchain after {{\n{after}}}\n");
    replace_table("inet", DROPS_TABLE, &body)
}

impl Ruleset {
    pub fn has_names_table(&self) -> bool {
        self.table(NAMES_TABLE).count() == NAMES_RULES
    }

    pub fn has_drops_table(&self) -> bool {
        self.table(DROPS_TABLE).count() == DROPS_RULES
    }
}

/// Reads the counts from `nft -j list ruleset`. Guest root can forge them.
pub fn dropped(ruleset: &Value) -> Vec<Dropped> {
    let items = ruleset["nftables"].as_array().into_iter().flatten();
    let sets = items.map(|item| &item["set"]);
    let own = sets.filter(|set| set["table"] == DROPS_TABLE);
    let elements = own.filter_map(|set| set["elem"].as_array()).flatten();
    let dropped = elements.filter_map(|element| read_element(&element["elem"]));
    dropped.take(4 * MAX_DROPS).collect()
}

fn read_element(element: &Value) -> Option<Dropped> {
    let address = |value: &Value| value.as_str()?.parse::<IpAddr>().ok();
    let to = match element["val"]["concat"].as_array().map(Vec::as_slice) {
        Some([to, protocol, port]) => Endpoint {
            address: address(to)?,
            // Without /etc/protocols, nft prints numbers.
            protocol: if *protocol == "tcp" || *protocol == 6 {
                Protocol::Tcp
            } else {
                Protocol::Udp
            },
            port: port.as_u64()?.try_into().ok()?,
        },
        _ => Endpoint {
            address: address(&element["val"])?,
            protocol: Protocol::Icmp,
            port: 0,
        },
    };
    Some(Dropped {
        to,
        packets: element["counter"]["packets"].as_u64()?,
        seconds_ago: DROP_KEPT_SECONDS.saturating_sub(element["expires"].as_u64()?),
    })
}

/// Adding a table first keeps its deletion from failing if it is absent.
fn replace_table(family: &str, name: &str, body: &str) -> String {
    let table = format!("table {family} {name}");
    format!("add {table}\ndelete {table}\n{table} {{\n{body}}}\n")
}
