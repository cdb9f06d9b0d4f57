//! The rows and cells of a report, independent of the output format.

use std::collections::{BTreeMap, BTreeSet};

use super::cell_status::CellStatus;
use super::run_summary::RunSummary;
use super::style::Tone;
use super::{run_kind, sandbox_rows};
use crate::policy::Posture;
use crate::results::{CaseResult, Guarantee, Holding, Mode, NotRun, Run};

pub const POSTURES: [Posture; 2] = [Posture::Open, Posture::Closed];

pub const HOLDS_AGAINST: &str = "holds against";

pub struct Grid<'a> {
    pub title: String,
    /// One line for each run, saying where and when it was measured.
    pub about: Vec<String>,
    pub warnings: Vec<String>,
    /// The heading of the first column: `guarantee`, or `scenario` in a self-test.
    pub row_heading: &'static str,
    /// The heading of the column that holds [`Row::qualifier`]. The matrix has no such column.
    pub qualifier_heading: Option<&'static str>,
    /// The lines of each column's heading.
    pub headings: Vec<Vec<String>>,
    pub rows: Vec<Row<'a>>,
    /// Each source's name and run. The run is `None` for a backend that was never measured.
    pub sources: Vec<(String, Option<&'a Run>)>,
    /// Present in the report of a single run, and absent in the matrix.
    pub summary: Option<RunSummary>,
}

pub struct Row<'a> {
    pub name: String,
    /// The guarantee's promise, or the title of a sandbox's scenario. A self-test's rows have none.
    pub promise: Option<&'a str>,
    /// The text of the second column: what the guarantee held against in this run, the sabotage in a
    /// self-test, or the scenario for a sandbox.
    pub qualifier: String,
    pub cells: Vec<Cell<'a>>,
}

pub struct Cell<'a> {
    /// One part for the whole cell, or one for each posture if their statuses differ.
    pub parts: Vec<Part>,
    pub cases: Vec<&'a CaseResult>,
    pub not_run: Vec<&'a NotRun>,
    pub self_test: bool,
    /// What the guarantee held against in this column. Only the matrix's cells have this.
    pub holding: Option<Holding>,
}

/// One line of a cell. `posture` is `None` if the line covers the whole cell.
#[derive(Clone, Copy)]
pub struct Part {
    pub posture: Option<Posture>,
    pub status: CellStatus,
    pub partly_run: bool,
}

impl<'a> Grid<'a> {
    pub fn of_run(run: &'a Run) -> Self {
        let present = run
            .results
            .iter()
            .map(|case| case.posture)
            .chain(run.not_run.iter().map(|unselected| unselected.posture));
        let present: BTreeSet<_> = present.collect();
        // `lever verify` measures a live jail, which has only one posture. Other runs show both
        // postures, so that the reader sees if one was left out.
        let live = matches!(run.mode, Mode::Verify | Mode::Policy)
            && !present.is_empty()
            && !run.is_self_test();
        let postures: Vec<_> = POSTURES
            .into_iter()
            .filter(|posture| !live || present.contains(posture))
            .collect();
        let self_test = run.is_self_test();
        let guarantee_row = |guarantee| {
            let cells = postures
                .iter()
                .map(|&posture| Cell::of_guarantee(Some(run), guarantee, &[posture]));
            Row {
                qualifier: run
                    .holding(guarantee)
                    .map(Holding::label)
                    .unwrap_or_default(),
                ..Row::of_guarantee(guarantee, cells.collect())
            }
        };
        let stand_in =
            "The backend was a stand-in made for tests. This run measures no real backend.";
        let mut grid = Self {
            title: run_kind::display_name(run),
            about: vec![format!(
                "{}, {}",
                run.started_at.strftime("%Y-%m-%d %H:%M UTC"),
                describe_environment(run)
            )],
            warnings: run
                .subject
                .stand_in
                .then(|| stand_in.to_owned())
                .into_iter()
                .collect(),
            row_heading: if self_test { "scenario" } else { "guarantee" },
            qualifier_heading: Some(if self_test { "sabotage" } else { HOLDS_AGAINST }),
            headings: postures
                .iter()
                .map(|posture| vec![posture.to_string()])
                .collect(),
            rows: if self_test {
                sabotage_rows(run)
            } else if run.mode == Mode::Policy {
                let checked = BTreeSet::from_iter(run.results.iter().map(|case| case.guarantee));
                checked.into_iter().map(guarantee_row).collect()
            } else {
                guarantees([run]).into_iter().map(guarantee_row).collect()
            },
            sources: vec![(run_kind::display_name(run), Some(run))],
            summary: Some(RunSummary::of(run)),
        };
        if run.is_of_sandbox() {
            grid.qualifier_heading = Some(sandbox_rows::QUALIFIER);
            grid.headings = vec![vec!["verdict".to_owned()]];
            grid.rows = sandbox_rows::of(&[run]);
        }
        grid
    }

