use std::net::IpAddr;

use super::*;
use crate::policy::Posture;

pub fn policy(posture: Posture) -> Policy {
    let resolver = |protocol| Endpoint {
        address: [10, 0, 2, 3].into(),
        protocol,
        port: 53,
    };
    Policy {
        posture,
        aliases: Aliases {
            v4: [10, 0, 2, 2].into(),
            v6: "fec0::2".parse().ok(),
        },
        ports: vec![8443, 5432],
        resolvers: vec![resolver(Protocol::Udp), resolver(Protocol::Tcp)],
        denied: Vec::new(),
        on_link: ["192.168.1.0/24", "203.0.113.0/25", "2001:db8:77::/64"]
            .map(|range| range.parse().unwrap())
            .into(),
    }
}

fn snapshot(name: &str, rules: impl Fn(Family) -> Vec<Rule>) {
    let text = Family::BOTH
        .map(|family| format!("# {family}\n{}", restore_text(&rules(family), &[])))
        .join("\n");
    insta::with_settings!({snapshot_path => "../../golden/rulesets", prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!(name, text);
    });
}

#[test]
fn the_rulesets_are_as_recorded() {
    snapshot("open", |family| policy(Posture::Open).rules(family));
    snapshot("closed", |family| policy(Posture::Closed).rules(family));
    snapshot("guard", boot_guard);
}

#[test]
fn each_destination_gets_its_verdict() {
    use RuleAction::{Accept, Drop, Reject};
    let cases = [
        ("10.0.2.2", 8443, Some(Accept), Accept),
        ("fec0::2", 5432, Some(Accept), Accept),
        ("10.0.2.2", 8444, Some(Drop), Drop),
        ("10.0.2.3", 53, Some(Accept), Drop),
        ("169.254.169.254", 80, Some(Reject), Reject),
        ("169.254.169.253", 80, Some(Drop), Drop),
        ("203.0.113.127", 80, Some(Drop), Drop),
        ("203.0.113.128", 80, None, Drop),
        ("2001:db8:77::9", 80, Some(Drop), Drop),
        ("64:ff9b::203.0.113.9", 80, Some(Drop), Drop),
        ("64:ff9b::198.51.100.7", 80, None, Drop),
        ("127.0.0.1", 80, Some(Drop), Drop),
        ("::1", 80, Some(Drop), Drop),
        ("0.250.250.254", 80, Some(Drop), Drop),
        ("198.19.0.1", 80, Some(Drop), Drop),
        ("168.63.129.16", 80, Some(Drop), Drop),
        ("168.63.129.17", 80, None, Drop),
        ("64:ff9b::168.63.129.16", 80, Some(Drop), Drop),
        ("192.0.0.192", 80, Some(Drop), Drop),
        ("192.0.1.0", 80, None, Drop),
        ("240.0.0.1", 80, Some(Drop), Drop),
        ("255.255.255.255", 80, Some(Drop), Drop),
    ];
    for (address, port, open, closed) in cases {
        let to = Endpoint {
            address: address.parse::<IpAddr>().unwrap(),
            protocol: Protocol::Tcp,
            port,
        };
        let verdict = |posture| policy(posture).decide(to).map(|rule| rule.target);
        assert_eq!(
            (verdict(Posture::Open), verdict(Posture::Closed)),
            (open, Some(closed)),
            "{address}"
        );
    }
}

#[test]
fn the_metadata_address_is_the_only_reject() {
    for posture in [Posture::Open, Posture::Closed] {
        let rules = Family::BOTH
            .map(|family| policy(posture).rules(family))
            .concat();
        assert_eq!(
            rules
                .iter()
                .filter(|rule| rule.target == RuleAction::Reject)
                .count(),
            1
        );
    }
}

#[test]
fn a_resolver_in_a_dropped_range_is_reached_on_its_port_alone() {
    for address in ["168.63.129.16", "192.0.0.1"] {
        let resolver = Endpoint {
            address: address.parse().unwrap(),
            protocol: Protocol::Udp,
            port: 53,
        };
        let policy = Policy {
            resolvers: vec![resolver],
            ..policy(Posture::Open)
        };
        let verdict = |port| {
            policy
                .decide(Endpoint { port, ..resolver })
                .map(|rule| rule.target)
        };
        assert_eq!(
            [53, 80].map(verdict),
            [Some(RuleAction::Accept), Some(RuleAction::Drop)],
            "{address}"
        );
    }
}
