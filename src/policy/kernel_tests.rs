//! The rules on this machine's real iptables, each test in a network namespace of its own.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use super::tests::policy;
use super::*;
use crate::policy::Posture;
use crate::policy::Posture::{Closed, Open};
use crate::util::process::Cmd;
use crate::util::text::shell_word;

const LIST: &str = "
iptables -S LEVER_EGRESS 2>/dev/null || true; echo ---
ip6tables -S LEVER_EGRESS 2>/dev/null || true; echo ---
nft -j list ruleset
";

/// Reads what [`LIST`] printed.
fn parse(text: &str) -> Listing {
    let mut parts = text.split("---\n").map(str::to_owned);
    let [ipv4, ipv6, nft] = [(); 3].map(|()| parts.next().unwrap());
    Listing::parse(&RawListing { ipv4, ipv6, nft }).unwrap()
}

/// Demands the script's last line, since bash also exits 0 when a command has consumed the rest of its input.
fn in_namespace(script: &str) -> String {
    let as_root = (!nix::unistd::geteuid().is_root()).then_some("--map-root-user");
    let unshare = Cmd::system("unshare")
        .args(as_root)
        .args(["--net", "bash", "-es"]);
    let printed = unshare
        .input(format!("{script}\necho finished\n"))
        .run(Duration::from_secs(300));
    let printed = printed.expect("this needs iptables, nftables, iproute2 and user namespaces");
    printed
        .strip_suffix("finished\n")
        .expect("the script did not run to its end")
        .to_owned()
}

fn load(family: Family, text: &str) -> String {
    format!(
        "printf '%s\\n' {} | {}-restore --noflush\n",
        shell_word(text),
        family.iptables()
    )
}

fn commit(policy: &Policy) -> String {
    Family::BOTH
        .map(|family| load(family, &restore_text(&policy.rules(family), &[])))
        .concat()
}

/// The listing after each edit, which is made to a fresh commit.
fn listings_after(policy: &Policy, edits: &[String]) -> Vec<Listing> {
    let round = |edit| {
        format!(
            "nft flush ruleset\n{}{edit}\n{LIST}echo ===\n",
            commit(policy)
        )
    };
    let printed = in_namespace(&String::from_iter(edits.iter().map(round)));
    let listings: Vec<_> = printed.split_terminator("===\n").map(parse).collect();
    assert_eq!(listings.len(), edits.len());
    listings
}

