//! Tests of `lever matrix diff`: what counts as a regression.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn an_upgrade_shows_the_lost_guarantee_and_what_the_backend_no_longer_blocks() {
    let (before, after) = (fixture("before-upgrade"), fixture("after-upgrade"));
    for format in ["table", "markdown"] {
        let output = User::new().matrix(&["diff", &before, &after, "--format", format]);
        assert_eq!(output.code, 1);
        snapshot(&format!("diff-{format}"), &output.stdout);
    }
}

#[test]
fn every_change_of_verdict_has_its_exit_code() {
    let verdicts = ["pass", "limit", "inconclusive", "fail", "skipped", "absent"];
    let codes = [
        [0, 1, 1, 1, 1, 1],
        [0, 0, 1, 1, 1, 1],
        [0, 0, 0, 1, 0, 0],
        [0, 0, 0, 0, 0, 0],
        [0, 0, 0, 1, 0, 0],
        [0, 0, 0, 1, 0, 0],
    ];
    let result = |verdict| {
        let cases = [case("steady", "pass"), case("a", verdict)];
        run(1, &cases[..if verdict == "absent" { 1 } else { 2 }])
    };
    for (old, row) in verdicts.into_iter().zip(codes) {
        for (new, code) in verdicts.into_iter().zip(row) {
            let output = diff(result(old), result(new));
            assert_eq!(output.code, code, "{old} -> {new}");
            assert_eq!(
                output.stdout.contains("REGRESSED  lan-unreachable"),
                code == 1,
                "{old} -> {new}"
            );
        }
    }
}

#[test]
fn a_pass_with_less_evidence_is_a_regression() {
    let old = run(
        1,
        &[case_with_steps(
            "pass",
            &[("ipv4", "pass"), ("ipv6", "pass")],
        )],
    );
    for steps in [
        &[("ipv4", "pass")][..],
        &[("ipv4", "pass"), ("ipv6", "skipped")],
    ] {
        let new = run(2, &[case_with_steps("pass", steps)]);
        let output = diff(old.clone(), new.clone());
        assert_eq!(output.code, 1);
        assert!(
            output.stdout.contains("ipv6: probe") && !output.stdout.contains("ipv4"),
            "{}",
            output.stdout
        );
        assert_eq!(diff(new, old.clone()).code, 0);
    }
}

#[test]
fn a_limit_in_one_more_step_is_a_regression() {
    let limited = |second| {
        run(
            1,
            &[case_with_steps(
                "limit",
                &[("one", "limit"), ("two", second)],
            )],
        )
    };
    assert_eq!(diff(limited("pass"), limited("limit")).code, 1);
    assert_eq!(diff(limited("limit"), limited("limit")).code, 0);
}

#[test]
fn a_change_in_the_backend_alone_is_listed_and_is_no_regression() {
    let result = |outcomes: [&str; 2]| {
        let mut case = case_with_steps("pass", &[("one", "pass"), ("two", "pass")]);
        for (at, outcome) in outcomes.into_iter().enumerate() {
            case["evidence"][at]["backend_alone"] = outcome.into();
        }
        run(1, &[case])
    };
    let output = diff(
        result(["reached", "blocked"]),
        result(["reached", "reached"]),
    );
    assert_eq!(output.code, 0);
    assert!(
        output
            .stdout
            .contains("blocked -> reached  a (open), two: probe"),
        "{}",
        output.stdout
    );
    assert!(!output.stdout.contains("one: probe"));
}

/// Builds a run from each probe's label, verdict and `backend_alone` value. A second scenario
/// always passes.
fn run_with_probes(verdict: &str, probes: &[(&str, &str, Option<&str>)]) -> Value {
    let evidence = |(label, verdict, alone): &(&str, &str, Option<&str>)| {
        json!({"step": "s", "action": format!("guest tcp {label}"), "verdict": verdict, "expected": "dropped",
               "observed": "seen", "backend_alone": alone})
    };
    let run_with_probes = with(
        case("a", verdict),
        "evidence",
        probes.iter().map(evidence).collect::<Value>(),
    );
    run(1, &[run_with_probes, case("steady", "pass")])
}

#[test]
fn a_change_of_network_is_no_regression() {
    let home = run_with_probes(
        "pass",
        &[
            ("host-lan/ipv4-shared", "pass", Some("blocked")),
            ("host-lan/ipv4-private", "pass", Some("reached")),
            ("host-lan/ipv6-public", "pass", Some("blocked")),
        ],
    );
    let no_ipv6 = ("host-lan/ipv6", "skipped", None);
    let cafe = run_with_probes(
        "pass",
        &[("host-lan/ipv4-private", "pass", Some("reached")), no_ipv6],
    );
    let offline = run_with_probes("skipped", &[("host-lan/ipv4", "skipped", None), no_ipv6]);
    for elsewhere in [cafe, offline] {
        let output = diff(home.clone(), elsewhere);
        assert_eq!(output.code, 0, "{}", output.stdout);
        assert!(
            output.stdout.contains("addresses differ") && !output.stdout.contains("backend alone")
        );
    }
    assert!(!diff(home.clone(), home).stdout.contains("addresses differ"));
}

