//! Runs side by side: a column for each backend, version and accelerator.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;
use serde_json::{Value, json};

use super::grid::{Cell, Grid, POSTURES, Row};
use super::merge::{Keep, Merger, trusted_date};
use super::standing::{Kind, Standing};
use super::{Format, Style, escape, files, grid, history, standing, table};
use crate::config::BackendKind;
use crate::results::{Guarantee, Run};

const SHIPPED: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/shipped.rs"));
const JSON_SCHEMA: u32 = 1;

pub struct Matrix {
    columns: Vec<Column>,
    /// Backends that get a column of "not measured".
    unmeasured: Vec<String>,
    warnings: Vec<String>,
}

impl Matrix {
    /// This machine's history, and the shipped results.
    pub fn known() -> Result<Self> {
        let mut remembered = Columns::new(Origin::History);
        let warnings = history::measurements(|run| remembered.add(run))?;
        let mut all = remembered.finish();
        all.extend(shipped_columns()?);
        Ok(Self {
            warnings,
            ..Self::of_every_backend(all)
        })
    }

    /// As [`Self::known`], with one column for each backend: the latest from here, or else the latest shipped.
    pub fn latest() -> Result<Self> {
        let mut matrix = Self::known()?;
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

    /// The table alone, with no limit or failure explained.
    pub fn summary(&self, style: Style) -> String {
        table::summary(&self.grid(), style)
    }

    pub fn to_json(&self) -> Value {
        let guarantees = Guarantee::ALL
            .map(|id| json!({"id": id, "promise": id.promise(), "holds_against": id.attacker()}));
        json!({
            "matrix_schema": JSON_SCHEMA,
            "guarantees": guarantees,
            "columns": self.columns.iter().map(Column::to_json).collect::<Vec<_>>(),
            "not_measured": self.unmeasured,
            "warnings": self.warnings,
        })
    }

    fn of_every_backend(mut columns: Vec<Column>) -> Self {
        columns.sort_by_key(|column| (backend_order(&column.run), column.origin));
        let lacks = |name: &String| {
            columns
                .iter()
                .all(|column| column.run.subject.backend != *name)
        };
        Self {
            unmeasured: backends().filter(lacks).collect(),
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
        let row = |guarantee| {
            let cells = sources
                .iter()
                .map(|(_, run)| Cell::of_guarantee(*run, guarantee, &POSTURES));
            Row::of_guarantee(guarantee, cells.collect())
        };
        Grid {
            title: "Guarantee matrix".to_owned(),
            about: self.columns.iter().map(Column::about).collect(),
            warnings: self.warnings.clone(),
            corner: "guarantee",
            headings: headings
                .chain(self.unmeasured.iter().map(|name| vec![name.clone()]))
                .collect(),
            rows: Guarantee::ALL.map(row).into(),
            sources,
            outcome: None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Origin {
    History,
    Shipped,
    File,
}

crate::util::text::display_as_serialized!(Origin);

struct Column {
    /// All of the column's runs, merged.
    run: Run,
    origin: Origin,
    runs: usize,
    since: jiff::Timestamp,
}

impl Column {
    fn name(&self) -> String {
        format!("{}, {}", standing::name(&self.run), self.origin)
    }

    fn heading(&self, host: Option<String>) -> Vec<String> {
        let subject = &self.run.subject;
        let origin = if self.origin == Origin::File {
            String::new()
        } else {
            format!(", {}", self.origin)
        };
        let lines = [
            format!("{} {}", subject.backend, subject.backend_version),
            format!("{}{origin}", subject.accel),
        ];
        lines
            .into_iter()
            .chain(host)
            .chain(standing::labels(&self.run))
            .collect()
    }

    fn about(&self) -> String {
        let [first, last] =
            [self.since, self.run.started_at].map(|time| time.strftime("%Y-%m-%d").to_string());
        let dates = if first == last {
            last
        } else {
            format!("{first} to {last}")
        };
        let runs = if self.runs > 1 {
            format!("{} runs, ", self.runs)
        } else {
            String::new()
        };
        format!(
            "{}: {runs}{dates}, {}",
            self.name(),
            grid::setting(&self.run)
        )
    }

    fn to_json(&self) -> Value {
        let cells = Guarantee::ALL
            .into_iter()
            .flat_map(|guarantee| POSTURES.map(|posture| (guarantee, posture)));
        let cells = cells.filter_map(|(guarantee, posture)| {
            let part = *Cell::of_guarantee(Some(&self.run), guarantee, &[posture]).parts.first()?;
            (part.standing != Standing::NotApplicable).then(|| {
                json!({"guarantee": guarantee, "posture": posture, "verdict": part.standing, "partly_run": part.partly_run})
            })
        });
        json!({
            "origin": self.origin,
            "kind": Kind::of(&self.run),
            "subject": self.run.subject,
            "runs": self.runs,
            "first_run": self.since,
            "last_run": self.run.started_at,
            "cells": cells.collect::<Vec<_>>(),
            "results": self.run.results,
            "not_run": self.run.not_run,
        })
    }
}

/// Sorts runs into columns as they are read.
struct Columns {
    origin: Origin,
    groups: BTreeMap<([String; 5], Kind, bool), Group>,
}

struct Group {
    merger: Merger,
    runs: usize,
    since: jiff::Timestamp,
}

impl Columns {
    fn new(origin: Origin) -> Self {
        Self {
            origin,
            groups: BTreeMap::new(),
        }
    }

    fn add(&mut self, run: Run) {
        // Whoever names a file wants to see what is in it, so a later one hides nothing.
        let keep = if self.origin == Origin::File {
            Keep::Worst
        } else {
            Keep::Latest
        };
        let subject = run.subject.clone();
        let place = [
            subject.backend,
            subject.backend_version,
            subject.accel,
            subject.host_os,
            subject.arch,
        ];
        let group = self.groups.entry((place, Kind::of(&run), subject.stand_in));
        let group = group.or_insert_with(|| Group {
            merger: Merger::new(keep),
            runs: 0,
            since: run.started_at,
        });
        group.runs += 1;
        group.since = group.since.min(run.started_at);
        group.merger.add(run);
    }

    /// By backend, and then oldest first.
    fn finish(self) -> Vec<Column> {
        let origin = self.origin;
        let column = |Group {
                          merger,
                          runs,
                          since,
                      }| {
            Some(Column {
                run: merger.finish()?,
                origin,
                runs,
                since,
            })
        };
        let mut columns: Vec<_> = self.groups.into_values().filter_map(column).collect();
        columns.sort_by_key(|column| (backend_order(&column.run), column.since));
        columns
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
    runs.retain(|run| Kind::of(run) == Kind::Acceptance);
    Ok(runs)
}

fn backends() -> impl Iterator<Item = String> {
    BackendKind::value_variants()
        .iter()
        .map(BackendKind::to_string)
}

fn backend_order(run: &Run) -> (usize, String) {
    let backend = &run.subject.backend;
    (
        backends()
            .position(|name| name == *backend)
            .unwrap_or(usize::MAX),
        backend.clone(),
    )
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
        }
    }

    #[test]
    fn a_shipped_result_lacks_no_scenario() {
        use crate::measure::scenario;
        use crate::measure::scenario::Selection;
        for run in shipped().unwrap() {
            let backend = BackendKind::from_str(&run.subject.backend, false).unwrap();
            let mut scenarios = scenario::load(&[]).unwrap();
            scenarios.retain(|one| scenario::applies_to(&one.backends, backend));
            let ran = run
                .results
                .iter()
                .map(|entry| (&*entry.scenario, entry.posture));
            let known: Vec<_> = ran
                .chain(
                    run.not_run
                        .iter()
                        .map(|left| (&*left.scenario, left.posture)),
                )
                .collect();
            for (one, posture) in (Selection {
                all: true,
                ..Selection::default()
            })
            .apply(&scenarios)
            .unwrap()
            {
                assert!(
                    known.contains(&(&*one.id, posture)),
                    "{backend} lacks {}; see docs/ci.md",
                    one.id
                );
            }
        }
    }
}