    pub fn runs(&self) -> impl Iterator<Item = (&str, &'a Run)> {
        self.sources
            .iter()
            .filter_map(|(name, run)| Some((name.as_str(), (*run)?)))
    }
}

impl<'a> Row<'a> {
    pub fn of_guarantee(guarantee: Guarantee, cells: Vec<Cell<'a>>) -> Self {
        Self {
            name: guarantee.to_string(),
            promise: Some(guarantee.promise()),
            qualifier: String::new(),
            cells,
        }
    }
}

impl<'a> Cell<'a> {
    pub fn of_guarantee(run: Option<&'a Run>, guarantee: Guarantee, postures: &[Posture]) -> Self {
        if let Some(run) = run.filter(|run| run.is_of_sandbox()) {
            return Self::of_sandbox(run, guarantee, None);
        }
        let here = |found, posture| found == guarantee && postures.contains(&posture);
        let cases = run
            .iter()
            .flat_map(|run| &run.results)
            .filter(|case| here(case.guarantee, case.posture));
        let not_run = run
            .iter()
            .flat_map(|run| &run.not_run)
            .filter(|unselected| here(unselected.guarantee, unselected.posture));
        let self_test = run.is_some_and(Run::is_self_test);
        let mut cell = Self {
            parts: Vec::new(),
            cases: cases.collect(),
            not_run: not_run.collect(),
            self_test,
            holding: None,
        };
        let mut parts: Vec<_> = postures.iter().map(|&posture| cell.part(posture)).collect();
        parts.retain(|part| {
            part.status != CellStatus::NotMeasured
                || part.posture.is_some_and(|at| guarantee.is_promised_in(at))
        });
        cell.parts = match parts.first() {
            None => vec![Part {
                posture: None,
                status: CellStatus::NotApplicable,
                partly_run: false,
            }],
            Some(first)
                if parts
                    .iter()
                    .all(|part| part.appearance() == first.appearance()) =>
            {
                vec![Part {
                    posture: None,
                    ..*first
                }]
            }
            Some(_) => parts,
        };
        cell
    }

    /// A sandbox's result in one scenario, or else in the whole guarantee.
    pub fn of_sandbox(run: &'a Run, guarantee: Guarantee, scenario: Option<&str>) -> Self {
        let here =
            |found, id: &str| found == guarantee && scenario.is_none_or(|wanted| wanted == id);
        let (cases, not_run) = (run.results.iter(), run.not_run.iter());
        let mut cell = Self {
            parts: Vec::new(),
            cases: cases
                .filter(|case| here(case.guarantee, &case.scenario))
                .collect(),
            not_run: not_run
                .filter(|case| here(case.guarantee, &case.scenario))
                .collect(),
            self_test: false,
            holding: None,
        };
        let mut part = Part {
            posture: None,
            ..cell.part(Posture::Closed)
        };
        if scenario.is_none() && cell.cases.is_empty() && cell.not_run.is_empty() {
            part.status = CellStatus::NotApplicable;
        }
        // A kernel of its own does not show that a hardware hypervisor runs that kernel.
        part.partly_run |= scenario.is_none()
            && guarantee == Guarantee::HypervisorBoundary
            && part.status == CellStatus::Pass;
        cell.parts.push(part);
        cell
    }

