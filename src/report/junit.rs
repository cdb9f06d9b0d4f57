//! The report as JUnit XML. Only a pass, or a caught sabotage, is a passing test case.

use super::escape::markup;
use super::grid::Grid;
use super::standing::Standing;
use super::{Style, notes, table};
use crate::results::{Entry, Run};
use crate::util::text;

pub fn render(grid: &Grid) -> String {
    let mut suites = String::new();
    let mut all = Vec::new();
    for (name, run) in &grid.sources {
        let cases = run.map_or_else(|| vec![Case::of_nothing(SKIPPED)], cases);
        let started = run.map(|run| {
            format!(
                " timestamp=\"{}\"",
                run.started_at.strftime("%Y-%m-%dT%H:%M:%S")
            )
        });
        suites += &suite(name, &started.unwrap_or_default(), &cases);
        all.extend(cases);
    }
    if !grid.warnings.is_empty() {
        let cases: Vec<_> = grid
            .warnings
            .iter()
            .map(|warning| Case::of_warning(warning))
            .collect();
        suites += &suite("warnings", "", &cases);
        all.extend(cases);
    }
    let declaration = r#"<?xml version="1.0" encoding="UTF-8"?>"#;
    format!(
        "{declaration}\n<testsuites name=\"lever\" {}>\n{suites}</testsuites>\n",
        totals(&all)
    )
}

const FAILURE: &str = "failure";
const ERROR: &str = "error";
const SKIPPED: &str = "skipped";

#[derive(Default)]
struct Case {
    class: String,
    name: String,
    duration_ms: u64,
    /// The element that marks a case that did not pass.
    mark: Option<&'static str>,
    message: String,
    explanation: String,
}

fn suite(name: &str, attributes: &str, cases: &[Case]) -> String {
    let body: String = cases.iter().map(Case::xml).collect();
    format!(
        "  <testsuite name=\"{}\" {}{attributes}>\n{body}  </testsuite>\n",
        markup(name),
        totals(cases)
    )
}

fn cases(run: &Run) -> Vec<Case> {
    let self_test = run.is_self_test();
    let mut cases: Vec<_> = run
        .results
        .iter()
        .map(|entry| Case::of_entry(entry, self_test))
        .collect();
    cases.extend(
        run.results
            .iter()
            .filter(|entry| entry.is_partly_run())
            .map(|entry| Case {
                class: entry.guarantee.to_string(),
                name: format!("{} ({}), skipped probes", entry.scenario, entry.posture),
                mark: Some(SKIPPED),
                message: "partly run".to_owned(),
                ..Case::default()
            }),
    );
    cases.extend(run.not_run.iter().map(|left| Case {
        class: left.guarantee.to_string(),
        name: format!("{} ({})", left.scenario, left.posture),
        mark: Some(SKIPPED),
        message: "not run".to_owned(),
        ..Case::default()
    }));
    if !run.measured_something() {
        cases.push(Case::of_nothing(ERROR));
    }
    cases
}

impl Case {
    fn of_entry(entry: &Entry, self_test: bool) -> Self {
        let standing = Standing::of(entry.verdict, self_test);
        let suffix = |text: &Option<String>, joint| {
            text.as_ref()
                .map(|text| format!("{joint}{text}"))
                .unwrap_or_default()
        };
        let unwrapped = Style {
            width: usize::MAX,
            ..Style::PLAIN
        };
        Self {
            class: entry.guarantee.to_string(),
            name: format!(
                "{}{} ({})",
                entry.scenario,
                suffix(&entry.sabotage, " / "),
                entry.posture
            ),
            duration_ms: entry.duration_ms,
            mark: match standing {
                Standing::Pass | Standing::Caught => None,
                Standing::Fail | Standing::NotCaught => Some(FAILURE),
                Standing::Inconclusive => Some(ERROR),
                Standing::Limit
                | Standing::Skipped
                | Standing::NotMeasured
                | Standing::NotApplicable => Some(SKIPPED),
            },
            message: text::clip(
                &format!("{}{}", standing.word(), suffix(&entry.reason, ": ")),
                600,
            ),
            explanation: notes::of_entry(entry, self_test)
                .iter()
                .map(|note| table::explain(note, unwrapped))
                .collect(),
        }
    }

    fn of_nothing(mark: &'static str) -> Self {
        let (class, name) = ("lever".to_owned(), "something was measured".to_owned());
        Self {
            class,
            name,
            mark: Some(mark),
            message: "not measured".to_owned(),
            ..Self::default()
        }
    }

    fn of_warning(warning: &str) -> Self {
        let (class, name) = ("lever".to_owned(), warning.to_owned());
        Self {
            class,
            name,
            mark: Some(SKIPPED),
            message: "warning".to_owned(),
            ..Self::default()
        }
    }

    fn xml(&self) -> String {
        let (class, name, time) = (
            markup(&self.class),
            markup(&self.name),
            seconds(self.duration_ms),
        );
        let head = format!("    <testcase classname=\"{class}\" name=\"{name}\" time=\"{time}\"");
        let body = self
            .explanation
            .lines()
            .map(markup)
            .collect::<Vec<_>>()
            .join("\n");
        let child = match self.mark {
            Some(mark) => format!(
                "<{mark} message=\"{}\">{body}</{mark}>",
                markup(&self.message)
            ),
            None if body.is_empty() => return head + "/>\n",
            None => format!("<system-out>{body}</system-out>"),
        };
        format!("{head}>\n      {child}\n    </testcase>\n")
    }
}

fn totals(cases: &[Case]) -> String {
    let [failures, errors, skipped] = [FAILURE, ERROR, SKIPPED]
        .map(|mark| cases.iter().filter(|case| case.mark == Some(mark)).count());
    let time = seconds(
        cases
            .iter()
            .fold(0, |sum, case| case.duration_ms.saturating_add(sum)),
    );
    let tests = cases.len();
    format!(
        r#"tests="{tests}" failures="{failures}" errors="{errors}" skipped="{skipped}" time="{time}""#
    )
}

fn seconds(ms: u64) -> String {
    format!("{}.{:03}", ms / 1000, ms % 1000)
}
