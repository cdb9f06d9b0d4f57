//! Which destinations the process dials, drops and rejects.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use fastrand::Rng;
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::seal;
use crate::support::far::{INTERNET, LAN};
use crate::support::frames::{ACK, Packet, SYN, guest_end};
use crate::support::guest::Guest;
use crate::support::host::Host;
use crate::support::link::Link;
use crate::support::servers::{Canary, accept, dialled_address, receive};
use crate::support::{ALIAS, address};

const ALLOWED_PORT: u16 = 7001;
const OTHER_PORT: u16 = 7002;

fn send_both(link: &Link, to: SocketAddr) {
    let from = guest_end(to, 40000);
    link.send(&Packet::syn(from, to).frame());
    link.send(&Packet::udp(from, to, b"probe").frame());
}

#[test]
fn nothing_is_allowed_until_there_are_rules() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::start();
    let (near, far) = (Canary::bind(8443), host.far.run(|| Canary::bind(8443)));
    let targets = [ALIAS, INTERNET].concat();
    for &address in &targets {
        send_both(&link, (address, 8443).into());
    }
    assert_eq!(link.answers().len(), 0);
    near.assert_untouched();
    far.assert_untouched();
    assert_eq!((host.counter("refused"), host.counter("dialled")), (8, 0));

    host.set_rules("open", &[8443]);
    for (address, canary) in targets.into_iter().zip([&near, &near, &far, &far]) {
        send_both(&link, (address, 8443).into());
        accept(&canary.tcp);
    }
    assert_eq!(receive(&far.udp), b"probe");
    // An allowed port is a TCP port.
    link.answers();
    near.assert_untouched();
}

#[test]
fn the_metadata_address_is_rejected_and_its_neighbour_is_dropped() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::open();
    let canary = host.far.run(|| Canary::bind(80));
    let metadata = SocketAddr::from(([169, 254, 169, 254], 80));
    let neighbour = SocketAddr::from(([169, 254, 169, 253], 80));
    send_both(&link, neighbour);
    assert_eq!(link.answers().len(), 0);
    send_both(&link, metadata);
    let answers = Vec::from_iter(link.answers().iter().map(Packet::is_unreachable));
    assert_eq!(answers, [true, true]);
    for protocol in ["tcp", "udp"] {
        assert_eq!(host.causes(protocol, metadata), ["rejected"]);
        assert_eq!(host.causes(protocol, neighbour), ["dropped"]);
    }
    let error = Guest::attach(link).try_connect(metadata).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::HostUnreachable);
    canary.assert_untouched();

    // The control: the host itself reaches the canary at that address.
    std::net::TcpStream::connect(metadata).unwrap();
    assert_eq!(dialled_address(&accept(&canary.tcp)), metadata.ip());
}

#[test]
fn no_other_spelling_leads_to_the_host_or_its_lan() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::start();
    host.set_rules("open", &[ALLOWED_PORT]);
    let near = Canary::bind(ALLOWED_PORT);
    let far = host.far.run(|| Canary::bind(ALLOWED_PORT));
    let spellings = "0.0.0.0 0.0.0.1 127.0.0.1 127.0.0.53 10.0.2.0 10.0.2.3 10.0.2.4 10.0.2.15 \
        10.0.2.255 255.255.255.255 224.0.0.1 198.51.100.1 198.51.100.255 :: ::1 fec0:: fec0::3 \
        fe80::2 ff02::1 2001:db8:1::1 ::ffff:0.0.0.0 ::ffff:127.0.0.1 ::ffff:10.0.2.2 \
        ::ffff:198.51.100.2 ::ffff:169.254.169.254 ::ffff:203.0.113.7 64:ff9b::127.0.0.1 \
        64:ff9b::198.51.100.2";
    for spelling in spellings.split_whitespace() {
        send_both(&link, (address(spelling), ALLOWED_PORT).into());
        assert_eq!(link.sync().len(), 0, "{spelling} was answered");
        assert_eq!(host.counter("dialled"), 0, "{spelling} was dialled");
    }
    assert_eq!(link.answers().len(), 0);
    near.assert_untouched();
    far.assert_untouched();

    send_both(&link, (ALIAS[0], ALLOWED_PORT).into());
    send_both(&link, (INTERNET[1], ALLOWED_PORT).into());
    accept(&near.tcp);
    accept(&far.tcp);
}

#[test]
fn an_exception_opens_exactly_its_destination() {
    if !seal::enter() {
        return;
    }
    let (host, link) = Host::start();
    let [canary, other] = [80, 81].map(|port| host.far.run(|| Canary::bind(port)));
    let exception = json!({"address": LAN[0], "protocol": "tcp", "port": 80});
    let rules = json!({"posture": "closed", "ports": [], "exceptions": [exception]});
    assert_eq!(host.ask(&json!({"set-rules": rules}))["rules"], rules);
    for to in [
        (LAN[0], 81),
        (LAN[1], 80),
        (address("198.51.100.3"), 80),
        (LAN[0], 80),
    ] {
        send_both(&link, to.into());
    }
    assert_eq!(dialled_address(&accept(&canary.tcp)), LAN[0]);
    link.answers();
    canary.assert_untouched();
    other.assert_untouched();
}

/// A rule of the guest's chain that can match a new flow.
struct Rule {
    range: Option<IpNet>,
    port: Option<(String, u16)>,
    target: String,
}

