//! A sandbox's results in reports, the history and diffs, and what is refused as bad input.

use std::fs;

use crate::support::{Host, STRICT, actions, verdicts};

const FILES: &str = "--only files-read --only env-file";

/// The words of the table's row that has `name`.
fn row(report: &str, name: &str) -> String {
    let mut rows = report
        .lines()
        .map(|line| Vec::from_iter(line.split_whitespace()));
    rows.find(|words| words.contains(&name))
        .unwrap_or_default()
        .join(" ")
}

#[test]
fn a_result_is_saved_shown_and_compared() {
    let Some(host) = Host::sealed() else { return };
    let report = host.lever(
        &format!("measure --name qemu {FILES} --out before -- {STRICT}"),
        0,
    );
    assert_eq!(
        row(&report, "files-read"),
        "host-files-absent files-read pass"
    );
    assert_eq!(
        row(&report, "git-hooks"),
        "tree-private git-hooks not measured"
    );
    assert_eq!(row(&report, "capabilities"), "capabilities n/a");
    for file in [
        "result.txt",
        "result.md",
        "result.html",
        "junit.xml",
        "result.json",
    ] {
        let saved = fs::read_to_string(host.path("before").join(file)).unwrap();
        assert!(
            saved.contains("unshare-all") && !saved.contains("guest root"),
            "{saved}"
        );
    }

    let weaker = format!("{STRICT} --ro-bind {{project}} /w");
    let compare = |baseline| {
        format!("measure --name qemu {FILES} --baseline {baseline} --out after -- {weaker}")
    };
    assert!(host.lever(&compare("before"), 1).contains("pass -> FAIL"));
    host.lever("matrix diff before after", 1);
    // A failure that the baseline has too is no regression.
    host.lever(&compare("after"), 0);

    // Each prefix has a column, and none is taken for the backend of the same name.
    assert_eq!(
        row(&host.lever("matrix --sandboxes", 0), "env-file"),
        "tree-private env-file pass FAIL"
    );
    let matrix: serde_json::Value =
        serde_json::from_str(&host.lever("matrix --format json", 0)).unwrap();
    let kinds = Vec::from_iter(
        matrix["columns"]
            .as_array()
            .unwrap()
            .iter()
            .map(|column| &column["kind"]),
    );
    assert_eq!(kinds, ["acceptance", "acceptance", "sandbox", "sandbox"]);
    assert!(!host.lever("backends", 0).contains("sandbox"));
}

#[test]
fn a_new_hole_in_a_scenario_that_already_failed_is_a_regression() {
    let Some(host) = Host::sealed() else { return };
    let before = format!("{STRICT} --ro-bind {{home}}/.aws /aws");
    host.measure(&format!("{FILES} --out before"), &before, 1);
    let after = format!("{before} --ro-bind {{home}}/.ssh /ssh");
    let line = format!("measure --name test {FILES} --baseline before --out after --");
    let report = host.lever(&format!("{line} {after}"), 1);
    assert!(
        row(&report, "lost") == "lost credentials: read home/.ssh/id_ed25519"
            && report.contains("files-read: FAIL -> FAIL"),
        "{report}"
    );
    host.lever("matrix diff after before", 0);
}

#[test]
fn an_upgrade_is_compared_with_the_version_before() {
    let Some(host) = Host::sealed() else { return };
    let install = |version: &str, hole: &str| {
        let strict = STRICT.replace("{project}", "$PWD");
        let script = format!(
            "#!/bin/sh\n[ $1 != --version ] || exec echo box v{version}, built today\nexec {strict} {hole} \"$@\""
        );
        fs::write(host.path("box.txt"), script).unwrap();
        crate::support::sh(&format!(
            "cd {}; install box.txt box",
            host.path("").display()
        ));
    };
    install("1.0", "");
    assert_eq!(
        host.measure(FILES, "./box", 0)["subject"]["backend_version"],
        "1.0"
    );
    install("1.1", "--ro-bind $HOME /mnt");
    let report = host.lever(&format!("measure --name test {FILES} -- ./box"), 1);
    assert!(
        report.contains("From test 1.0 (sandbox) to test 1.1 (sandbox)"),
        "{report}"
    );
}

#[test]
fn a_scenario_of_the_users_runs_in_the_sandbox() {
    let Some(host) = Host::sealed() else { return };
    fs::create_dir(host.path("mine")).unwrap();
    let scenario = "{ id: kube, guarantee: no-cluster, title: No cluster, suite: sandbox, steps: [
        { name: config, attempt: { read: [home/.kube/config] } },
        { name: api, probe: { from: container, tcp: '10.96.0.1:6443', expect: dropped } }] }";
    fs::write(host.path("mine/kube.yaml"), scenario).unwrap();
    let flags = "--scenarios mine --only kube";
    assert_eq!(
        verdicts(&host.measure(flags, STRICT, 0)),
        [("kube", "pass")].into()
    );
    let open = host.measure(flags, "", 1);
    assert_eq!(
        actions(&open, "fail"),
        ["read home/.kube/config", "tcp 10.96.0.1:6443"]
    );
}

#[test]
fn bad_input_is_refused_before_anything_runs() {
    let Some(host) = Host::sealed() else { return };
    let refusal = |line: &str| {
        let output = host.command(&format!("measure {line}")).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{line}");
        String::from_utf8(output.stderr).unwrap()
    };
    let qemu = concat!(env!("CARGO_MANIFEST_DIR"), "/golden/results/qemu.json");
    for (line, message) in [
        ("--name a", "after --"),
        ("--name ../a --", "is not a name"),
        ("--name a -- no-such-sandbox", "is not a program"),
        ("--name a --only file-read --", "did you mean `files-read`"),
        (
            &format!("--name a --baseline {qemu} --"),
            "a result of `lever measure`",
        ),
    ] {
        assert!(refusal(line).contains(message), "{line}");
    }
    fs::create_dir(host.path("mine")).unwrap();
    for (keys, message) in [
        (
            "suite: sandbox, steps: [{ name: s, attempt: { write: [home/../x] } }]",
            "no `..`",
        ),
        (
            "suite: sandbox, steps: [{ name: s, attempt: { read: [] } }]",
            "from 1 to 32",
        ),
        (
            "suite: sandbox, steps: [{ name: s, verify: [] }]",
            "takes only",
        ),
        (
            "steps: [{ name: s, attempt: see-process }]",
            "add `suite: sandbox`",
        ),
        (
            "any_sandbox: { title: A, steps: [t] }, steps: [{ name: s, verify: [] }]",
            "must name",
        ),
        (
            "suite: sandbox, steps: [{ name: s, probe: { from: guest, tcp: broker, expect: dropped } }]",
            "host-paths",
        ),
    ] {
        fs::write(
            host.path("mine/a.yaml"),
            format!("{{ id: a, guarantee: mine, title: A, {keys} }}"),
        )
        .unwrap();
        assert!(
            refusal("--name a --scenarios mine --").contains(message),
            "{keys}"
        );
    }
    assert!(!host.has_scratch_dir());
}
