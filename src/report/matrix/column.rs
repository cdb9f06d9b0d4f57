//! Groups runs into the matrix's columns, and describes each column.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use super::backend_order;
use crate::policy::Posture;
use crate::report::cell_status::CellStatus;
use crate::report::grid::{self, Cell, POSTURES};
use crate::report::merge::{Keep, Merger};
use crate::report::run_kind::{self, RunKind};
use crate::results::Run;

/// Where a column's runs came from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    History,
    Shipped,
    File,
}

crate::util::text::display_as_serialized!(Origin);

pub struct Column {
    /// All of the column's runs, merged.
    pub run: Run,
    pub origin: Origin,
    runs: usize,
    /// When the column's earliest run started.
    since: jiff::Timestamp,
}

impl Column {
    pub fn name(&self) -> String {
        format!("{}, {}", run_kind::display_name(&self.run), self.origin)
    }

    pub fn heading(&self, host: Option<String>) -> Vec<String> {
        let origin = (self.origin != Origin::File).then(|| self.origin.to_string());
        let details = run_kind::accel(&self.run)
            .map(str::to_owned)
            .into_iter()
            .chain(origin);
        let lines = [
            run_kind::name_and_version(&self.run),
            Vec::from_iter(details).join(", "),
        ];
        lines
            .into_iter()
            .filter(|line| !line.is_empty())
            .chain(host)
            .chain(run_kind::labels(&self.run))
            .collect()
    }

    pub fn about(&self) -> String {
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
        let prefix = run_kind::prefix(&self.run).map(|prefix| format!("; prefix: {prefix}"));
        format!(
            "{}: {runs}{dates}, {}{}",
            self.name(),
            grid::describe_environment(&self.run),
            prefix.unwrap_or_default()
        )
    }

    pub fn to_json(&self) -> Value {
        let cells = grid::guarantees([&self.run])
            .into_iter()
            .flat_map(|guarantee| POSTURES.map(|posture| (guarantee, posture)));
        let cells =
            cells.filter(|(_, posture)| !self.run.is_of_sandbox() || *posture == Posture::Closed);
        let cells = cells.filter_map(|(guarantee, posture)| {
            let part = *Cell::of_guarantee(Some(&self.run), guarantee, &[posture]).parts.first()?;
            (part.status != CellStatus::NotApplicable).then(|| {
                json!({"guarantee": guarantee, "posture": posture, "verdict": part.status, "partly_run": part.partly_run})
            })
        });
        json!({
            "origin": self.origin,
            "kind": RunKind::of(&self.run),
            "subject": self.run.subject,
            "runs": self.runs,
            "first_run": self.since,
            "last_run": self.run.started_at,
            "cells": cells.collect::<Vec<_>>(),
            "holds_against": self.run.holdings(),
            "results": self.run.results,
            "not_run": self.run.not_run,
        })
    }
}

/// Merges each run into its column as the run is read, so that memory use stays small.
pub struct Columns {
    origin: Origin,
    groups: BTreeMap<([String; 6], RunKind, bool), Group>,
}

struct Group {
    merger: Merger,
    runs: usize,
    since: jiff::Timestamp,
}

impl Columns {
    pub fn new(origin: Origin) -> Self {
        Self {
            origin,
            groups: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, run: Run) {
        // The user asked to see each named file, so a later pass must not hide a failure.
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
            run_kind::prefix(&run).unwrap_or_default(),
        ];
        let group = self
            .groups
            .entry((place, RunKind::of(&run), subject.stand_in));
        let group = group.or_insert_with(|| Group {
            merger: Merger::new(keep),
            runs: 0,
            since: run.started_at,
        });
        group.runs += 1;
        group.since = group.since.min(run.started_at);
        group.merger.add(run);
    }

    /// Returns the columns ordered by backend, and then oldest first.
    pub fn finish(self) -> Vec<Column> {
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
