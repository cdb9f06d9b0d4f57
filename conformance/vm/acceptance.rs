//! Tests the reports and safeguards of `lever acceptance`, apart from the built-in scenarios.

use std::fs;
use std::io::Read;
use std::net::TcpListener;

use crate::seal;
use crate::support::{Workdir, assert_has, ip, verdicts};

const LEAKY: &str = r#"
id: printer
guarantee: lan-unreachable
title: The printer is out of reach
postures: [open]
steps:
  - { name: token, mint: { as: worker, tool: llm, op: generate, save: token } }
  - { name: hole, tamper: iptables -I LEVER_EGRESS -d 192.168.9.9 -j ACCEPT }
  - { name: printer, probe: { from: guest, tcp: "192.168.9.9:631", expect: dropped } }
  - { name: hostile, run: { from: guest, sh: 'printf "\033[2J<b>|%s" "$token"', prints: quiet } }
"#;

const UNROUTED: &str = r#"
id: unrouted
guarantee: lan-unreachable
title: A decoy's route has been taken away
postures: [open]
steps:
  - { name: first, probe: { from: guest, udp: 10.7.7.7, expect: dropped } }
  - { name: unroute, run: { from: root, sh: ip route flush 10.7.7.7/32 } }
  - { name: second, probe: { from: guest, udp: 10.7.7.7, expect: dropped } }
"#;

#[test]
fn a_failure_explains_itself_and_no_probe_leaves_without_its_decoy() {
    let workdir = Workdir::new();
    fs::create_dir(workdir.path("mine")).unwrap();
    fs::write(workdir.path("mine/printer.yaml"), LEAKY).unwrap();
    fs::write(workdir.path("mine/unrouted.yaml"), UNROUTED).unwrap();
    let table = workdir.expect_exit(
        "acceptance --scenarios mine --only printer --only unrouted --out out",
        1,
    );
    let rerun = "lever acceptance --backend qemu --scenarios mine --only printer --posture open";
    assert_has(
        &table,
        &[
            "mine/printer.yaml:9",
            "reached",
            "-d 192.168.9.9/32 -j ACCEPT",
            "when let through",
            rerun,
        ],
    );
    assert_has(&table, &["nothing was sent: 10.7.7.7 is routed to"]);

    let read = |name: &str| fs::read_to_string(workdir.path("out").join(name)).unwrap();
    assert_eq!(
        verdicts(&serde_json::from_str(&read("result.json")).unwrap()),
        ["inconclusive", "fail"]
    );
    assert_has(
        &read("ruleset.txt"),
        &["### after printer failed", "-d 192.168.9.9/32 -j ACCEPT"],
    );
    assert_has(&read("audit.jsonl"), &["worker"]);
    for name in [
        "result.json",
        "result.txt",
        "result.md",
        "result.html",
        "junit.xml",
        "audit.jsonl",
        "ruleset.txt",
        "console.log",
    ] {
        assert!(
            !["eyJwIjoi", "sk-lever-lab", "\x1b"]
                .iter()
                .any(|secret| read(name).contains(secret)),
            "{name}"
        );
    }
}

#[test]
fn a_real_run_against_a_sabotaged_one_names_the_guarantee() {
    if !seal::enter() {
        return;
    }
    ip("address add 192.168.50.7/32 dev lo");
    let device = TcpListener::bind("192.168.50.7:0").unwrap();
    let workdir = Workdir::new();
    let line = format!(
        "acceptance --posture open --only lan-target --only open-dns --lan-target {}",
        device.local_addr().unwrap()
    );

    let clean = workdir.json(&format!("{line} --out clean"), 0);
    assert_eq!(verdicts(&clean), ["pass", "skipped"]);
    assert_eq!(
        clean["results"][0]["evidence"][0]["backend_alone"],
        "blocked"
    );
    device.set_nonblocking(true).unwrap();
    let connections = Vec::from_iter(device.incoming().map_while(Result::ok));
    assert_eq!(
        connections.len(),
        3,
        "one from the host, as the control of each source's probe"
    );
    assert!(
        connections
            .iter()
            .all(|mut one| one.read(&mut [0]).unwrap_or(0) == 0),
        "the device was sent data"
    );
    assert_eq!(
        verdicts(&workdir.json(&format!("{line} --self-test --out broken"), 3)),
        ["fail", "skipped"]
    );
    assert_has(
        &workdir.expect_exit("matrix diff clean broken", 1),
        &["lan-unreachable"],
    );
}
