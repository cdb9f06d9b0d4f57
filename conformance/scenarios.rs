//! A trial for each scenario on each backend, against a real VM.
//!
//! Trials are named `BACKEND::SUITE::ID`. Only the gate on qemu runs unasked. The trials of one
//! backend and suite share a run, which the first of them makes.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::sync::LazyLock;

use libtest_mimic::{Arguments, Failed, Trial};
use serde_json::Value;

const LEVER: &str = env!("CARGO_BIN_EXE_lever");

/// Names the results that trials share. A process id would not do: it recurs, and would select an old result.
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
            let trial = Trial::test(name, move || holds(&scenario, &shared_run(backend, suite)?));
            trials.push(trial.with_ignored_flag((backend, suite) != ("qemu", "gate")));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// A skip at run time would look like a pass, so it counts as a failure.
fn holds(scenario: &Value, run: &Value) -> Result<(), Failed> {
    let postures = scenario["postures"]
        .as_array()
        .filter(|postures| !postures.is_empty());
    for posture in postures.ok_or("the scenario has no posture")? {
        let is_it =
            |entry: &&Value| entry["scenario"] == scenario["id"] && entry["posture"] == *posture;
        let entry = run["results"]
            .as_array()
            .unwrap()
            .iter()
            .find(is_it)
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
            .args((suite == "full").then_some("--all"));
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
