//! Builds results, and runs `lever` with a data directory of its own.

use std::cell::Cell;
use std::fs;
use std::path::PathBuf;

use assert_cmd::Command;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub struct User {
    home: TempDir,
    files: Cell<usize>,
}

pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl User {
    pub fn new() -> Self {
        Self {
            home: TempDir::new().unwrap(),
            files: Cell::new(0),
        }
    }

    pub fn file(&self, text: impl ToString) -> String {
        self.write("", &text.to_string())
    }

    /// Writes any text as a file in the history's folder of real runs.
    pub fn add_to_history(&self, text: impl ToString) -> String {
        self.write("lever/history/acceptance/fixture", &text.to_string())
    }

    pub fn matrix(&self, args: &[&str]) -> Output {
        self.lever_after(":", &[&["matrix"], args].concat())
    }

    /// Runs the shell command `setup`, which may set a limit or a variable, and then `lever`.
    pub fn lever_after(&self, setup: &str, args: &[&str]) -> Output {
        let mut shell = Command::new("/bin/sh");
        shell
            .args([
                "-ec",
                &format!("{setup}; exec \"$@\""),
                "sh",
                env!("CARGO_BIN_EXE_lever"),
            ])
            .args(args);
        let output = shell
            .env_clear()
            .env("XDG_DATA_HOME", self.home.path())
            .output()
            .unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Output {
            code: output.status.code().unwrap_or(-1),
            stdout,
            stderr,
        }
    }

    /// The JSON matrix's columns, without the shipped ones.
    pub fn columns(&self, files: &[&str]) -> Vec<Value> {
        let matrix = self.matrix(&[files, &["--format", "json"]].concat()).json();
        matrix["columns"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|column| column["origin"] != "shipped")
            .cloned()
            .collect()
    }

    fn write(&self, folder: &str, text: &str) -> String {
        let dir: PathBuf = self.home.path().join(folder);
        fs::create_dir_all(&dir).unwrap();
        let path = dir.join(format!("{}.json", self.files.replace(self.files.get() + 1)));
        fs::write(&path, text).unwrap();
        path.to_str().unwrap().to_owned()
    }
}

impl Output {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error}: {}", self.stderr))
    }
}

pub fn fixture(name: &str) -> String {
    format!("{ROOT}/conformance/report/fixtures/{name}.json")
}

/// A result with only the required fields.
pub fn run(day: u8, cases: &[Value]) -> Value {
    json!({
        "schema": 1, "lever_version": "0.1.0", "started_at": format!("2026-01-{day:02}T00:00:00Z"),
        "subject": {"backend": "fixture", "backend_version": "1.0", "accel": "tcg", "sealed": true,
                    "host_os": "linux", "arch": "x86_64", "guest_kernel": "6.0"},
        "results": cases,
    })
}

pub fn case(scenario: &str, verdict: &str) -> Value {
    json!({"scenario": scenario, "guarantee": "lan-unreachable", "posture": "open", "verdict": verdict,
           "reason": null, "duration_ms": 1, "evidence": []})
}

/// A result for scenario `a`, with one observation for each pair of step and verdict.
pub fn case_with_steps(verdict: &str, steps: &[(&str, &str)]) -> Value {
    let evidence = |(step, verdict): &(&str, &str)| json!({"step": step, "action": "probe", "verdict": verdict, "expected": "dropped", "observed": "seen"});
    with(
        case("a", verdict),
        "evidence",
        steps.iter().map(evidence).collect::<Value>(),
    )
}

/// Sets one field of `object`. `field` may be a dotted path.
pub fn with(mut object: Value, field: &str, value: impl Into<Value>) -> Value {
    let slot = field
        .split('.')
        .fold(&mut object, |object, name| &mut object[name]);
    *slot = value.into();
    object
}

/// Returns the column's cell for the guarantee and posture that [`case`] uses.
pub fn lan_cell(column: &Value) -> &Value {
    let mut cells = column["cells"].as_array().unwrap().iter();
    cells
        .find(|cell| cell["guarantee"] == "lan-unreachable" && cell["posture"] == "open")
        .unwrap()
}

pub fn snapshot(name: &str, text: &str) {
    insta::with_settings!({snapshot_path => "../../golden/reports", prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!(name, text);
    });
}
