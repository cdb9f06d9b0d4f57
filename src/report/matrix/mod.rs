//! The guarantee matrix: runs side by side, with a column for each backend, version, accelerator
//! and kind of host.

mod column;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use column::{Column, Columns, Origin};
use serde_json::{Value, json};

use super::grid::{self, Cell, Grid, POSTURES, Row};
use super::merge::trusted_date;
use super::run_kind::RunKind;
use super::{Format, Style, escape, files, history, sandbox_rows, table};
use crate::results::{Guarantee, Holding, Run};

/// The path and text of each file in golden/results, embedded by build.rs.
const SHIPPED: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/shipped.rs"));
const JSON_SCHEMA: u32 = 1;
/// Lever's backends, in column order. A test in conformance/report checks this list.
const BACKENDS: [&str; 3] = ["qemu", "lima", "orbstack"];

const FEWER_SCENARIOS: &str = "A sandbox's column covers only the scenarios of `lever measure`. \
                               `lever matrix --sandboxes` shows each of them.";

pub struct Matrix {
    columns: Vec<Column>,
    /// Backends that get a column of "not measured".
    unmeasured: Vec<String>,
    warnings: Vec<String>,
}

impl Matrix {
    /// Builds the matrix from this machine's history and the shipped results.
    pub fn known() -> Result<Self> {
        let mut remembered = Columns::new(Origin::History);
        let mut warnings = Vec::new();
        for kind in [RunKind::Acceptance, RunKind::Sandbox] {
            warnings.extend(history::measurements(kind, |run| remembered.add(run))?);
        }
        let mut all = remembered.finish();
        all.extend(shipped_columns()?);
        Ok(Self {
            warnings,
            ..Self::of_every_backend(all)
        })
    }

    /// Like [`Self::known`], but with one column for each backend: the latest from the history, or
    /// else the latest shipped result.
    pub fn latest() -> Result<Self> {
        let mut matrix = Self::known()?;
        matrix.columns.retain(|column| !column.run.is_of_sandbox());
        matrix.columns.sort_by_key(|column| {
            let run = &column.run;
            let newest_first = std::cmp::Reverse(trusted_date(run));
            (
                backend_order(run),
                !run.measured_something(),
                column.origin,
                newest_first,
            )
        });
        matrix
            .columns
            .dedup_by_key(|column| column.run.subject.backend.clone());
        Ok(matrix)
    }

    /// The sandboxes in this machine's history.
    pub fn sandboxes() -> Result<Self> {
        let mut remembered = Columns::new(Origin::History);
        let warnings = history::measurements(RunKind::Sandbox, |run| remembered.add(run))?;
        let columns = remembered.finish();
        ensure!(
            !columns.is_empty(),
            "no sandbox has been measured here; run `lever measure`"
        );
        Ok(Self {
            columns,
            unmeasured: Vec::new(),
            warnings,
        })
    }

    pub fn shipped() -> Result<Self> {
        Ok(Self::of_every_backend(shipped_columns()?))
    }

    pub fn of_files(paths: &[PathBuf]) -> Result<Self> {
        let mut named = Columns::new(Origin::File);
        for path in paths {
            named.add(files::read(path)?);
        }
        let columns = named.finish();
        let stand_in = columns.iter().any(|column| column.run.subject.stand_in);
        let warning = stand_in.then(|| {
            "A stand-in is made for tests. Its column measures no real backend.".to_owned()
        });
        Ok(Self {
            columns,
            unmeasured: Vec::new(),
            warnings: warning.into_iter().collect(),
        })
    }

    pub fn render(&self, format: Format, style: Style) -> String {
        super::render_grid(
            &self.grid(),
            || escape::json(&self.to_json()),
            format,
            style,
        )
    }

    /// Renders only the table, without the notes that explain limits and failures.
    pub fn summary(&self, style: Style) -> String {
        table::summary(&self.grid(), style)
    }

    pub fn to_json(&self) -> Value {
        let describe = |id: Guarantee| json!({"id": id, "promise": id.promise(), "holds_against": id.attacker()});
        let guarantees = Vec::from_iter(self.guarantees().map(describe));
        json!({
            "matrix_schema": JSON_SCHEMA,
            "guarantees": guarantees,
            "columns": self.columns.iter().map(Column::to_json).collect::<Vec<_>>(),
            "not_measured": self.unmeasured,
            "warnings": self.warnings,
        })
    }

