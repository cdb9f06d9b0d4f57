//! Tests of guarantees that a user has named.

use crate::support::*;

fn own_run(day: u8, verdict: &str) -> serde_json::Value {
    run(
        day,
        &[with(case("no-env", verdict), "guarantee", "no-secrets")],
    )
}

#[test]
fn an_own_guarantee_has_a_row_and_no_attacker() {
    let user = User::new();
    user.add_to_history(own_run(1, "pass"));
    for format in ["table", "junit", "markdown", "html"] {
        let shown = user.matrix(&["--format", format]).stdout;
        assert!(shown.contains("no-secrets"), "{format}");
    }
    let matrix = user.matrix(&["--format", "json"]).json();
    let last = matrix["guarantees"].as_array().unwrap().last().unwrap();
    assert!(last["id"] == "no-secrets" && last["holds_against"].is_null());
    let columns = user.columns(&[]);
    let mut cells = columns[0]["cells"].as_array().unwrap().iter();
    assert!(cells.any(|cell| cell["guarantee"] == "no-secrets" && cell["verdict"] == "pass"));
}

#[test]
fn a_diff_names_a_lost_own_guarantee_whatever_the_host_and_hashes() {
    let user = User::new();
    let on_host = |run, host: &str| {
        user.file(with(
            with(run, "tested.host", host),
            "tested.lever_sha256",
            host,
        ))
    };
    let before = on_host(own_run(1, "pass"), "one");
    let same = user.matrix(&["diff", &before, &on_host(own_run(2, "pass"), "two")]);
    assert_eq!(same.code, 0, "{}", same.stdout);
    let lost = user.matrix(&["diff", &before, &on_host(own_run(2, "fail"), "two")]);
    assert!(
        lost.code == 1 && lost.stdout.contains("REGRESSED  no-secrets"),
        "{}",
        lost.stdout
    );
}
