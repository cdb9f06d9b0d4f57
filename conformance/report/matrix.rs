//! Tests of the matrix's columns and cells.

use serde_json::json;

use crate::support::*;

#[test]
fn two_versions_get_two_columns_marked_as_stand_ins() {
    let (before, after) = (fixture("before-upgrade"), fixture("after-upgrade"));
    for format in ["table", "markdown"] {
        let output = User::new().matrix(&[&after, &before, "--format", format]);
        assert_eq!(output.code, 0);
        snapshot(&format!("matrix-{format}"), &output.stdout);
    }
}

#[test]
fn a_cell_is_its_worst_scenario() {
    let cases: [(&[&str], &str); 6] = [
        (&[], "not-measured"),
        (&["skipped"], "not-measured"),
        (&["skipped", "pass"], "pass"),
        (&["limit", "pass"], "limit"),
        (&["limit", "inconclusive", "pass"], "inconclusive"),
        (&["pass", "fail", "inconclusive"], "fail"),
    ];
    for (verdicts, worst) in cases {
        let user = User::new();
        let cases: Vec<_> = verdicts
            .iter()
            .map(|verdict| case(verdict, verdict))
            .collect();
        assert_eq!(
            lan_cell(&user.columns(&[&user.file(run(1, &cases))])[0])["verdict"],
            worst
        );
    }
}

#[test]
fn a_pass_in_one_posture_does_not_count_for_the_other() {
    let user = User::new();
    let open = user.file(run(1, &[case("a", "pass")]));
    let closed = user.file(run(1, &[with(case("a", "pass"), "posture", "closed")]));
    let table = user.matrix(&[&open]).stdout;
    assert!(
        table.contains("open: pass") && table.contains("closed: not measured"),
        "{table}"
    );
    assert!(!user.matrix(&[&open, &closed]).stdout.contains("open:"));
}

#[test]
fn a_guarantee_is_partly_run_until_the_rest_has_run() {
    let user = User::new();
    let left = |scenario| json!([{"scenario": scenario, "guarantee": "lan-unreachable", "posture": "open"}]);
    user.add_to_history(with(run(1, &[case("a", "pass")]), "not_run", left("b")));
    assert_eq!(lan_cell(&user.columns(&[])[0])["partly_run"], true);
    user.add_to_history(with(run(2, &[case("b", "pass")]), "not_run", left("a")));
    assert_eq!(lan_cell(&user.columns(&[])[0])["partly_run"], false);
}

#[test]
fn a_skipped_scenario_leaves_its_guarantee_partly_run() {
    let user = User::new();
    let file = user.file(run(1, &[case("a", "pass"), case("b", "skipped")]));
    assert_eq!(lan_cell(&user.columns(&[&file])[0])["partly_run"], true);
}

#[test]
fn a_pass_with_skipped_probes_is_partly_run_in_every_format() {
    for (second, partial) in [("skipped", true), ("pass", false)] {
        let user = User::new();
        let file = user.file(run(
            1,
            &[case_with_steps(
                "pass",
                &[("probe", "pass"), ("probe", second)],
            )],
        ));
        assert_eq!(lan_cell(&user.columns(&[&file])[0])["partly_run"], partial);
        for format in ["table", "markdown", "html", "junit"] {
            assert_eq!(
                user.matrix(&[&file, "--format", format])
                    .stdout
                    .contains("partly run"),
                partial,
                "{format}"
            );
        }
    }
}

#[test]
fn a_pass_under_an_older_lever_does_not_complete_a_newer_ones_run() {
    let left = json!([{"scenario": "b", "guarantee": "lan-unreachable", "posture": "open"}]);
    let left_out = with(run(2, &[case("a", "pass")]), "not_run", left);
    for newer in [left_out, run(2, &[case("a", "pass"), case("b", "skipped")])] {
        let user = User::new();
        user.add_to_history(run(1, &[case("a", "pass"), case("b", "pass")]));
        user.add_to_history(with(newer, "lever_version", "99.0.0"));
        assert_eq!(lan_cell(&user.columns(&[])[0])["partly_run"], true);
    }
}