    fn guarantees(&self) -> impl Iterator<Item = Guarantee> {
        grid::guarantees(self.columns.iter().map(|column| &column.run)).into_iter()
    }

    fn of_every_backend(mut columns: Vec<Column>) -> Self {
        columns.sort_by_key(|column| (backend_order(&column.run), column.origin));
        let lacks = |name: &String| {
            let mut runs = columns.iter().map(|column| &column.run);
            runs.all(|run| run.is_of_sandbox() || run.subject.backend != *name)
        };
        Self {
            unmeasured: BACKENDS
                .map(String::from)
                .into_iter()
                .filter(lacks)
                .collect(),
            columns,
            warnings: Vec::new(),
        }
    }

    fn grid(&self) -> Grid<'_> {
        let host =
            |column: &Column| format!("{} {}", column.run.subject.host_os, column.run.subject.arch);
        let one_host = self
            .columns
            .windows(2)
            .all(|pair| host(&pair[0]) == host(&pair[1]));
        let headings = self
            .columns
            .iter()
            .map(|column| column.heading((!one_host).then(|| host(column))));
        let measured = self
            .columns
            .iter()
            .map(|column| (column.name(), Some(&column.run)));
        let sources: Vec<_> = measured
            .chain(self.unmeasured.iter().map(|name| (name.clone(), None)))
            .collect();
        let row = |guarantee: Guarantee| {
            let unmeasured = guarantee.attacker().map(|_| Holding::default());
            let cells = sources.iter().map(|(_, run)| Cell {
                holding: run.map_or(unmeasured, |run| run.holding(guarantee)),
                ..Cell::of_guarantee(*run, guarantee, &POSTURES)
            });
            Row::of_guarantee(guarantee, cells.collect())
        };
        let mut grid = Grid {
            title: "Guarantee matrix".to_owned(),
            about: self.columns.iter().map(Column::about).collect(),
            warnings: self.warnings.clone(),
            row_heading: "guarantee",
            qualifier_heading: None,
            headings: headings
                .chain(self.unmeasured.iter().map(|name| vec![name.clone()]))
                .collect(),
            rows: self.guarantees().map(row).collect(),
            sources,
            summary: None,
        };
        let runs = self.columns.iter().map(|column| &column.run);
        let sandboxes = Vec::from_iter(runs.filter(|run| run.is_of_sandbox()));
        if sandboxes.len() == grid.sources.len() {
            grid.qualifier_heading = Some(sandbox_rows::QUALIFIER);
            grid.rows = sandbox_rows::of(&sandboxes);
        } else if !sandboxes.is_empty() {
            grid.warnings.push(FEWER_SCENARIOS.to_owned());
        }
        grid
    }
}

fn shipped_columns() -> Result<Vec<Column>> {
    let mut runs = shipped()?;
    runs.sort_by_key(|run| run.started_at);
    let mut columns = Columns::new(Origin::Shipped);
    runs.into_iter().for_each(|run| columns.add(run));
    Ok(columns.finish())
}

fn shipped() -> Result<Vec<Run>> {
    let parse = |(path, json): &(&str, &str)| {
        files::parse(json.as_bytes()).with_context(|| (*path).to_owned())
    };
    let mut runs = SHIPPED.iter().map(parse).collect::<Result<Vec<_>>>()?;
    runs.retain(|run| RunKind::of(run) == RunKind::Acceptance);
    Ok(runs)
}

/// Sorts Lever's own backends first, then any others by name, and then the sandboxes. Those keep
/// the order in which they were first measured.
fn backend_order(run: &Run) -> (usize, String) {
    if run.is_of_sandbox() {
        return (BACKENDS.len() + 1, String::new());
    }
    let backend = &run.subject.backend;
    let position = BACKENDS.iter().position(|name| name == backend);
    (position.unwrap_or(BACKENDS.len()), backend.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_shipped_result_measures_a_real_backend() {
        let runs = shipped().unwrap();
        assert_eq!(
            runs.len(),
            SHIPPED.len(),
            "golden/results has a self-test, verify or stand-in run"
        );
        assert!(runs.iter().all(Run::measured_something));
        for (path, json) in SHIPPED {
            let result: Value = serde_json::from_str(json).unwrap();
            assert!(result.get("fixture").is_none(), "{path} is a test fixture");
            assert!(
                result["tested"]["host"].is_null(),
                "{path} names a host; see docs/ci.md"
            );
        }
    }
}