#[test]
fn a_commit_reads_back_without_drift_and_names_its_aliases() {
    for policy in [Open, Closed].map(policy) {
        let [listing] = &listings_after(&policy, &[String::new()])[..] else {
            unreachable!()
        };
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
        (
            "iptables -I LEVER_EGRESS -d 10.1.1.1 -j ACCEPT".into(),
            &[RuleAdded],
        ),
        (
            "iptables -D LEVER_EGRESS -d 10.0.0.0/8 -j DROP".into(),
            &[RuleRemoved],
        ),
        (
            "iptables -R LEVER_EGRESS 1 -j ACCEPT".into(),
            &[RuleChanged],
        ),
        (
            "iptables -D LEVER_EGRESS -j DROP; iptables -I LEVER_EGRESS -j DROP".into(),
            &[RulesReordered],
        ),
        (
            "nft insert rule ip filter LEVER_EGRESS ip daddr '{ 10.1.1.1, 10.1.1.3 }' accept"
                .into(),
            &[HiddenRule],
        ),
        (other(|policy| policy.ports.push(22)), &[OtherPorts]),
        (
            other(|policy| policy.aliases.v4 = [10, 9, 9, 9].into()),
            &[OtherAlias],
        ),
        (
            other(|policy| policy.posture = Open),
            &[OtherPosture, HalfApplied],
        ),
        (replace(boot_guard(Family::Ipv4)), &[Guard, HalfApplied]),
        (
            "nft delete table ip filter".into(),
            &[ChainMissing, JumpMissing, HalfApplied, ForwardingOpen],
        ),
        ("iptables -F OUTPUT".into(), &[JumpMissing]),
        ("iptables -A OUTPUT -j LEVER_EGRESS".into(), &[JumpDoubled]),
        ("iptables -I OUTPUT -j ACCEPT".into(), &[JumpNotFirst]),
        (
            "iptables -R OUTPUT 1 -p udp -j LEVER_EGRESS".into(),
            &[JumpNotFirst],
        ),
        (
            "nft add table ip filter '{ flags dormant; }'".into(),
            &[TableInactive],
        ),
        ("iptables -A OUTPUT -j ACCEPT".into(), &[]),
    ];
    let (edits, kinds): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    let (policy, mut diffs) = (policy(Closed), String::new());
    for ((listing, kinds), edit) in listings_after(&policy, &edits)
        .iter()
        .zip(kinds)
        .zip(&edits)
    {
        let expected = Vec::from_iter(kinds.iter().map(|&kind| Drift {
            family: Family::Ipv4,
            kind,
        }));
        assert_eq!(drift(&policy, listing), expected, "{edit}");
        if matches!(
            kinds,
            [RuleAdded | RuleChanged | OtherPorts | JumpDoubled | JumpNotFirst]
        ) {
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
        let text = in_namespace(&(commit(&policy) + LIST));
        let lines: Vec<_> = text.lines().map(str::to_owned).collect();
        let rules: Vec<_> = (0..lines.len())
            .filter(|&at| lines[at].starts_with("-A "))
            .collect();
        let is_drift =
            |lines: &[String]| !drift(&policy, &parse(&(lines.join("\n") + "\n"))).is_empty();
        assert!(!is_drift(&lines));
        for (&at, edit) in rules
            .iter()
            .flat_map(|at| (0..5).map(move |edit| (at, edit)))
        {
            let (mut edited, other) = (lines.clone(), random.choice(&rules).copied().unwrap());
            let column = random.usize(..lines[at].len());
            match edit {
                0 => drop(edited.remove(at)),
                1 => edited.insert(at, lines[other].clone()),
                2 => edited.swap(at, other),
                3 => drop(edited[at].remove(column)),
                _ => edited[at].replace_range(column..=column, &random.alphanumeric().to_string()),
            }
            assert!(
                edited == lines || is_drift(&edited),
                "edit {edit} of: {}",
                lines[at]
            );
        }
    }
}

#[test]
fn any_single_edit_in_the_kernel_is_drift() {
    let mut random = fastrand::Rng::with_seed(2);
    let policy = policy(Open);
    let edit = |_| {
        let family = random.choice(Family::BOTH).unwrap();
        let (tool, at) = (
            family.iptables(),
            random.usize(1..=policy.rules(family).len()),
        );
        let native = random
            .choice([
                "meta skuid 1000",
                "meta mark 1",
                "tcp dport '{ 1, 3 }'",
                "ct state new",
                "",
            ])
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
            3 => format!(
                "nft insert rule {} filter {CHAIN} handle {handle} {native} accept",
                family.nft()
            ),
            _ => format!(
                "nft replace rule {} filter {CHAIN} handle {handle} {native} accept",
                family.nft()
            ),
        }
    };
    let edits: Vec<_> = (0..40).map(edit).collect();
    for (listing, edit) in listings_after(&policy, &edits).iter().zip(&edits) {
        assert!(!drift(&policy, listing).is_empty(), "{edit}");
    }
}

#[test]
fn a_rule_that_looks_the_same_to_iptables_but_matches_less_is_drift() {
    let handle =
        "$(nft -a list chain ip filter LEVER_EGRESS | sed -n 's/.*10.0.0.0.8 .*handle //p')";
    let edit = |extra| {
        format!(
            "nft replace rule ip filter {CHAIN} handle {handle} ip daddr 10.0.0.0/8 {extra} counter drop"
        )
    };
    let edits = [
        "meta skuid 0",
        "tcp dport '{ 1, 3 }'",
        "limit rate 1/hour",
        "ct mark 1",
        "meta l4proto != udp",
    ]
    .map(edit);
    for (listing, edit) in listings_after(&policy(Open), &edits).iter().zip(&edits) {
        assert!(!drift(&policy(Open), listing).is_empty(), "{edit}");
    }
}

