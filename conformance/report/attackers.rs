//! Tests of "holds against": how it is measured, merged, shown and compared.

use serde_json::{Value, json};

use crate::support::*;

const ROOT_USER: &str = "guest root";
const RUN_USER: &str = "run user";
const UNMEASURED: &str = "not measured";

/// A scenario's result in each posture.
fn both(scenario: &str, attacker: &str, verdict: &str) -> Vec<Value> {
    let open = with(case(scenario, verdict), "attacker", attacker);
    vec![open.clone(), with(open, "posture", "closed")]
}

/// A run with one scenario for the run user, and one for guest root.
fn two_levels(day: u8, user: &str, root: &str) -> Value {
    run(
        day,
        &[both("user", RUN_USER, user), both("root", ROOT_USER, root)].concat(),
    )
}

/// A run that passes as the run user, and does not select the scenario for guest root.
fn quick(day: u8) -> Value {
    with(
        run(day, &both("user", RUN_USER, "pass")),
        "not_run",
        both("root", ROOT_USER, ""),
    )
}

fn and(mut run: Value, cases: Vec<Value>) -> Value {
    run["results"].as_array_mut().unwrap().extend(cases);
    run
}

fn each(cases: Vec<Value>, field: &str, value: Value) -> Vec<Value> {
    let set = |case| with(case, field, value.clone());
    cases.into_iter().map(set).collect()
}

fn label(holding: &Value) -> String {
    let fallback = if holding["measured"] == true {
        "none"
    } else {
        UNMEASURED
    };
    let remark = if holding["partly_run"] == true {
        ", partly"
    } else {
        ""
    };
    format!(
        "{}{remark}",
        holding["attacker"].as_str().unwrap_or(fallback)
    )
}

fn held(run: Value) -> String {
    let user = User::new();
    label(&user.columns(&[&user.file(run)])[0]["holds_against"]["lan-unreachable"])
}

fn held_in_history(runs: &[Value]) -> String {
    let user = User::new();
    for run in runs {
        user.add_to_history(run);
    }
    label(&user.columns(&[])[0]["holds_against"]["lan-unreachable"])
}

fn diff(old: &Value, new: &Value, format: &str) -> Output {
    let user = User::new();
    user.matrix(&["diff", &user.file(old), &user.file(new), "--format", format])
}

#[test]
fn a_level_needs_a_pass_and_nothing_worse_at_or_below_it() {
    let verdicts = ["pass", "limit", "inconclusive", "fail", "skipped"];
    let expected = [
        [ROOT_USER, RUN_USER, RUN_USER, RUN_USER, RUN_USER],
        ["none"; 5],
        [UNMEASURED; 5],
        ["none"; 5],
        [
            "guest root, partly",
            UNMEASURED,
            UNMEASURED,
            UNMEASURED,
            UNMEASURED,
        ],
    ];
    for (user, row) in verdicts.into_iter().zip(expected) {
        for (root, expected) in verdicts.into_iter().zip(row) {
            assert_eq!(held(two_levels(1, user, root)), expected, "{user}, {root}");
        }
    }
}

#[test]
fn a_stronger_attacker_needs_every_probe_of_every_scenario_in_each_posture() {
    let full = || two_levels(1, "pass", "pass");
    let partly = case_with_steps("pass", &[("far", "pass"), ("far", "skipped")]);
    let mut one_posture = full();
    one_posture["results"].as_array_mut().unwrap().pop();
    let narrower = [
        and(full(), vec![with(partly.clone(), "attacker", ROOT_USER)]),
        and(full(), both("other", ROOT_USER, "skipped")),
        with(full(), "not_run", both("other", ROOT_USER, "")),
        with(full(), "mode", "verify"),
        with(full(), "mode", "policy"),
        one_posture,
        quick(1),
    ];
    for run in narrower {
        assert_eq!(held(run.clone()), RUN_USER, "{run}");
    }
    assert_eq!(held(run(1, &[partly])), "run user, partly");
    assert_eq!(held(with(full(), "mode", "self-test")), UNMEASURED);
}

#[test]
fn a_users_scenario_can_lower_a_built_in_guarantee_and_never_raise_it() {
    let mine = |attacker, verdict| each(both("mine", attacker, verdict), "own", true.into());
    let built_in = run(1, &both("user", RUN_USER, "pass"));
    assert_eq!(held(and(built_in, mine(ROOT_USER, "pass"))), RUN_USER);
    assert_eq!(held(run(1, &mine(RUN_USER, "pass"))), UNMEASURED);
    let full = two_levels(1, "pass", "pass");
    assert_eq!(held(and(full, mine(ROOT_USER, "fail"))), RUN_USER);

    let listed = json!([{"id": "a", "title": "Mine", "guarantee": "lan-unreachable"}]);
    let older = with(run(1, &[case("a", "pass")]), "tested.own_scenarios", listed);
    assert_eq!(held(older), UNMEASURED);
}

