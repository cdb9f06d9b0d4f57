//! One test for each scenario on each backend, against a real VM.
//!
//! Tests are named `BACKEND::SUITE::ID`. All but the gate on qemu are ignored by default. The tests
//! of one backend and suite share one `lever acceptance` run, which the first of them starts.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::sync::LazyLock;

use libtest_mimic::{Arguments, Failed, Trial};
use serde_json::Value;

const LEVER: &str = env!("CARGO_BIN_EXE_lever");

/// Identifies this test run in the path of the shared results. A process id would not do, because
/// process ids are reused, and a test would then read an old result.
static INVOCATION: LazyLock<String> = LazyLock::new(|| {
    std::env::var("NEXTEST_RUN_ID").unwrap_or_else(|_| format!("{:032x}", fastrand::u128(..)))
});

fn main() -> ExitCode {
    let backends = if cfg!(target_os = "linux") {
        ["qemu", "lima"]
    } else {
        ["lima", "orbstack"]
    };
    let mut trials = Vec::new();
    for backend in backends {
        let listed = Command::new(LEVER)
            .args([
                "acceptance",
                "--list",
                "--all",
                "--format",
                "json",
                "--backend",
                backend,
            ])
            .output();
        let scenarios: Vec<Value> = serde_json::from_slice(&listed.unwrap().stdout).unwrap();
        assert!(
            !scenarios.is_empty(),
            "lever lists no scenario for {backend}"
        );
        for scenario in scenarios {
            let suite = if scenario["suite"] == "gate" {
                "gate"
            } else {
                "full"
            };
            let name = format!("{backend}::{suite}::{}", scenario["id"].as_str().unwrap());
            let trial = Trial::test(name, move || {
                check_verdicts(&scenario, &shared_run(backend, suite)?)
            });
            trials.push(trial.with_ignored_flag((backend, suite) != ("qemu", "gate")));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// A skipped scenario fails the test, because the test harness could only report it as a pass.
fn check_verdicts(scenario: &Value, run: &Value) -> Result<(), Failed> {
    let postures = scenario["postures"]
        .as_array()
        .filter(|postures| !postures.is_empty());
    for posture in postures.ok_or("the scenario has no posture")? {
        let is_this_case =
            |entry: &&Value| entry["scenario"] == scenario["id"] && entry["posture"] == *posture;
        let entry = run["results"]
            .as_array()
            .unwrap()
            .iter()
            .find(is_this_case)
            .ok_or("the run has no such entry")?;
        if entry["verdict"] != "pass" && entry["verdict"] != "limit" {
            return Err(format!(
                "{} when {posture}: {}\nrerun: {}",
                entry["verdict"], entry["reason"], entry["rerun"]
            )
            .into());
        }
    }
    Ok(())
}

/// Returns the result for this backend and suite. It runs `lever acceptance` if no other test has.
fn shared_run(backend: &str, suite: &str) -> Result<Value, Failed> {
    let name = format!("runs/{}-{backend}-{suite}", *INVOCATION);
    let dir = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::create_dir_all(&dir)?;
    let lock = File::create(dir.join("lock"))?;
    lock.lock()?;
    let (result, log) = (dir.join("result.json"), dir.join("log"));
    if !result.exists() {
        let mut lever = match backend {
            "lima" => {
                Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts/as-user.sh"))
            }
            _ => Command::new("env"),
        };
        lever
            .args([
                LEVER,
                "acceptance",
                "--format",
                "json",
                "--backend",
                backend,
            ])
            .arg(if suite == "gate" { "--quick" } else { "--all" });
        lever
            .env("XDG_DATA_HOME", &dir)
            .envs(cfg!(target_os = "linux").then_some(("LEVER_REQUIRE_SEAL", "1")));
        lever
            .stdin(Stdio::null())
            .stdout(File::create(&result)?)
            .stderr(File::create(&log)?)
            .status()?;
    }
    serde_json::from_slice(&fs::read(result)?)
        .map_err(|_| fs::read_to_string(log).unwrap_or_default().into())
}