fn named_drift(listing: &Listing) -> Vec<String> {
    drift(&policy(Open), listing)
        .iter()
        .map(ToString::to_string)
        .collect()
}

/// Adds a table with one rule, in a filter chain on `hook`.
fn foreign_rule(family: &str, hook: &str, rule: &str) -> String {
    format!(
        "nft 'table {family} other {{ chain late {{ type filter hook {hook} priority 50; {rule}; }}; }}'"
    )
}

/// Edits that can change where a packet goes, and the families that each can affect.
fn redirections() -> Vec<(String, &'static [Family])> {
    let (v4, v6, both): (&[_], &[_], &[_]) = (&[Family::Ipv4], &[Family::Ipv6], &Family::BOTH);
    let limadns = "iptables -t nat -N LIMADNS; iptables -t nat -A LIMADNS";
    let nat = |rule| {
        format!(
            "nft 'table ip other {{ chain out {{ type nat hook output priority 50; {rule}; }}; }}'"
        )
    };
    let mut edits = vec![
        (foreign_rule("inet", "output", "meta mark set 1"), both),
        (
            foreign_rule("inet", "output", "jump { meta mark set 1; }"),
            both,
        ),
        (
            foreign_rule("netdev", "egress device lo", "meta mark set 1"),
            both,
        ),
        (
            foreign_rule("netdev", "egress device lo", "fwd to lo"),
            both,
        ),
        (foreign_rule("ip", "postrouting", "dup to 10.1.2.3"), v4),
        (
            foreign_rule("ip", "prerouting", "tcp dport 80 tproxy to :22"),
            v4,
        ),
        (
            "iptables -t mangle -A POSTROUTING -j TEE --gateway 10.1.2.3".into(),
            v4,
        ),
        ("iptables -A OUTPUT -j NFQUEUE".into(), v4),
        (nat("dnat to 10.1.2.3"), v4),
        (nat("tcp dport 80 redirect to :22"), v4),
        (
            "iptables -t nat -A OUTPUT -j DNAT --to-destination 10.1.2.3".into(),
            v4,
        ),
        (
            "ip6tables -t nat -A OUTPUT -p tcp -j REDIRECT --to-ports 22".into(),
            v6,
        ),
        (
            format!("{limadns} -d 127.0.0.9 -j DNAT --to-destination 10.1.2.3"),
            v4,
        ),
        ("nft add rule ip filter OUTPUT meta mark set 1".into(), v4),
    ];
    // Recent kernels refuse to rewrite a payload in a user namespace.
    if nix::unistd::geteuid().is_root() {
        edits.extend([
            (
                foreign_rule("ip", "postrouting", "ip daddr set 10.1.2.3"),
                v4,
            ),
            (foreign_rule("ip6", "output", "ip6 daddr set fd00::1"), v6),
            (foreign_rule("inet", "output", "tcp dport set 22"), both),
            (
                foreign_rule("inet", "output", "@nh,128,32 set 0x0a010203"),
                both,
            ),
            (
                foreign_rule("netdev", "egress device lo", "ip daddr set 10.1.2.3"),
                both,
            ),
        ]);
    }
    edits
}

#[test]
fn a_foreign_rule_that_can_redirect_packets_is_drift() {
    let (edits, families): (Vec<_>, Vec<_>) = redirections().into_iter().unzip();
    for ((listing, families), edit) in listings_after(&policy(Open), &edits)
        .iter()
        .zip(families)
        .zip(&edits)
    {
        let expected = Vec::from_iter(
            families
                .iter()
                .map(|family| format!("redirecting-rule ({family})")),
        );
        assert_eq!(named_drift(listing), expected, "{edit}");
        assert!(
            diff(&policy(Open), listing).contains("\n+ table "),
            "{edit}"
        );
    }
}

