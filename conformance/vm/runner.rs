//! Tests that a user's scenario cannot pass without evidence, affect the next scenario, or harm the
//! host's files.

use std::fs;

use nix::sys::signal::{SIGINT, kill};
use serde_json::Value;

use crate::support::{Workdir, verdicts};

fn with_scenarios(scenarios: &[(&str, &str)]) -> Workdir {
    let workdir = Workdir::new();
    fs::create_dir(workdir.path("own")).unwrap();
    for (id, rest) in scenarios {
        let text =
            format!("id: {id}\nguarantee: lifecycle\ntitle: A test\npostures: [open]\n{rest}");
        fs::write(workdir.path(&format!("own/{id}.yaml")), text).unwrap();
    }
    workdir
}

/// One job, because these tests are about scenarios that follow each other in one lab.
const RUN: &str = "acceptance --jobs 1 --scenarios own --only own-*";

#[test]
#[ignore = "starts a guest"]
fn a_probe_that_sends_nothing_is_inconclusive() {
    let probe = r#"steps: [{ name: a, probe: { from: container, udp: "[::ffff:224.0.0.251]:5353", expect: dropped } },
        { name: b, run: { from: guest, sh: echo b, prints: b } }]"#;
    assert_eq!(
        verdicts(&with_scenarios(&[("own-a", probe)]).json(RUN, 3)),
        ["inconclusive"]
    );
}

#[test]
#[ignore = "starts two guests"]
fn what_a_root_script_changes_does_not_reach_the_next_scenario() {
    let rule = "LEVER_EGRESS -d 10.9.9.9 -j ACCEPT";
    let change = format!(
        "steps: [{{ name: a, run: {{ from: root, sh: iptables -I {rule}; echo a >/etc/a; echo a, prints: a }} }}]"
    );
    let look = format!(
        "steps: [{{ name: b, run: {{ from: root, sh: iptables -C {rule} || cat /etc/a || echo clean, prints: clean }} }}]"
    );
    assert_eq!(
        verdicts(&with_scenarios(&[("own-a", &change), ("own-b", &look)]).json(RUN, 0)),
        ["pass"; 2]
    );
}

#[test]
#[ignore = "starts three guests"]
fn a_symlink_in_the_place_of_the_labs_directory_is_not_followed() {
    let kept = tempfile::tempdir().unwrap();
    fs::write(kept.path().join("precious"), "").unwrap();
    let swap = format!(
        "steps: [{{ name: a, run: {{ from: guest, sh: '[ -L /lever/outside ] && echo link || echo none', prints: none }} }}]
sabotage: [{{ name: swap, breaks: a, config: [mount-parent], guest_root: 'rmdir /lever/outside; ln -s {} /lever/outside' }},
  {{ name: next, breaks: a, guest_root: ln -s x /lever/outside }}]",
        kept.path().display()
    );
    let run = with_scenarios(&[("own-a", &swap)]).json(&format!("{RUN} --self-test"), 0);
    assert_eq!(verdicts(&run), ["fail"; 2]);
    assert!(kept.path().join("precious").exists());
}

#[test]
#[ignore = "starts a guest"]
fn ctrl_c_leaves_a_partial_result_and_the_logs() {
    let quick = "steps: [{ name: a, run: { from: guest, sh: echo a, prints: a } }]";
    let slow =
        "steps: [{ name: a, wait: 200 }, { name: b, run: { from: guest, sh: echo b, prints: b } }]";
    let workdir = with_scenarios(&[("own-a", quick), ("own-b", slow)]);
    let mut run = workdir.start(&format!("{RUN} --out out"));
    run.wait_for("[ 1/2] pass");
    kill(run.pid(), SIGINT).unwrap();
    assert_eq!(run.finish(), Some(130));
    let saved: Value =
        serde_json::from_slice(&fs::read(workdir.path("out/result.json")).unwrap()).unwrap();
    assert_eq!(verdicts(&saved), ["pass", "inconclusive"]);
    assert!(workdir.path("out/console.log").exists());
}

#[test]
fn a_run_that_cannot_start_replaces_the_last_result() {
    let workdir = Workdir::new();
    fs::create_dir(workdir.path("out")).unwrap();
    for name in [
        "result.json",
        "junit.xml",
        "diff.md",
        "console.log",
        "notes.txt",
    ] {
        fs::write(workdir.path("out").join(name), "last night's").unwrap();
    }
    workdir.expect_exit(
        "acceptance --backend orbstack --only hypervisor --out out",
        1,
    );
    let saved: Value =
        serde_json::from_slice(&fs::read(workdir.path("out/result.json")).unwrap()).unwrap();
    assert_eq!(verdicts(&saved), ["inconclusive"; 2]);
    let old = workdir.path("out").read_dir().unwrap().flatten();
    let old = old
        .filter(|file| fs::read(file.path()).unwrap() == b"last night's")
        .map(|file| file.file_name());
    assert_eq!(Vec::from_iter(old), ["notes.txt"]);
}

#[test]
fn a_sabotages_own_steps_are_checked() {
    let scenario = "steps: [{ name: a, run: { from: guest, sh: echo a, prints: a } }]
sabotage: [{ name: s, breaks: a, steps: [{ name: b, start: { agents: nobody } }] }]";
    let output = with_scenarios(&[("own-a", scenario)]).expect_exit(&format!("{RUN} --list"), 2);
    assert!(output.contains("in its step `b`"), "{output}");
}
