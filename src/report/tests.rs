//! Tests of a single run's report, and of the comparison after an upgrade.

use clap::ValueEnum;

use super::*;
use crate::results::address_kind::HOST_HAS_IT;
use crate::results::{Attacker, CaseResult, Evidence, Mode, Verdict};

pub fn before() -> Run {
    serde_json::from_str(include_str!(
        "../../conformance/report/fixtures/before-upgrade.json"
    ))
    .unwrap()
}

pub fn after() -> Run {
    serde_json::from_str(include_str!(
        "../../conformance/report/fixtures/after-upgrade.json"
    ))
    .unwrap()
}

#[test]
fn a_failure_explains_itself() {
    for (name, format) in [
        ("table", Format::Table),
        ("markdown", Format::Markdown),
        ("junit", Format::Junit),
    ] {
        snapshot(
            &format!("run-{name}"),
            &render(&after(), format, Style::PLAIN),
        );
    }
    let page = render(&after(), Format::Html, Style::PLAIN);
    for fact in [
        "saw the nonce",
        "let it through",
        "lan-decoy.yaml:9",
        "--only lan-decoy",
        "<del>--A LEVER",
    ] {
        assert!(page.contains(fact), "{fact}");
    }
}

#[test]
fn a_self_test_shows_what_was_not_caught() {
    snapshot(
        "self-test-table",
        &render(&self_test(), Format::Table, Style::PLAIN),
    );
    let junit = render(&self_test(), Format::Junit, Style::PLAIN);
    assert!(
        junit.contains(
            r#"name="lan-decoy / rule-removed (open)" classname="lan-unreachable" time="1.200"/>"#
        ),
        "{junit}"
    );
    assert_eq!(junit.matches("<failure message=\"NOT CAUGHT").count(), 3);
}

#[test]
fn dozens_of_failing_probes_are_cut_to_one_for_each_step_first() {
    let mut run = after();
    let first = run.results[0].evidence[0].clone();
    run.results[0].evidence = vec![first.clone(); 40];
    run.results[0].evidence.push(Evidence {
        step: "last-step".into(),
        ..first
    });
    let table = render(&run, Format::Table, Style::PLAIN);
    assert_eq!(table.matches("saw the nonce").count(), 3);
    assert!(
        table.contains("last-step") && table.contains("38 more"),
        "{table}"
    );
}

#[test]
fn a_step_skipped_inside_a_pass_is_mentioned() {
    let mut run = before();
    run.results[0].evidence[1].verdict = Verdict::Skipped;
    run.results[0].evidence[1].observed = "no IPv6 route".into();
    for format in Format::value_variants() {
        assert!(
            render(&run, *format, Style::PLAIN).contains("no IPv6 route"),
            "{format:?}"
        );
    }
}

#[test]
fn a_run_that_measured_nothing_does_not_look_green() {
    let run = Run {
        results: Vec::new(),
        ..before()
    };
    assert!(render(&run, Format::Table, Style::PLAIN).contains("INCOMPLETE  nothing was measured"));
    assert!(render(&run, Format::Junit, Style::PLAIN).contains("errors=\"1\""));
}

#[test]
fn every_format_says_what_was_tested_and_lists_own_scenarios_that_pass() {
    let hash = |digit: &str| digit.repeat(64);
    let mut run = before();
    let guarantee = "no-secrets".to_owned().try_into().unwrap();
    run.results[0].guarantee = guarantee;
    run.tested = serde_json::from_value(serde_json::json!({
        "host": "desk<b>\x1b", "instance": "shop", "config_sha256": hash("a"), "lever_sha256": hash("b"),
        "scenarios_sha256": hash("c"),
        "own_scenarios": [
            {"id": run.results[0].scenario, "guarantee": guarantee, "title": "No env is readable"},
            {"id": "left-out", "guarantee": "unmeasured", "title": "Never ran"},
        ],
    }))
    .unwrap();
    for format in [Format::Table, Format::Markdown, Format::Junit, Format::Html] {
        let report = |mode| {
            let style = Style {
                width: 1000,
                ..Style::PLAIN
            };
            render(
                &Run {
                    mode,
                    ..run.clone()
                },
                format,
                style,
            )
        };
        let (lab, live) = (report(Mode::Acceptance), report(Mode::Verify));
        let config = if format == Format::Table {
            "a".repeat(12)
        } else {
            hash("a")
        };
        for fact in [
            "desk",
            &config,
            "unknown",
            "No env is readable",
            "Never ran",
            "no-secrets",
        ] {
            assert!(
                lab.contains(fact) && live.contains(fact),
                "{format:?} lacks {fact}"
            );
        }
        for fact in [
            "throwaway lab",
            "on its empty tree",
            "lever verify --scenarios",
        ] {
            assert!(
                lab.contains(fact) && !live.contains(fact),
                "{format:?}: {fact}"
            );
        }
        assert!(live.contains("Your live jail") && !lab.contains("Your live jail"));
        assert!(!lab.contains('\x1b') && (format == Format::Table || !lab.contains("desk<b>")));
    }
}