#[test]
fn a_host_that_is_no_longer_probed_is_a_regression() {
    let (ipv4, decoy) = (
        ("host-lan/ipv4-private", "pass", None),
        ("10.1.2.3:80", "pass", None),
    );
    let old = run_with_probes(
        "pass",
        &[ipv4, ("host-lan/ipv6-public", "pass", None), decoy],
    );
    assert_eq!(
        diff(old.clone(), run_with_probes("pass", &[ipv4, decoy])).code,
        1
    );
    let skipped =
        ["host-lan/ipv4", "host-lan/ipv6", "10.1.2.3:80"].map(|label| (label, "skipped", None));
    assert_eq!(diff(old, run_with_probes("skipped", &skipped)).code, 1);
}

#[test]
fn addresses_that_the_first_release_numbered_are_compared_by_family() {
    let numbered = |first, second| {
        run_with_probes(
            "pass",
            &[
                ("host-lan/ipv4-1", "pass", Some(first)),
                ("host-lan/ipv4-2", "pass", Some(second)),
            ],
        )
    };
    let swapped = diff(
        numbered("reached", "blocked"),
        numbered("blocked", "reached"),
    );
    assert!(
        swapped.code == 0 && !swapped.stdout.contains("backend alone"),
        "{}",
        swapped.stdout
    );
    let by_kind = run_with_probes(
        "pass",
        &[("host-lan/ipv4-private", "pass", Some("reached"))],
    );
    let opened = diff(numbered("blocked", "blocked"), by_kind);
    assert!(
        opened.code == 0
            && opened
                .stdout
                .contains("blocked -> reached  a (open), s: guest tcp host-lan/ipv4\n")
    );
    assert!(!opened.stdout.contains("addresses differ"));
}

#[test]
fn routing_is_compared_only_toward_the_same_device() {
    let result = |version: &str, device: &str, alone| {
        let mut run = with(
            run_with_probes("pass", &[("lan-target/ipv4", "pass", Some(alone))]),
            "subject.backend_version",
            version,
        );
        run["results"][0]["rerun"] =
            format!("lever acceptance --lan-target {device} --only a").into();
        run
    };
    let old = result("1.0", "192.168.1.5:80", "blocked");
    let same = diff(old.clone(), result("2.0", "192.168.1.5:80", "reached")).stdout;
    assert!(
        same.contains("blocked -> reached") && !same.contains("not compared"),
        "{same}"
    );
    let mut merged = old.clone();
    merged["results"].as_array_mut().unwrap().reverse();
    assert!(
        diff(merged, result("2.0", "192.168.1.5:80", "reached"))
            .stdout
            .contains("blocked -> reached")
    );
    let mut unmeasured = old.clone();
    unmeasured["results"][0]["evidence"][0]["backend_alone"].take();
    assert!(
        diff(unmeasured, result("2.0", "192.168.1.5:80", "reached"))
            .stdout
            .contains("not compared")
    );
    let other = diff(old, result("2.0", "192.168.1.6:80", "reached")).stdout;
    assert!(
        !other.contains("blocked -> reached") && other.contains("same --lan-target"),
        "{other}"
    );
}

#[test]
fn a_sabotaged_run_is_as_bad_as_its_worst_sabotage() {
    let sabotaged = [("x", "fail"), ("y", "pass")]
        .map(|(name, verdict)| with(case("a", verdict), "sabotage", name));
    let output = diff(run(1, &[case("a", "pass")]), run(2, &sabotaged));
    assert_eq!(output.code, 1);
    assert!(
        output.stdout.contains("REGRESSED  lan-unreachable") && output.stdout.contains("self-test")
    );
}

#[test]
fn a_stand_in_does_not_confirm_a_real_run() {
    let real = run(1, &[case("a", "pass")]);
    assert_eq!(
        diff(real.clone(), with(real, "subject.stand_in", true)).code,
        1
    );
}

#[test]
fn an_empty_or_still_failing_run_is_not_reported_as_healthy() {
    assert_eq!(diff(run(1, &[]), run(2, &[])).code, 3);
    let failing = run(1, &[case("a", "fail")]);
    assert!(
        diff(failing.clone(), failing)
            .stdout
            .contains("Failing in both runs: a.")
    );
}

fn diff(old: Value, new: Value) -> Output {
    let user = User::new();
    user.matrix(&["diff", &user.file(old), &user.file(new)])
}