#[test]
fn an_own_guarantee_holds_against_the_attacker_that_its_scenarios_name() {
    let holding = |cases| {
        let cases = each(each(cases, "own", true.into()), "guarantee", "mine".into());
        let user = User::new();
        user.columns(&[&user.file(run(1, &cases))])[0]["holds_against"]["mine"].clone()
    };
    let named = both("named", ROOT_USER, "pass");
    assert_eq!(label(&holding(named.clone())), ROOT_USER);
    assert_eq!(
        label(&holding([named, vec![case("a", "fail")]].concat())),
        "none"
    );
    assert!(holding(vec![case("a", "pass")]).is_null());
}

#[test]
fn the_cases_decide_and_not_a_stored_summary() {
    let claim = json!({"attacker": ROOT_USER, "measured": true, "partly_run": false});
    let first_release = run(1, &[case("a", "pass")]);
    assert_eq!(held(first_release.clone()), RUN_USER);
    assert_eq!(
        held(with(first_release, "holds_against.lan-unreachable", claim)),
        RUN_USER
    );
}

#[test]
fn the_history_keeps_a_level_until_a_run_takes_it_away() {
    let full = || two_levels(1, "pass", "pass");
    let other_lever = |run| with(run, "lever_version", "9.0.0");
    let without_the_scenario = run(2, &both("user", RUN_USER, "pass"));
    for (runs, expected) in [
        ([full(), quick(2)], ROOT_USER),
        ([full(), two_levels(2, "pass", "skipped")], ROOT_USER),
        ([full(), two_levels(2, "pass", "fail")], RUN_USER),
        ([two_levels(1, "pass", "fail"), quick(2)], RUN_USER),
        ([full(), other_lever(quick(2))], RUN_USER),
        (
            [full(), other_lever(two_levels(2, "pass", "skipped"))],
            RUN_USER,
        ),
        ([full(), other_lever(without_the_scenario)], RUN_USER),
    ] {
        assert_eq!(held_in_history(&runs), expected, "{runs:?}");
    }
}

#[test]
fn each_column_shows_its_own_attacker_in_every_format() {
    let user = User::new();
    let backend = |name: &str, run| user.file(with(run, "subject.backend", name));
    let files = [
        backend("a", two_levels(1, "pass", "pass")),
        backend("b", run(1, &both("user", RUN_USER, "pass"))),
        backend("c", two_levels(1, "pass", "fail")),
        backend(
            "d",
            run(
                1,
                &each(both("mine", ROOT_USER, "pass"), "own", true.into()),
            ),
        ),
    ];
    let [a, b, c, d] = files.each_ref().map(String::as_str);
    let matrix = |format| user.matrix(&[a, b, c, d, "--format", format]).stdout;
    for format in ["table", "markdown"] {
        snapshot(&format!("attackers-{format}"), &matrix(format));
    }
    let (html, junit) = (matrix("html"), matrix("junit"));
    for (attacker, count) in [(ROOT_USER, 1), (RUN_USER, 2)] {
        let line = format!("<small>holds against {attacker}</small>");
        assert_eq!(html.matches(&line).count(), count, "{attacker}");
        let property = format!(r#"name="lan-unreachable holds against" value="{attacker}""#);
        assert_eq!(junit.matches(&property).count(), count, "{attacker}");
    }
}

#[test]
fn a_drop_is_a_regression_even_if_no_verdict_is_worse() {
    let old = two_levels(1, "pass", "pass");
    let weakened = run(
        2,
        &[
            both("user", RUN_USER, "pass"),
            both("root", RUN_USER, "pass"),
        ]
        .concat(),
    );
    let unproven = and(
        two_levels(2, "pass", "pass"),
        both("new", ROOT_USER, "inconclusive"),
    );
    for new in [
        &weakened,
        &unproven,
        &quick(2),
        &two_levels(2, "pass", "fail"),
    ] {
        let output = diff(&old, new, "json");
        let change = &output.json()["holds_against"][0];
        assert_eq!(
            (output.code, &change["kind"]),
            (1, &json!("regressed")),
            "{new}"
        );
        assert_eq!(
            [label(&change["old"]), label(&change["new"])],
            [ROOT_USER, RUN_USER]
        );
    }
    for format in ["table", "markdown"] {
        snapshot(
            &format!("attacker-drop-{format}"),
            &diff(&old, &weakened, format).stdout,
        );
    }
}

#[test]
fn a_rise_from_the_first_release_is_an_improvement() {
    let old = run(1, &[case("user", "pass")]);
    let new = two_levels(2, "pass", "pass");
    let output = diff(&old, &new, "table");
    let line = "better  lan-unreachable holds against: run user -> guest root";
    assert!(
        output.code == 0 && output.stdout.contains(line),
        "{}",
        output.stdout
    );
    assert_eq!(diff(&new, &new, "json").json()["holds_against"], json!([]));
}

#[test]
fn a_copy_from_the_other_posture_is_no_rise() {
    let (mut old, mut new) = (two_levels(1, "pass", "pass"), two_levels(2, "pass", "pass"));
    old["results"][3]["verdict"] = "fail".into();
    new["results"][3]["measured_in"] = "open".into();
    assert_eq!(
        diff(&old, &new, "json").json()["holds_against"][0]["kind"],
        "not-rerun"
    );
}