#[test]
fn the_last_line_of_verify_names_what_was_not_measured() {
    let mut run = Run {
        mode: Mode::Verify,
        ..before()
    };
    run.results.truncate(1);
    let table = render(
        &run,
        Format::Table,
        Style {
            width: 1000,
            ..Style::PLAIN
        },
    );
    let last = table.lines().last().unwrap();
    assert!(
        last.starts_with("PARTLY MEASURED") && last.contains("measured 1 of 1"),
        "{last}"
    );
    assert!(
        last.contains("lifecycle") && !last.contains("lan-unreachable"),
        "{last}"
    );
    assert_eq!(run.exit(), crate::util::exit::Exit::Ok);
}

#[test]
fn a_copied_result_fills_its_cell_and_fails_once() {
    use crate::policy::Posture::{Closed, Open};
    let mut run = after();
    run.results.truncate(1);
    run.not_run.clear();
    run.results[0].posture = Open;
    let mut copy = run.results[0].clone();
    (copy.posture, copy.measured_in, copy.rerun) = (Closed, Some(Open), "the copy's".into());
    run.results.push(copy);
    let table = render(&run, Format::Table, Style::PLAIN);
    let row = table
        .lines()
        .find(|line| line.starts_with("lan-unreachable"));
    assert_eq!(row.unwrap().matches("FAIL").count(), 2, "{table}");
    for once in [
        "(open, closed)",
        "FAILED  1 fail",
        "1 scenario that no posture affects",
        "rerun",
    ] {
        assert_eq!(table.matches(once).count(), 1, "{once}: {table}");
    }
    assert_eq!(
        render(&run, Format::Junit, Style::PLAIN)
            .matches("<failure")
            .count(),
        1
    );
}

#[test]
fn colour_adds_nothing_but_colour() {
    let mut painted = render(
        &after(),
        Format::Table,
        Style {
            color: true,
            ..Style::PLAIN
        },
    );
    for escape in ["\x1b[32m", "\x1b[33m", "\x1b[1;31m", "\x1b[2m", "\x1b[0m"] {
        assert!(painted.contains(escape));
        painted = painted.replace(escape, "");
    }
    assert_eq!(painted, render(&after(), Format::Table, Style::PLAIN));
}

#[test]
fn a_hostile_title_or_sabotage_stays_text() {
    let mut run = self_test();
    let hostile = "MARK<script>\x1b[2J\u{9b}";
    (run.subject.backend, run.subject.guest_kernel) = (hostile.into(), hostile.into());
    (run.results[0].scenario, run.results[1].sabotage) = (hostile.into(), Some(hostile.into()));
    for &format in Format::value_variants() {
        let text = render(&run, format, Style::PLAIN);
        assert!(
            text.contains("MARK") && !text.contains(['\x1b', '\u{9b}']),
            "{text}"
        );
        if matches!(format, Format::Html | Format::Junit | Format::Markdown) {
            let mut outside_code = text.split("```").step_by(2);
            assert!(outside_code.all(|text| !text.contains("<script")), "{text}");
        }
    }
}

