//! The rules on this machine's real iptables, each test in a network namespace of its own.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use super::tests::policy;
use super::*;
use crate::config::Posture::{self, Closed, Open};
use crate::process::Cmd;
use crate::text::shell_word;

/// Demands the script's last line, since bash also exits 0 when a command has consumed the rest of its input.
fn in_namespace(script: &str) -> String {
    let unshare = Cmd::new("unshare").args(["--map-root-user", "--net", "bash", "-es"]);
    let printed = unshare.input(format!("{script}\necho finished\n")).run(Duration::from_secs(300));
    let printed = printed.expect("this needs iptables, nftables, iproute2 and user namespaces");
    printed.strip_suffix("finished\n").expect("the script did not run to its end").to_owned()
}

fn load(family: Family, text: &str) -> String {
    format!("printf '%s\\n' {} | {}-restore --noflush\n", shell_word(text), family.iptables())
}

fn commit(policy: &Policy) -> String {
    Family::BOTH.map(|family| load(family, &restore_text(&policy.rules(family), &[]))).concat()
}

/// The listing after each edit, which is made to a fresh commit.
fn listings_after(policy: &Policy, edits: &[String]) -> Vec<Listing> {
    let round = |edit| format!("nft flush ruleset\n{}{edit}\n{LISTING_SCRIPT}echo ===\n", commit(policy));
    let printed = in_namespace(&String::from_iter(edits.iter().map(round)));
    let listings: Vec<_> =
        printed.split_terminator("===\n").map(|text| Listing::parse(text).unwrap()).collect();
    assert_eq!(listings.len(), edits.len());
    listings
}

#[test]
fn a_commit_reads_back_without_drift_and_names_its_aliases() {
    for policy in [Open, Closed].map(policy) {
        let [listing] = &listings_after(&policy, &[String::new()])[..] else { unreachable!() };
        assert_eq!(diff(&policy, listing), "");
        assert_eq!(listing.aliases(), Some(policy.aliases));
        assert_eq!(listing.is_closed(Family::Ipv4), policy.posture == Closed);
    }
}

#[test]
fn each_kind_of_drift_is_named() {
    use DriftKind::*;
    let replace = |rules: Vec<Rule>| load(Family::Ipv4, &restore_text(&rules, &[1]));
    let other = |change: fn(&mut Policy)| {
        let mut other = policy(Closed);
        change(&mut other);
        replace(other.rules(Family::Ipv4))
    };
    let cases: Vec<(String, &[DriftKind])> = vec![
        ("iptables -I LEVER_EGRESS -d 10.1.1.1 -j ACCEPT".into(), &[RuleAdded]),
        ("iptables -D LEVER_EGRESS -d 10.0.0.0/8 -j DROP".into(), &[RuleRemoved]),
        ("iptables -R LEVER_EGRESS 1 -j ACCEPT".into(), &[RuleChanged]),
        ("iptables -D LEVER_EGRESS -j DROP; iptables -I LEVER_EGRESS -j DROP".into(), &[RulesReordered]),
        (
            "nft insert rule ip filter LEVER_EGRESS ip daddr '{ 10.1.1.1, 10.1.1.3 }' accept".into(),
            &[HiddenRule],
        ),
        (other(|policy| policy.ports.push(22)), &[OtherPorts]),
        (other(|policy| policy.aliases.v4 = [10, 9, 9, 9].into()), &[OtherAlias]),
        (other(|policy| policy.posture = Open), &[OtherPosture, HalfApplied]),
        (replace(guard(Family::Ipv4)), &[Guard, HalfApplied]),
        ("nft delete table ip filter".into(), &[ChainMissing, JumpMissing, HalfApplied]),
        ("iptables -F OUTPUT".into(), &[JumpMissing]),
        ("iptables -A OUTPUT -j LEVER_EGRESS".into(), &[JumpDoubled]),
        ("iptables -I OUTPUT -j ACCEPT".into(), &[JumpNotFirst]),
        ("iptables -R OUTPUT 1 -p udp -j LEVER_EGRESS".into(), &[JumpNotFirst]),
        ("nft add table ip filter '{ flags dormant; }'".into(), &[TableInactive]),
        ("iptables -A OUTPUT -j ACCEPT".into(), &[]),
    ];
    let (edits, kinds): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    let (policy, mut diffs) = (policy(Closed), String::new());
    for ((listing, kinds), edit) in listings_after(&policy, &edits).iter().zip(kinds).zip(&edits) {
        let expected = Vec::from_iter(kinds.iter().map(|&kind| Drift { family: Family::Ipv4, kind }));
        assert_eq!(drift(&policy, listing), expected, "{edit}");
        if matches!(kinds, [RuleAdded | RuleChanged | OtherPorts | JumpDoubled | JumpNotFirst]) {
            diffs += &diff(&policy, listing);
        }
    }
    insta::with_settings!({snapshot_path => "../../golden/rulesets", prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!("diffs", diffs);
    });
}