#[test]
fn every_redirecting_rule_is_removed_and_no_other() {
    // A new namespace gives the same edits the same handles.
    let mut edits = String::from_iter(
        redirections()
            .into_iter()
            .enumerate()
            .map(|(number, (edit, _))| edit.replace(" other ", &format!(" other{number} ")) + "\n"),
    );
    edits += "iptables -A OUTPUT -d 198.51.100.99 -j DROP\n";
    let [before] = &listings_after(&policy(Open), std::slice::from_ref(&edits))[..] else {
        unreachable!()
    };
    assert_eq!(before.nft.redirects.len(), redirections().len());
    for redirect in &before.nft.redirects {
        edits += &format!("nft -j {}\n", shell_word(&redirect.rule.deletion()));
    }
    let [after] = &listings_after(&policy(Open), &[edits])[..] else {
        unreachable!()
    };
    assert_eq!(named_drift(after), [""; 0]);
    assert_eq!(after.nft.chain(Family::Ipv4, "OUTPUT").len(), 2);
}

#[test]
fn a_commit_mends_a_jail_whose_rules_leave_forwarding_alone() {
    let policy = policy(Open);
    let rules = |family, jumps| restore_text(&policy.rules(family), jumps);
    let without_forward = |family| {
        let text = rules(family, &[]);
        load(
            family,
            &Vec::from_iter(text.lines().filter(|line| !line.contains("FORWARD"))).join("\n"),
        )
    };
    let old = format!(
        "nft flush ruleset\n{}",
        Family::BOTH.map(without_forward).concat()
    );
    let mended = old.clone()
        + &Family::BOTH
            .map(|family| load(family, &rules(family, &[1])))
            .concat();
    let found = Vec::from_iter(
        listings_after(&policy, &[old, mended])
            .iter()
            .map(named_drift),
    );
    assert_eq!(
        found,
        [
            vec!["forwarding-open (ipv6)", "forwarding-open (ipv4)"],
            vec![]
        ]
    );
}

#[test]
fn limas_dns_and_rules_that_only_watch_or_filter_are_no_drift() {
    let edits = [
        "iptables -t nat -N LIMADNS; iptables -t nat -I PREROUTING -j LIMADNS; iptables -t nat -I OUTPUT -j LIMADNS
for protocol in udp tcp; do
    iptables -t nat -A LIMADNS -d 192.168.5.3 -p $protocol --dport 53 -j DNAT --to-destination 192.168.5.2:40000
done"
            .to_owned(),
        "nft 'table inet watch { set seen { typeof ip daddr; flags dynamic; }; chain out {
    type filter hook output priority 10; tcp sport 22 return; meta l4proto { tcp, udp } add @seen { ip daddr }; }; }'"
            .to_owned(),
        foreign_rule("inet", "output", "ip daddr vmap { 198.51.100.1 : drop }"),
        "iptables -A INPUT -m conntrack --ctstate NEW -j REJECT".to_owned(),
    ];
    for (listing, edit) in listings_after(&policy(Open), &edits).iter().zip(&edits) {
        assert_eq!(named_drift(listing), [""; 0], "{edit}");
    }
}

#[test]
fn a_forward_chain_that_can_pass_a_packet_is_drift() {
    let edits = [
        "iptables -P FORWARD ACCEPT",
        "iptables -A FORWARD -j ACCEPT",
        "nft add chain ip filter FORWARD; nft delete chain ip filter FORWARD",
    ]
    .map(str::to_owned);
    for (listing, edit) in listings_after(&policy(Open), &edits).iter().zip(&edits) {
        assert_eq!(named_drift(listing), ["forwarding-open (ipv4)"], "{edit}");
    }
}