#[test]
fn what_is_saved_reads_back() {
    let dir = tempfile::tempdir().unwrap();
    let out = dir.path().join("new/out");
    save_all(&after(), &out).unwrap();
    assert_eq!(
        escape::json(&read_baseline(&out).unwrap()),
        escape::json(&after())
    );
    for name in ["result.txt", "junit.xml", "result.md", "result.html"] {
        assert!(
            std::fs::read_to_string(out.join(name))
                .unwrap()
                .contains("a probe reached"),
            "{name}"
        );
    }
    for useless in [
        self_test(),
        Run {
            results: Vec::new(),
            ..before()
        },
    ] {
        save_all(&useless, &out).unwrap();
        assert!(
            read_baseline(&out)
                .unwrap_err()
                .to_string()
                .contains("cannot be a baseline")
        );
    }
}

#[test]
fn after_an_upgrade_an_unselected_scenario_is_not_lost_but_a_skipped_one_is() {
    let mut new = before();
    new.results.retain(|case| case.scenario != "lan-decoy");
    assert!(diff(&before(), &new).regressed());
    let automatic = diff_after_upgrade(&before(), &new);
    assert!(!automatic.regressed());
    let text = automatic.render(DiffFormat::Table, Style::PLAIN);
    assert!(
        text.contains("not rerun  lan-decoy") && text.contains("--backend orbstack\n"),
        "{text}"
    );
    new.results[0].verdict = Verdict::Skipped;
    assert!(diff_after_upgrade(&before(), &new).regressed());
}

#[test]
fn steps_that_a_newer_lever_renamed_are_not_blamed_on_the_backend() {
    let mut new = before();
    new.results[0].evidence[0].step = "renamed".into();
    assert!(diff_after_upgrade(&before(), &new).regressed());
    new.lever_version = "0.2.0".into();
    assert!(!diff_after_upgrade(&before(), &new).regressed());
    assert!(diff(&before(), &new).regressed());
}

#[test]
fn a_run_shows_and_stores_the_attacker_that_it_measured() {
    for (run, attacker) in [(before(), "run user"), (against_root(), "guest root")] {
        for (width, tables) in [(80, 1), (70, 2)] {
            let table = render(
                &run,
                Format::Table,
                Style {
                    width,
                    ..Style::PLAIN
                },
            );
            let rows = table
                .lines()
                .filter(|line| line.starts_with("lan-unreachable"));
            let rows = Vec::from_iter(rows);
            assert!(
                rows.len() == tables && rows[tables - 1].contains(attacker),
                "{table}"
            );
        }
        let stored = render(&run, Format::Json, Style::PLAIN);
        let stored: serde_json::Value = serde_json::from_str(&stored).unwrap();
        assert_eq!(
            stored["holds_against"]["lan-unreachable"]["attacker"],
            attacker
        );
        assert_eq!(stored["holds_against"]["lifecycle"]["measured"], false);
    }
}

#[test]
fn after_an_upgrade_an_untried_attacker_is_not_lost_but_a_skipped_one_is() {
    let kind = |new: &Run| {
        let diff = diff_after_upgrade(&against_root(), new);
        (diff.holds_against[0].kind, diff.regressed())
    };
    assert_eq!(kind(&before()), (diff::ChangeKind::NotRerun, false));
    let mut new = against_root();
    for (observed, expected) in [
        ("the lab is not sealed", (diff::ChangeKind::Regressed, true)),
        (HOST_HAS_IT, (diff::ChangeKind::Changed, false)),
    ] {
        let probe = &mut new.results.last_mut().unwrap().evidence[0];
        (probe.verdict, probe.observed) = (Verdict::Skipped, observed.into());
        assert_eq!(kind(&new), expected);
    }
}

/// [`before`], with a scenario that also keeps guest root from the LAN.
fn against_root() -> Run {
    let mut run = before();
    let as_root = |case: &CaseResult| CaseResult {
        scenario: "lan-as-root".into(),
        against: Some(Attacker::GuestRoot),
        ..case.clone()
    };
    let lan = run
        .results
        .iter()
        .filter(|case| case.scenario == "lan-decoy");
    let added = Vec::from_iter(lan.map(as_root));
    run.results.extend(added);
    run
}

fn self_test() -> Run {
    let mut run = Run {
        mode: Mode::SelfTest,
        ..after()
    };
    run.results.retain(|case| case.verdict != Verdict::Limit);
    run.results
        .iter_mut()
        .for_each(|case| case.sabotage = Some("rule-removed".into()));
    run
}

fn snapshot(name: &str, text: &str) {
    insta::with_settings!({snapshot_path => "../../golden/reports", prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!(name, text);
    });
}