#[test]
fn any_single_edit_to_a_listing_is_drift() {
    let mut random = fastrand::Rng::with_seed(1);
    for policy in [Open, Closed].map(policy) {
        let text = in_namespace(&(commit(&policy) + LISTING_SCRIPT));
        let lines: Vec<_> = text.lines().map(str::to_owned).collect();
        let rules: Vec<_> = (0..lines.len()).filter(|&at| lines[at].starts_with("-A ")).collect();
        let is_drift = |lines: &[String]| {
            !drift(&policy, &Listing::parse(&(lines.join("\n") + "\n")).unwrap()).is_empty()
        };
        assert!(!is_drift(&lines));
        for (&at, edit) in rules.iter().flat_map(|at| (0..5).map(move |edit| (at, edit))) {
            let (mut edited, other) = (lines.clone(), random.choice(&rules).copied().unwrap());
            let column = random.usize(..lines[at].len());
            match edit {
                0 => drop(edited.remove(at)),
                1 => edited.insert(at, lines[other].clone()),
                2 => edited.swap(at, other),
                3 => drop(edited[at].remove(column)),
                _ => edited[at].replace_range(column..=column, &random.alphanumeric().to_string()),
            }
            assert!(edited == lines || is_drift(&edited), "edit {edit} of: {}", lines[at]);
        }
    }
}

#[test]
fn any_single_edit_in_the_kernel_is_drift() {
    let mut random = fastrand::Rng::with_seed(2);
    let policy = policy(Open);
    let edit = |_| {
        let family = random.choice(Family::BOTH).unwrap();
        let (tool, at) = (family.iptables(), random.usize(1..=policy.rules(family).len()));
        let native = random
            .choice(["meta skuid 1000", "meta mark 1", "tcp dport '{ 1, 3 }'", "ct state new", ""])
            .unwrap();
        let handle = format!(
            "$(nft -a list chain {} filter {CHAIN} | sed -n '{}s/.*handle //p')",
            family.nft(),
            at + 2
        );
        match random.u8(..5) {
            0 => format!("{tool} -D {CHAIN} {at}"),
            1 => format!("{tool} -I {CHAIN} {at} -p udp -j RETURN"),
            2 => format!("{tool} -R {CHAIN} {at} -p tcp -j ACCEPT"),
            3 => format!("nft insert rule {} filter {CHAIN} handle {handle} {native} accept", family.nft()),
            _ => format!("nft replace rule {} filter {CHAIN} handle {handle} {native} accept", family.nft()),
        }
    };
    let edits: Vec<_> = (0..40).map(edit).collect();
    for (listing, edit) in listings_after(&policy, &edits).iter().zip(&edits) {
        assert!(!drift(&policy, listing).is_empty(), "{edit}");
    }
}

#[test]
fn a_rule_that_looks_the_same_to_iptables_but_matches_less_is_drift() {
    let handle = "$(nft -a list chain ip filter LEVER_EGRESS | sed -n 's/.*10.0.0.0.8 .*handle //p')";
    let edit = |extra| {
        format!("nft replace rule ip filter {CHAIN} handle {handle} ip daddr 10.0.0.0/8 {extra} counter drop")
    };
    let edits =
        ["meta skuid 0", "tcp dport '{ 1, 3 }'", "limit rate 1/hour", "ct mark 1", "meta l4proto != udp"]
            .map(edit);
    for (listing, edit) in listings_after(&policy(Open), &edits).iter().zip(&edits) {
        assert!(!drift(&policy(Open), listing).is_empty(), "{edit}");
    }
}