/// Routes a datagram of each family from an inner namespace to a link with nothing behind it, and counts both.
#[test]
fn nothing_is_forwarded_under_a_policy_or_the_guard() {
    const ROUTER: &str = "
echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
unshare --net sleep 300 </dev/null >/dev/null 2>&1 &
inner=$!; trap 'kill $inner' EXIT
while [ $(readlink /proc/$inner/ns/net) = $(readlink /proc/$$/ns/net) ]; do sleep 0.01; done
ip link add in address 02:00:00:00:00:01 type veth peer name up0 netns $inner; ip link set in up
ip link add out type veth peer name end; ip link set out up; ip link set end up
ip address add 10.8.0.1/24 dev in; ip address add fd08::1/64 dev in nodad
ip address add 10.9.0.1/24 dev out; ip address add fd09::1/64 dev out nodad
nsenter -t $inner -n sh -ec 'ip link set up0 up; ip address add 10.8.0.2/24 dev up0; ip address add fd08::2/64 dev up0 nodad
for router in 10.8.0.1 fd08::1; do
    ip neighbour add $router lladdr 02:00:00:00:00:01 dev up0; ip route add default via $router
done'
nft add table inet count
for chain in 'before { type filter hook forward priority -1; }' 'after { type filter hook forward priority 10; }'; do
    nft \"add chain inet count $chain\"
    for family in ipv4 ipv6; do nft add rule inet count ${chain%% *} meta nfproto $family udp dport 9 counter; done
done
for try in $(seq 100); do
    nsenter -t $inner -n bash -c 'echo >/dev/udp/10.9.0.2/9; echo >/dev/udp/fd09::2/9' || true
    nft list chain inet count before | grep -q 'packets 0 ' || break
    sleep 0.1
done
nft -j list ruleset";
    let reached = |rules: String| {
        let counted = Ruleset::parse(&in_namespace(&(rules + ROUTER))).unwrap();
        Vec::from_iter(counted.table("count").map(|rule| rule.packets > 0))
    };
    assert_eq!(
        reached(String::new()),
        [true; 4],
        "with no rules, both families are forwarded"
    );
    let guarded = Family::BOTH
        .map(|family| load(family, &restore_text(&boot_guard(family), &[])))
        .concat();
    for rules in [commit(&policy(Open)), commit(&policy(Closed)), guarded] {
        let accepting = "iptables -A FORWARD -j ACCEPT; ip6tables -A FORWARD -j ACCEPT\n";
        assert_eq!(
            reached(format!("{accepting}{rules}")),
            [true, true, false, false]
        );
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
            addresses.extend(
                [
                    first.wrapping_sub(1),
                    first,
                    inside,
                    last,
                    last.wrapping_add(1),
                ]
                .map(address),
            );
        }
        addresses.extend((0..40).map(|_| address(random.u128(..))));
    }
    let sendable = |address: &IpAddr| {
        let special =
            address.is_loopback() || address.is_unspecified() || address.to_canonical() != *address;
        !special && !is_link_scoped(*address)
    };
    let mut endpoints = std::collections::BTreeSet::new();
    for (address, protocol) in addresses
        .into_iter()
        .filter(sendable)
        .flat_map(|to| [(to, Protocol::Tcp), (to, Protocol::Udp)])
    {
        let port = [53, 5432, 8443, 8444, random.u16(1..)][random.usize(..5)];
        endpoints.insert(Endpoint {
            address,
            protocol,
            port,
        });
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
        let rule = |Endpoint {
                        address,
                        protocol,
                        port,
                    }: &Endpoint| {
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
    for Endpoint {
        address,
        protocol,
        port,
    } in endpoints
    {
        writeln!(
            script,
            "timeout 2 bash -c 'echo >/dev/{protocol}/{address}/{port}' </dev/null 2>/dev/null &"
        )
        .unwrap();
    }
    let counted = Ruleset::parse(&in_namespace(&(script + "wait\nnft -j list ruleset\n"))).unwrap();
    let counts: Vec<_> = counted.table("count").map(|rule| rule.packets).collect();
    let (before, after) = counts.split_at(endpoints.len());
    assert!(
        before.iter().all(|&packets| packets > 0),
        "not every probe was sent"
    );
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
                policy
                    .decide(to)
                    .is_none_or(|rule| rule.target == RuleAction::Accept),
                passes,
                "{posture} {to:?}"
            );
        }
    }
}