#[test]
fn only_a_new_measurement_clears_a_failure() {
    let later = [
        (case("other", "pass"), "fail"),
        (case("a", "skipped"), "fail"),
        (case("a", "inconclusive"), "fail"),
        (with(case("a", "pass"), "posture", "closed"), "fail"),
        (with(case("a", "pass"), "measured_in", "closed"), "fail"),
        (
            case_with_steps("pass", &[("dns", "skipped"), ("tcp", "pass")]),
            "fail",
        ),
        (
            case_with_steps("pass", &[("dns", "pass"), ("tcp", "pass")]),
            "pass",
        ),
    ];
    for (case, shown) in later {
        let user = User::new();
        user.add_to_history(run(2, std::slice::from_ref(&case)));
        user.add_to_history(run(
            1,
            &[case_with_steps("fail", &[("dns", "fail"), ("tcp", "pass")])],
        ));
        assert_eq!(lan_cell(&user.columns(&[])[0])["verdict"], shown, "{case}");
    }
}

#[test]
fn an_old_pass_does_not_hide_a_later_problem() {
    for verdict in ["fail", "inconclusive", "limit"] {
        let user = User::new();
        user.add_to_history(run(1, &[case("a", "pass")]));
        user.add_to_history(run(2, &[case("a", verdict)]));
        assert_eq!(lan_cell(&user.columns(&[])[0])["verdict"], verdict);
    }
}

#[test]
fn a_named_failure_shows_beside_a_later_pass() {
    let user = User::new();
    let files =
        [run(1, &[case("a", "fail")]), run(2, &[case("a", "pass")])].map(|run| user.file(run));
    assert_eq!(
        lan_cell(&user.columns(&[&files[0], &files[1]])[0])["verdict"],
        "fail"
    );
}

#[test]
fn other_kinds_of_run_show_only_when_named_and_then_apart() {
    let real = run(1, &[case("a", "pass")]);
    let others = [
        (with(real.clone(), "subject.stand_in", true), "stand-in"),
        (with(real.clone(), "mode", "verify"), "verify"),
        (with(real.clone(), "mode", "self-test"), "self-test"),
        (
            run(1, &[with(case("a", "pass"), "sabotage", "rule-removed")]),
            "self-test",
        ),
    ];
    for (other, kind) in others {
        let user = User::new();
        let named = user.add_to_history(other);
        assert!(user.columns(&[]).is_empty(), "{kind}");
        let columns = user.columns(&[&user.file(&real), &named]);
        assert_eq!(
            columns
                .iter()
                .map(|column| &column["kind"])
                .collect::<Vec<_>>(),
            ["acceptance", kind]
        );
        assert!(user.matrix(&[&named]).stdout.contains(kind));
    }
}

#[test]
fn every_backend_is_measured_or_says_that_it_is_not() {
    let matrix = User::new().matrix(&["--format", "json"]).json();
    for backend in ["qemu", "lima", "orbstack"] {
        let mut columns = matrix["columns"].as_array().unwrap().iter();
        let shipped = columns
            .any(|column| column["subject"]["backend"] == backend && column["origin"] == "shipped");
        assert_ne!(
            shipped,
            matrix["not_measured"]
                .as_array()
                .unwrap()
                .contains(&json!(backend)),
            "{backend}"
        );
    }
}

#[test]
fn many_columns_stay_within_the_terminal() {
    let user = User::new();
    let versions: Vec<_> = (1..=9).map(|minor| format!("77.{minor}")).collect();
    for version in &versions {
        user.add_to_history(with(
            run(1, &[case("a", "inconclusive")]),
            "subject.backend_version",
            version.as_str(),
        ));
    }
    let table = user.matrix(&[]).stdout;
    assert!(
        table.lines().all(|line| line.chars().count() <= 80),
        "{table}"
    );
    assert_eq!(table.matches("open: inconclusive").count(), versions.len());
    assert!(table.contains("tcg, history"));
}
