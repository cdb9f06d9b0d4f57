//! Tests of a history that is very long, or has runs dated in the future.

use serde_json::Value;

use crate::support::*;

fn in_the_future(verdict: &str) -> Value {
    with(
        run(1, &[case("a", verdict)]),
        "started_at",
        "2999-01-01T00:00:00Z",
    )
}

#[test]
fn a_run_dated_in_the_future_hides_no_failure_and_is_named() {
    for (future, today) in [("pass", "fail"), ("fail", "pass")] {
        let user = User::new();
        let misdated = user.add_to_history(in_the_future(future));
        user.add_to_history(run(2, &[case("a", today)]));
        let column = &user.columns(&[])[0];
        assert_eq!(
            lan_cell(column)["verdict"],
            "fail",
            "{future} in the future"
        );
        assert_eq!(column["last_run"], "2026-01-02T00:00:00Z");
        let warning = user.matrix(&["--format", "json"]).json()["warnings"][0].to_string();
        assert!(
            warning.contains("future") && warning.contains(&misdated),
            "{warning}"
        );
    }
}

#[test]
fn a_version_dated_in_the_future_is_not_the_latest() {
    let user = User::new();
    user.add_to_history(with(
        in_the_future("pass"),
        "subject.backend_version",
        "0.9",
    ));
    user.add_to_history(run(2, &[case("a", "fail")]));
    let shown = user
        .lever_after("PATH=/nonexistent", &["backends", "--format", "json"])
        .json();
    let column = shown["matrix"]["columns"]
        .as_array()
        .unwrap()
        .last()
        .unwrap();
    assert_eq!(column["subject"]["backend_version"], "1.0");
}

#[test]
#[cfg(target_os = "linux")]
fn a_history_larger_than_the_memory_limit_is_read() {
    const RUNS: usize = 100;
    let user = User::new();
    let first = user.add_to_history(run(
        1,
        &[with(case("a", "pass"), "title", "x".repeat(1 << 20))],
    ));
    let mut files = Vec::from_iter((1..RUNS).map(|number| format!("{first}.{number}.json")));
    files
        .iter()
        .for_each(|file| std::fs::hard_link(&first, file).unwrap());
    files.push(first);
    let named = Vec::from_iter(
        ["matrix"]
            .into_iter()
            .chain(files.iter().map(String::as_str)),
    );
    for args in [&["matrix"][..], &["backends"], &named] {
        let output = user.lever_after("PATH=/nonexistent; ulimit -d 65536", args);
        assert_eq!(output.code, 0, "{}: {}", args[0], output.stderr);
        assert!(
            output.stdout.contains(&format!("{RUNS} runs")),
            "{}",
            output.stdout
        );
    }
}