/// Addresses at and beside the edges of every rule, and anywhere.
fn endpoints(policy: &Policy, random: &mut fastrand::Rng) -> Vec<Endpoint> {
    let number = |address| match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    };
    let mut addresses = Vec::new();
    for family in Family::BOTH {
        let address = |number: u128| match family {
            Family::Ipv4 => IpAddr::from(Ipv4Addr::from_bits(number as u32)),
            Family::Ipv6 => Ipv6Addr::from_bits(number).into(),
        };
        for range in policy.rules(family).iter().filter_map(|rule| rule.to) {
            let (first, last) = (number(range.network()), number(range.broadcast()));
            let inside = random.u128(first..=last);
            addresses.extend([first.wrapping_sub(1), first, inside, last, last.wrapping_add(1)].map(address));
        }
        addresses.extend((0..40).map(|_| address(random.u128(..))));
    }
    let sendable = |address: &IpAddr| {
        let special = address.is_loopback() || address.is_unspecified() || address.to_canonical() != *address;
        !special && !crate::probing::is_link_scoped(*address)
    };
    let mut endpoints = std::collections::BTreeSet::new();
    for (address, protocol) in
        addresses.into_iter().filter(sendable).flat_map(|to| [(to, Protocol::Tcp), (to, Protocol::Udp)])
    {
        let port = [53, 5432, 8443, 8444, random.u16(1..)][random.usize(..5)];
        endpoints.insert(Endpoint { address, protocol, port });
    }
    endpoints.into_iter().collect()
}

/// Counts each endpoint's packets before the filter and after it. All routes end in a pair of links with nothing behind them.
fn passes_in_the_kernel(policy: &Policy, endpoints: &[Endpoint]) -> Vec<bool> {
    let mut script =
        "ip link set lo up; ip link add out type veth peer name end; ip link set out up; ip link set end up
ip address add 192.0.2.1/30 dev out; ip address add 2001:db8:ffff::1/126 dev out nodad
ip route add default via 192.0.2.2; ip route add default via 2001:db8:ffff::2\n"
            .to_owned();
    script += &(commit(policy) + "nft add table inet count\n");
    for (chain, priority) in [("before", -1), ("after", 10)] {
        writeln!(
            script,
            "nft 'add chain inet count {chain} {{ type filter hook output priority {priority}; }}'"
        )
        .unwrap();
        let rule = |Endpoint { address, protocol, port }: &Endpoint| {
            format!(
                "add rule inet count {chain} {} daddr {address} {protocol} dport {port} counter;",
                Family::of(*address).nft()
            )
        };
        // In a user namespace, a transaction must fit the default socket buffer.
        for some in endpoints.chunks(50) {
            writeln!(script, "nft '{}'", String::from_iter(some.iter().map(rule))).unwrap();
        }
    }
    for Endpoint { address, protocol, port } in endpoints {
        writeln!(
            script,
            "timeout 2 bash -c 'echo >/dev/{protocol}/{address}/{port}' </dev/null 2>/dev/null &"
        )
        .unwrap();
    }
    let counted = Ruleset::parse(&in_namespace(&(script + "wait\nnft -j list ruleset\n"))).unwrap();
    let counts: Vec<_> = counted.table("count").map(|rule| rule.packets).collect();
    let (before, after) = counts.split_at(endpoints.len());
    assert!(before.iter().all(|&packets| packets > 0), "not every probe was sent");
    after.iter().map(|&packets| packets > 0).collect()
}

#[test]
fn the_model_agrees_with_iptables() {
    let mut random = fastrand::Rng::with_seed(3);
    for posture in [Posture::Open, Posture::Closed] {
        let policy = policy(posture);
        let mut endpoints = endpoints(&policy, &mut random);
        endpoints.extend(policy.aliases.all().map(|address| Endpoint {
            address,
            protocol: Protocol::Tcp,
            port: 8443,
        }));
        let passes = passes_in_the_kernel(&policy, &endpoints);
        assert!(passes.contains(&true) && passes.contains(&false));
        for (&to, passes) in endpoints.iter().zip(passes) {
            assert_eq!(
                policy.decide(to).is_none_or(|rule| rule.target == Target::Accept),
                passes,
                "{posture} {to:?}"
            );
        }
    }
}
