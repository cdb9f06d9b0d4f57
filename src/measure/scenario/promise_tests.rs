//! Checks the tables in `docs/promises/`, which say what measures each promise.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::{Scenario, load};

const HEADER: [&str; 3] = ["Promise", "Source", "Measured by"];

struct Row {
    /// The file and the line, for messages.
    place: String,
    source: String,
    measured_by: String,
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn files_under(dir: &Path, extension: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in dir.read_dir().unwrap() {
        let entry = entry.unwrap();
        if entry.file_type().unwrap().is_dir() && entry.file_name() != "node_modules" {
            found.extend(files_under(&entry.path(), extension));
        } else if entry.path().extension().is_some_and(|end| end == extension) {
            found.push(entry.path());
        }
    }
    found
}

fn rows() -> Vec<Row> {
    let mut rows = Vec::new();
    for file in files_under(&root().join("docs/promises"), "md") {
        let (text, rows_before) = (fs::read_to_string(&file).unwrap(), rows.len());
        for (number, line) in (1..).zip(text.lines()) {
            let Some(line) = line.trim().strip_prefix('|') else {
                continue;
            };
            let place = format!("{}:{number}", file.strip_prefix(root()).unwrap().display());
            let line = line.replace("\\|", "");
            let cells = Vec::from_iter(line.split_terminator('|').map(str::trim));
            if cells == HEADER || cells.iter().all(|cell| cell.starts_with("---")) {
                continue;
            }
            let [promise, source, measured_by] = cells[..] else {
                panic!("{place}: a row needs the columns {}", HEADER.join(", "));
            };
            assert!(!promise.is_empty(), "{place}: the row has no promise");
            rows.push(Row {
                place,
                source: source.to_owned(),
                measured_by: measured_by.to_owned(),
            });
        }
        assert!(rows.len() > rows_before, "{} has no table", file.display());
    }
    rows
}

fn quoted_words(cell: &str) -> Vec<&str> {
    cell.split('`').skip(1).step_by(2).collect()
}

/// The names of the functions that have a test attribute.
fn test_names() -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let dirs = ["src", "conformance"].map(|dir| root().join(dir));
    for file in dirs.iter().flat_map(|dir| files_under(dir, "rs")) {
        let mut is_test = false;
        for line in fs::read_to_string(file).unwrap().lines().map(str::trim) {
            is_test |= line == "#[test]" || line.starts_with("#[tokio::test");
            let function = line.trim_start_matches("async ").strip_prefix("fn ");
            if let Some(function) = function.filter(|_| is_test) {
                names.extend(function.split('(').next().map(str::to_owned));
                is_test = false;
            }
        }
    }
    names
}

/// The anchors that GitHub makes from a page's headings.
fn anchors(page: &str) -> Vec<String> {
    let outside_code = page.split("```").step_by(2).flat_map(str::lines);
    let anchor = |heading: &str| {
        let mut text = heading.trim_start_matches('#').trim().to_lowercase();
        text.retain(|c| c.is_alphanumeric() || " -_".contains(c));
        text.replace(' ', "-")
    };
    let headings = outside_code.filter(|line| line.starts_with('#'));
    headings.map(anchor).collect()
}

fn names_a_scenario(name: &str, scenarios: &[Scenario]) -> bool {
    scenarios.iter().any(|scenario| match name.split_once('/') {
        Some((id, step)) => {
            *scenario.id == *id && scenario.steps.iter().any(|own| *own.name == *step)
        }
        None => *scenario.id == *name,
    })
}

#[test]
fn each_promise_names_scenarios_steps_and_tests_that_exist() {
    let (scenarios, tests) = (load(&[]).unwrap(), test_names());
    let mut faults = Vec::new();
    for row in rows() {
        let names = quoted_words(&row.measured_by);
        if names.is_empty() {
            faults.push(format!("{}: nothing measures this promise", row.place));
        }
        for name in names {
            let exists = match name.strip_prefix("test:") {
                Some(test) => tests.contains(test),
                None => names_a_scenario(name, &scenarios),
            };
            faults.extend((!exists).then(|| format!("{}: there is no `{name}`", row.place)));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn each_promise_links_to_a_heading_that_exists() {
    let mut faults = Vec::new();
    for row in rows() {
        let links = row.source.split("](").skip(1);
        let links = Vec::from_iter(links.filter_map(|rest| rest.split(')').next()));
        if links.is_empty() {
            faults.push(format!("{}: the source is not a link", row.place));
        }
        for link in links {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let page = fs::read_to_string(root().join("docs/promises").join(file));
            if !page.is_ok_and(|page| anchors(&page).iter().any(|own| own == anchor)) {
                faults.push(format!("{}: {link} is not a heading", row.place));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn each_built_in_scenario_measures_a_promise() {
    let rows = rows();
    let names = rows.iter().flat_map(|row| quoted_words(&row.measured_by));
    let named = BTreeSet::from_iter(names.filter_map(|name| name.split('/').next()));
    let scenarios = load(&[]).unwrap();
    let ids = scenarios.iter().map(|scenario| &*scenario.id);
    let missing = Vec::from_iter(ids.filter(|id| !named.contains(id)));
    assert!(
        missing.is_empty(),
        "add a row to docs/promises/ for: {}",
        missing.join(", ")
    );
}
