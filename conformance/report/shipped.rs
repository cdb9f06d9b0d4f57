//! Checks that the shipped results are complete, and that the README and its picture show them.

use serde_json::Value;

use crate::support::*;

const STALE: &str = "run scripts/readme-matrix.sh";

#[test]
fn a_shipped_result_lacks_no_scenario() {
    let user = User::new();
    let matrix = user.matrix(&["--shipped", "--format", "json"]).json();
    let mut missing = Vec::new();
    for column in array(&matrix["columns"]) {
        let backend = column["subject"]["backend"].as_str().unwrap();
        let cases = [array(&column["results"]), array(&column["not_run"])].concat();
        let list = [
            "acceptance",
            "--list",
            "--all",
            "--format",
            "json",
            "--backend",
            backend,
        ];
        let scenarios = user.lever_after(":", &list).json();
        assert!(!array(&scenarios).is_empty());
        for scenario in array(&scenarios) {
            for posture in array(&scenario["postures"]) {
                let id = &scenario["id"];
                let matches = |case: &Value| case["scenario"] == *id && case["posture"] == *posture;
                if !cases.iter().any(matches) {
                    missing.push(format!("{backend} lacks {id} in posture {posture}"));
                }
            }
        }
    }
    assert!(
        missing.is_empty(),
        "see docs/ci.md:\n{}",
        missing.join("\n")
    );
}

#[test]
fn the_matrix_has_the_backends_that_lever_has() {
    let listed = User::new()
        .lever_after("PATH=/nonexistent", &["backends", "--format", "json"])
        .json();
    let backends = array(&listed["backends"])
        .iter()
        .map(|backend| &backend["name"]);
    let columns = array(&listed["matrix"]["columns"]).iter();
    let measured = columns.map(|column| &column["subject"]["backend"]);
    let mut in_matrix: Vec<_> = measured
        .chain(array(&listed["matrix"]["not_measured"]))
        .collect();
    let mut backends: Vec<_> = backends.collect();
    in_matrix.sort_by_key(|name| name.as_str());
    backends.sort_by_key(|name| name.as_str());
    assert_eq!(
        in_matrix, backends,
        "update BACKENDS in src/report/matrix/mod.rs"
    );
}

#[test]
fn the_readme_has_the_shipped_matrix() {
    let readme = std::fs::read_to_string(format!("{ROOT}/README.md")).unwrap();
    let shown = readme
        .split_once("<!-- matrix -->")
        .and_then(|(_, rest)| rest.split_once("<!-- /matrix -->"));
    let user = User::new();
    user.add_to_history(run(1, &[case("a", "fail")]));
    let shipped = user.matrix(&["--shipped", "--format", "markdown"]).stdout;
    assert_eq!(
        shown.expect("the markers").0.trim(),
        shipped.trim(),
        "{STALE}"
    );
}

#[test]
fn the_comparison_page_has_the_saved_results_and_their_commands() {
    let page = std::fs::read_to_string(format!("{ROOT}/docs/comparison.md")).unwrap();
    let entries = std::fs::read_dir(format!("{ROOT}/golden/comparison")).unwrap();
    let mut files =
        Vec::from_iter(entries.map(|entry| entry.unwrap().path().display().to_string()));
    files.sort();
    let matrix = |format| {
        let files = files.iter().map(String::as_str);
        User::new().matrix(&Vec::from_iter(
            ["--format", format].into_iter().chain(files),
        ))
    };
    let rows = |text: &str| {
        let rows = text
            .lines()
            .filter(|line| line.starts_with("| **") || line.starts_with("| guarantee"));
        Vec::from_iter(rows.map(str::to_owned))
    };
    let expected = rows(&matrix("markdown").stdout);
    assert!(!expected.is_empty());
    assert_eq!(rows(&page), expected, "run scripts/comparison.sh");

    for column in matrix("json").json()["columns"].as_array().unwrap() {
        let cases = column["results"].as_array().unwrap();
        let only = format!(" --only {}", cases[0]["scenario"].as_str().unwrap());
        let command = cases[0]["rerun"].as_str().unwrap().replace(&only, "");
        assert!(page.contains(&format!("\n{command}\n")), "{command}");
        if column["subject"]["backend"] == "none" {
            assert!(cases.iter().all(|case| case["verdict"] == "fail"));
        }
    }
    for file in &files {
        let text = std::fs::read_to_string(file).unwrap();
        assert!(
            !text.contains(" /home/") && text.contains(r#""host": null"#),
            "{file}"
        );
    }
}

/// The picture is drawn from the JSON matrix, so this compares it with the Markdown matrix.
#[test]
fn the_picture_has_the_shipped_matrix() {
    let picture = std::fs::read_to_string(format!("{ROOT}/docs/matrix.svg")).unwrap();
    let groups = |attribute| {
        let lines = picture.lines().filter(move |line| line.contains(attribute));
        lines.map(svg_texts)
    };
    let markdown = User::new()
        .matrix(&["--shipped", "--format", "markdown"])
        .stdout;
    let table: Vec<_> = markdown
        .lines()
        .filter(|line| line.starts_with("| "))
        .collect();
    let [header, _rule, rows @ ..] = &table[..] else {
        panic!("no table in {markdown}");
    };

    let headings = header.trim_matches('|').split('|').skip(1);
    let names: Vec<_> = headings
        .map(|heading| markdown_texts(heading).remove(0))
        .collect();
    let drawn_names: Vec<_> = groups("data-column")
        .map(|mut texts| texts.remove(0))
        .collect();
    assert_eq!(drawn_names, names, "{STALE}");

    let rows: Vec<_> = rows.iter().map(|row| markdown_texts(row)).collect();
    assert_eq!(Vec::from_iter(groups("data-row")), rows, "{STALE}");
}

/// The content of each `<text>` element.
fn svg_texts(svg: &str) -> Vec<String> {
    let elements = svg.split("<text ").skip(1);
    let contents = elements.map(|element| element.split(['>', '<']).nth(1).unwrap());
    contents.map(|text| text.replace("&#x27;", "'")).collect()
}

/// Each line of each cell, without emphasis or escapes.
fn markdown_texts(row: &str) -> Vec<String> {
    let plain = row.replace("<br>", "|").replace(['*', '\\'], "");
    let lines = plain.trim_matches('|').split('|');
    lines.map(|line| line.trim().to_owned()).collect()
}

fn array(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}