    /// The line under the verdict. Without an attacker, only a pass needs one.
    pub fn attacker_line(&self) -> Option<String> {
        let holding = self.holding?;
        let passed = self
            .parts
            .iter()
            .any(|part| part.status == CellStatus::Pass);
        match holding.attacker {
            Some(attacker) => Some(format!("{HOLDS_AGAINST} {attacker}")),
            None => (passed && !holding.measured).then(|| "attacker not measured".to_owned()),
        }
    }

    pub fn tone(&self) -> Tone {
        let has = |tone| self.parts.iter().any(|part| part.tone() == tone);
        [Tone::Bad, Tone::Caution, Tone::Quiet]
            .into_iter()
            .find(|&tone| has(tone))
            .unwrap_or(Tone::Good)
    }

    /// Sums up the cell's cases in one posture.
    pub fn part(&self, posture: Posture) -> Part {
        let cases = self.cases.iter().filter(|case| case.posture == posture);
        let lacks_probes = cases.clone().any(|case| case.is_partly_run());
        let (skipped, measured): (Vec<_>, Vec<_>) = cases
            .map(|case| CellStatus::of(case.verdict, self.self_test))
            .partition(|status| *status == CellStatus::Skipped);
        let worst = measured.into_iter().max();
        let left_out = !skipped.is_empty()
            || self
                .not_run
                .iter()
                .any(|unselected| unselected.posture == posture);
        let partly_run = worst.is_some() && (left_out || lacks_probes);
        Part {
            posture: Some(posture),
            status: worst.unwrap_or(CellStatus::NotMeasured),
            partly_run,
        }
    }
}

impl Part {
    pub fn label(&self) -> String {
        let posture = self
            .posture
            .map(|posture| format!("{posture}: "))
            .unwrap_or_default();
        format!(
            "{posture}{}{}",
            self.status.word(),
            if self.partly_run { " (partly run)" } else { "" }
        )
    }

    pub fn tone(&self) -> Tone {
        self.status.tone()
    }

    fn appearance(&self) -> (CellStatus, bool) {
        (self.status, self.partly_run)
    }
}

/// The rows for these runs: all of Lever's guarantees, and then the user's own.
pub fn guarantees<'a>(runs: impl IntoIterator<Item = &'a Run>) -> BTreeSet<Guarantee> {
    let named = runs.into_iter().flat_map(Run::guarantees);
    named.chain(Guarantee::ALL).collect()
}

pub fn describe_environment(run: &Run) -> String {
    let subject = &run.subject;
    let sealed = if subject.sealed {
        "sealed"
    } else {
        "not sealed"
    };
    let (os, arch, kernel) = (&subject.host_os, &subject.arch, &subject.guest_kernel);
    format!(
        "{os} {arch}, {sealed}, guest {kernel}, Lever {}",
        run.lever_version
    )
}

/// A self-test has a row for each pair of scenario and sabotage.
fn sabotage_rows(run: &Run) -> Vec<Row<'_>> {
    let mut groups = BTreeMap::<_, Vec<&CaseResult>>::new();
    for case in &run.results {
        groups
            .entry((&case.scenario, &case.sabotage))
            .or_default()
            .push(case);
    }
    let cell = |scenario: &String, cases: &[_], posture| {
        let cases = cases
            .iter()
            .copied()
            .filter(|case: &&CaseResult| case.posture == posture)
            .collect();
        let not_run = run
            .not_run
            .iter()
            .filter(|unselected| unselected.scenario == *scenario && unselected.posture == posture);
        let mut cell = Cell {
            parts: Vec::new(),
            cases,
            not_run: not_run.collect(),
            self_test: true,
            holding: None,
        };
        let mut part = Part {
            posture: None,
            ..cell.part(posture)
        };
        if cell.cases.is_empty() && cell.not_run.is_empty() {
            part.status = CellStatus::NotApplicable;
        }
        cell.parts.push(part);
        cell
    };
    let rows = groups.into_iter().map(|((scenario, sabotage), cases)| Row {
        name: scenario.clone(),
        promise: None,
        qualifier: sabotage.clone().unwrap_or_default(),
        cells: POSTURES
            .map(|posture| cell(scenario, &cases, posture))
            .into(),
    });
    rows.collect()
}
