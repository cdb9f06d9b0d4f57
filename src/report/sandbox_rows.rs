//! The rows of a report on sandboxes that `lever measure` has measured.
//!
//! Such a sandbox often keeps one part of a guarantee and not another, so each scenario gets a row.

use std::collections::BTreeMap;

use super::grid::{self, Cell, Row};
use crate::results::{Guarantee, Run};

pub const QUALIFIER: &str = "scenario";

/// A guarantee that none of the runs has a scenario for gets one row of `n/a`.
pub fn of<'a>(runs: &[&'a Run]) -> Vec<Row<'a>> {
    let mut scenarios = BTreeMap::<Guarantee, BTreeMap<&str, Option<&str>>>::new();
    for run in runs {
        let left_out = run
            .not_run
            .iter()
            .map(|case| (case.guarantee, &case.scenario, None));
        let ran = run
            .results
            .iter()
            .map(|case| (case.guarantee, &case.scenario, Some(&*case.title)));
        for (guarantee, id, title) in left_out.chain(ran) {
            let known = scenarios
                .entry(guarantee)
                .or_default()
                .entry(id)
                .or_default();
            *known = title.or(*known);
        }
    }
    let mut rows = Vec::new();
    for (&guarantee, titles) in &scenarios {
        rows.extend(titles.iter().map(|(&id, &title)| {
            Row {
                name: guarantee.to_string(),
                promise: title,
                qualifier: id.to_owned(),
                cells: runs
                    .iter()
                    .map(|run| Cell::of_sandbox(run, guarantee, Some(id)))
                    .collect(),
            }
        }));
    }
    let guarantees = grid::guarantees(runs.iter().copied()).into_iter();
    rows.extend(
        guarantees
            .filter(|guarantee| !scenarios.contains_key(guarantee))
            .map(|guarantee| {
                let cells = runs
                    .iter()
                    .map(|run| Cell::of_sandbox(run, guarantee, None));
                Row::of_guarantee(guarantee, cells.collect())
            }),
    );
    rows
}