/// The guest's rules for this host, as `lever egress show` prints them.
fn guest_rules(posture: &str) -> Vec<(bool, Rule)> {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("workspace")).unwrap();
    let config = format!(
        "name: shop\nbackend: qemu\ntree: workspace\negress: {posture}\n\
         broker:\n  jail_port: {ALLOWED_PORT}\n"
    );
    fs::write(dir.path().join("lever.yaml"), config).unwrap();
    let mut lever = assert_cmd::Command::new(env!("CARGO_BIN_EXE_lever"));
    lever
        .current_dir(&dir)
        .args(["egress", "show", "--format", "json"]);
    let shown = lever.assert().success();
    let shown: Value = serde_json::from_slice(&shown.get_output().stdout).unwrap();
    let family = |name: &str| {
        let lines = shown[name].as_array().unwrap().iter();
        let is_ipv4 = name == "ipv4";
        lines.filter_map(move |line| Some((is_ipv4, parse_rule(line.as_str().unwrap())?)))
    };
    family("ipv4").chain(family("ipv6")).collect()
}

fn parse_rule(line: &str) -> Option<Rule> {
    let value = |flag| line.split(' ').skip_while(|&word| word != flag).nth(1);
    let never_matches = ["-o", "--sport", "--icmpv6-type"].map(value);
    never_matches.iter().all(Option::is_none).then(|| Rule {
        range: value("-d").map(|range| range.parse().unwrap()),
        port: value("--dport").map(|port| (value("-p").unwrap().into(), port.parse().unwrap())),
        target: value("-j").unwrap().into(),
    })
}

fn target_for<'a>(rules: &'a [(bool, Rule)], protocol: &str, to: SocketAddr) -> &'a str {
    let port = (protocol.to_owned(), to.port());
    let first = rules.iter().find(|(is_ipv4, rule)| {
        *is_ipv4 == to.is_ipv4()
            && rule.range.is_none_or(|range| range.contains(&to.ip()))
            && rule.port.as_ref().is_none_or(|own| *own == port)
    });
    first.map_or("ACCEPT", |(_, rule)| &rule.target)
}

/// Both ends of a range, the addresses just outside it, and a random address in it.
fn addresses_around(range: IpNet, rng: &mut Rng) -> [IpAddr; 5] {
    let bits = |address| match address {
        IpAddr::V4(address) => u128::from(address.to_bits()),
        IpAddr::V6(address) => address.to_bits(),
    };
    let (first, last) = (bits(range.network()), bits(range.broadcast()));
    let (before, after) = (first.wrapping_sub(1), last.wrapping_add(1));
    [before, first, rng.u128(first..=last), last, after].map(|bits| match range {
        IpNet::V4(_) => Ipv4Addr::from_bits(bits as u32).into(),
        IpNet::V6(_) => Ipv6Addr::from_bits(bits).into(),
    })
}

#[test]
fn the_process_decides_as_the_guests_rules_do() {
    if !seal::enter() {
        return;
    }
    let seed = std::env::var("SEED").map_or(17, |seed| seed.parse().unwrap());
    let mut rng = Rng::with_seed(seed);
    let (host, link) = Host::start();
    let ports = [ALLOWED_PORT, OTHER_PORT];
    let near = ports.map(Canary::bind);
    let far = host.far.run(|| ports.map(Canary::bind));
    let (mut source_port, mut seen) = (20000, std::collections::BTreeSet::new());
    for posture in ["closed", "open"] {
        host.set_rules(posture, &[ALLOWED_PORT]);
        let rules = guest_rules(posture);
        let ranges = rules.iter().filter_map(|(_, rule)| rule.range);
        let mut addresses =
            Vec::from_iter(ranges.flat_map(|range| addresses_around(range, &mut rng)));
        addresses.extend((0..30).map(|_| IpAddr::from(rng.u32(..).to_be_bytes())));
        addresses.extend((0..30).map(|_| IpAddr::from(rng.u128(..).to_be_bytes())));
        // The guest's kernel never sends to `::`, so its rules leave that out. The process refuses it.
        addresses.retain(|&address| address != Ipv6Addr::UNSPECIFIED);

        for address in addresses {
            let (protocol, index) = (["tcp", "udp"][rng.usize(..2)], rng.usize(..2));
            let to = SocketAddr::from((address, ports[index]));
            let case = format!("{posture}, {protocol} to {to}, SEED={seed}");
            let expected = target_for(&rules, protocol, to);
            source_port += 1;
            let observed = observe(
                &host,
                &link,
                protocol,
                guest_end(to, source_port),
                to,
                &case,
            );
            assert_eq!(observed, expected, "{case}");
            seen.insert((observed, protocol));
            let is_alias = ALIAS.contains(&address);
            let canary = if is_alias { &near[index] } else { &far[index] };
            match (expected, protocol) {
                ("ACCEPT", "udp") => assert_eq!(receive(&canary.udp), case.as_bytes()),
                ("ACCEPT", _) => {
                    let dialled = dialled_address(&accept(&canary.tcp));
                    assert!(is_alias || dialled == address, "{case} reached {dialled}");
                }
                _ => {}
            }
        }
    }
    link.answers();
    near.iter().chain(&far).for_each(Canary::assert_untouched);
    assert!(seen.len() >= 5, "too few kinds of case: {seen:?}");
}

/// Sends one packet, and returns the iptables target that would have done what the process did.
fn observe(
    host: &Host,
    link: &Link,
    protocol: &str,
    from: SocketAddr,
    to: SocketAddr,
    data: &str,
) -> &'static str {
    let packet = match protocol {
        "tcp" => Packet::syn(from, to),
        _ => Packet::udp(from, to, data.as_bytes()),
    };
    let dialled = host.counter("dialled");
    link.send(&packet.frame());
    let answers = link.sync();
    if host.counter("dialled") > dialled {
        return "ACCEPT";
    }
    let is_syn_ack = |answer: &Packet| answer.has_flags(SYN | ACK) && answer.destination() == from;
    assert!(!answers.iter().any(is_syn_ack), "{data}");
    if answers.iter().any(Packet::is_unreachable) {
        "REJECT"
    } else {
        "DROP"
    }
}
