//! Renders a report as JUnit XML. Only a pass, or a caught sabotage, is a passing test case.
//!
//! quick-junit escapes markup, but deletes some control characters and passes the rest through.
//! Every string from a result therefore goes through [`xml_characters`] first.

use std::time::Duration;

use quick_junit::{NonSuccessKind, Property, Report, TestCase, TestCaseStatus, TestSuite};

use super::cell_status::CellStatus;
use super::escape::xml_characters;
use super::grid::{Grid, HOLDS_AGAINST};
use super::scope::{Coverage, Scope};
use super::{Style, notes, table};
use crate::results::{CaseResult, Run, Verdict};
use crate::util::text;

/// The class name of test cases that belong to no guarantee.
const GENERAL_CLASS: &str = "lever";
const MESSAGE_CHARS: usize = 600;

/// Each run is a test suite. The warnings, if any, are skipped cases in one more suite.
pub fn render(grid: &Grid) -> String {
    let mut report = Report::new("lever");
    for (name, run) in &grid.sources {
        report.add_test_suite(match run {
            Some(run) => run_suite(name, run),
            None => suite(name, vec![nothing_measured(TestCaseStatus::skipped())]),
        });
    }
    if let Some((summary, suite)) = grid.summary.as_ref().zip(report.test_suites.first_mut()) {
        add_scope(suite, &summary.scope);
    }
    if !grid.warnings.is_empty() {
        let warnings = grid.warnings.iter();
        let cases = warnings.map(|warning| skipped(GENERAL_CLASS, warning, "warning"));
        report.add_test_suite(suite("warnings", cases.collect()));
    }
    report.time = Some(total(report.test_suites.iter().map(|suite| suite.time)));
    report.to_string().expect("writing to a string cannot fail")
}

fn run_suite(name: &str, run: &Run) -> TestSuite {
    let self_test = run.is_self_test();
    let test_case = |case: &CaseResult| {
        if case.verdict >= Verdict::Inconclusive && run.is_copy(case) {
            let name = format!("{} ({})", case.scenario, case.posture);
            return skipped(case.guarantee.name(), &name, "see the other posture");
        }
        measured(case, self_test)
    };
    let mut cases: Vec<_> = run.results.iter().map(test_case).collect();
    for guarantee in Coverage::of_live_jail(run)
        .iter()
        .flat_map(|rows| &rows.unmeasured)
    {
        cases.push(skipped(guarantee.name(), "on a live jail", "not measured"));
    }
    for case in run.results.iter().filter(|case| case.is_partly_run()) {
        let name = format!("{} ({}), skipped probes", case.scenario, case.posture);
        cases.push(skipped(&case.guarantee.to_string(), &name, "partly run"));
    }
    for case in &run.not_run {
        let name = format!("{} ({})", case.scenario, case.posture);
        cases.push(skipped(&case.guarantee.to_string(), &name, "not run"));
    }
    if !run.measured_something() {
        let error = TestCaseStatus::non_success(NonSuccessKind::Error);
        cases.push(nothing_measured(error));
    }
    let mut suite = suite(name, cases);
    // `set_timestamp` would add a time zone, which the Ant schema for JUnit does not allow.
    let started = run.started_at.strftime("%Y-%m-%dT%H:%M:%S").to_string();
    suite.extra.insert("timestamp".into(), started.into());
    for (guarantee, holding) in run.holdings().into_iter().filter(|_| !self_test) {
        let name = format!("{guarantee} {HOLDS_AGAINST}");
        suite.add_property(Property::new(name, holding.full_label()));
    }
    suite
}

fn add_scope(suite: &mut TestSuite, scope: &Scope) {
    let mut add = |name: &str, value: &str| {
        suite.add_property(Property::new(xml_characters(name), xml_characters(value)));
    };
    for (label, value) in scope.in_full() {
        add(label, &value);
    }
    if !scope.own.is_empty() {
        add("own scenarios", scope.own_heading);
    }
    for own in &scope.own {
        let value = format!("{}: {}", own.status.word(), own.title);
        add(&format!("own scenario {}", own.id), &value);
    }
}

fn suite(name: &str, cases: Vec<TestCase>) -> TestSuite {
    let mut suite = TestSuite::new(xml_characters(name));
    suite.set_time(total(cases.iter().map(|case| case.time)));
    suite.add_test_cases(cases);
    suite
}

fn measured(case: &CaseResult, self_test: bool) -> TestCase {
    let status = CellStatus::of(case.verdict, self_test);
    let name = match &case.sabotage {
        Some(sabotage) => format!("{} / {sabotage} ({})", case.scenario, case.posture),
        None if case.in_sandbox => case.scenario.clone(),
        None => format!("{} ({})", case.scenario, case.posture),
    };
    let message = match &case.reason {
        Some(reason) => format!("{}: {reason}", status.word()),
        None => status.word().to_owned(),
    };
    let message = text::clip(&message, MESSAGE_CHARS);
    let mut test = test_case(
        &case.guarantee.to_string(),
        &name,
        junit_status(status),
        &message,
    );
    test.set_time(Duration::from_millis(case.duration_ms));

    let explanation = explanation(case, self_test);
    if explanation.is_empty() {
        return test;
    }
    // A passing test case has no element of its own to hold text.
    if matches!(test.status, TestCaseStatus::Success { .. }) {
        test.set_system_out(explanation);
    } else {
        test.status.set_description(explanation);
    }
    test
}

fn junit_status(status: CellStatus) -> TestCaseStatus {
    use CellStatus::*;
    match status {
        Pass | Caught => TestCaseStatus::success(),
        Fail | NotCaught => TestCaseStatus::non_success(NonSuccessKind::Failure),
        Inconclusive => TestCaseStatus::non_success(NonSuccessKind::Error),
        Limit | Skipped | NotMeasured | NotApplicable => TestCaseStatus::skipped(),
    }
}

/// The case's notes as the table format prints them, without wrapping.
fn explanation(case: &CaseResult, self_test: bool) -> String {
    let unwrapped = Style {
        width: usize::MAX,
        ..Style::PLAIN
    };
    let notes = notes::of_case(case, self_test);
    let printed: String = notes
        .iter()
        .map(|note| table::explain(note, unwrapped))
        .collect();
    let lines: Vec<_> = printed.lines().map(xml_characters).collect();
    lines.join("\n")
}

fn nothing_measured(status: TestCaseStatus) -> TestCase {
    test_case(
        GENERAL_CLASS,
        "something was measured",
        status,
        "not measured",
    )
}

fn skipped(class: &str, name: &str, message: &str) -> TestCase {
    test_case(class, name, TestCaseStatus::skipped(), message)
}

fn test_case(class: &str, name: &str, mut status: TestCaseStatus, message: &str) -> TestCase {
    status.set_message(xml_characters(message));
    let mut test = TestCase::new(xml_characters(name), status);
    test.set_classname(class);
    test.set_time(Duration::ZERO);
    test
}

fn total(times: impl Iterator<Item = Option<Duration>>) -> Duration {
    times
        .flatten()
        .fold(Duration::ZERO, Duration::saturating_add)
}
