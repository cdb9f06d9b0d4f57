//! Runs `lever acceptance`, mutated or not, and shares each run among the tests that need it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::compile;
use crate::judge::{Case, Run};
use crate::mutant::{self, Mutant};

const UNMUTATED: &str = env!("CARGO_BIN_EXE_lever");
const TIMEOUT: Duration = Duration::from_secs(1800);
const CONTROLS: &str = "controls";
const OUTCOME: &str = "outcome.json";

/// Identifies this test run, so that no test reads the outcome of an earlier one.
static INVOCATION: LazyLock<String> = LazyLock::new(|| {
    std::env::var("NEXTEST_RUN_ID").unwrap_or_else(|_| format!("{:032x}", fastrand::u128(..)))
});

/// Mutants that share one build and one run.
pub struct Batch {
    /// The directory of the run's files, below [`Runs::dir`].
    pub path: PathBuf,
    pub mutants: Vec<Mutant>,
    /// Run every scenario, and not only those that the mutants name.
    pub runs_all: bool,
}

/// How a run ended: with an exit code, or with the reason that it has none.
#[derive(Serialize, Deserialize)]
struct Outcome {
    invocation: String,
    code: Result<i32, String>,
}

/// The directory of all runs. Its lock lets only one test build or run at a time.
pub struct Runs {
    pub dir: PathBuf,
    _lock: File,
}

impl Batch {
    fn scenarios(&self) -> BTreeSet<&str> {
        let steps = self.mutants.iter().flat_map(|mutant| &mutant.caught_by);
        steps.map(|step| step.scenario.as_str()).collect()
    }
}

impl Runs {
    pub fn lock() -> Result<Self> {
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mutants");
        fs::create_dir_all(dir.join(CONTROLS))?;
        let lock = File::create(dir.join("lock"))?;
        lock.lock()?;
        Ok(Self { dir, _lock: lock })
    }

    /// Returns the run of the batch. It builds and runs the batch if no other test has.
    pub fn mutated(&self, batch: &Batch) -> Result<Run> {
        let dir = self.dir.join(&batch.path);
        shared_run(&dir, || {
            let patched = mutant::patch(&batch.mutants)?;
            let lever = compile::build(&self.dir, &patched, &dir.join("build.log"))?;
            let only = (!batch.runs_all).then(|| batch.scenarios());
            run_acceptance(&lever, &only.unwrap_or_default(), &dir)
        })
    }

    /// Returns unmutated cases that include the batch's scenarios. It runs only the scenarios that
    /// no control of another batch has run.
    pub fn control(&self, batch: &Batch) -> Result<Vec<Case>> {
        let mut cases = Vec::new();
        for entry in self.dir.join(CONTROLS).read_dir()? {
            if let Some(Ok(run)) = finished_run(&entry?.path()) {
                cases.extend(run.results);
            }
        }
        let mut missing = batch.scenarios();
        missing.retain(|id| cases.iter().all(|case| case.scenario != *id));
        if !missing.is_empty() {
            let name = batch.path.file_name().context("the batch has no name")?;
            let dir = self.dir.join(CONTROLS).join(name);
            let run = shared_run(&dir, || run_acceptance(UNMUTATED.as_ref(), &missing, &dir))?;
            cases.extend(run.results);
        }
        Ok(cases)
    }
}

/// Calls `run` in an emptied `dir`, unless another test of this invocation has done so.
fn shared_run(dir: &Path, run: impl FnOnce() -> Result<i32>) -> Result<Run> {
    if let Some(finished) = finished_run(dir) {
        return finished;
    }
    if dir.exists() {
        fs::remove_dir_all(dir)?;
    }
    fs::create_dir_all(dir)?;
    let outcome = Outcome {
        invocation: INVOCATION.clone(),
        code: run().map_err(|error| format!("{error:#}")),
    };
    fs::write(dir.join(OUTCOME), serde_json::to_vec(&outcome)?)?;
    read_run(dir, outcome)
}

fn finished_run(dir: &Path) -> Option<Result<Run>> {
    let outcome: Outcome = serde_json::from_slice(&fs::read(dir.join(OUTCOME)).ok()?).ok()?;
    (outcome.invocation == *INVOCATION).then(|| read_run(dir, outcome))
}

fn read_run(dir: &Path, outcome: Outcome) -> Result<Run> {
    let code = outcome.code.map_err(|why| anyhow!(why))?;
    let Ok(run) = serde_json::from_slice(&fs::read(dir.join("result.json"))?) else {
        let log = fs::read_to_string(dir.join("log"))?;
        bail!("lever exited with {code}, and gave no result:\n{log}");
    };
    Ok(Run { code, ..run })
}

/// Runs the scenarios in `only`, or all of them if it is empty. Returns the exit code.
fn run_acceptance(lever: &Path, only: &BTreeSet<&str>, dir: &Path) -> Result<i32> {
    let mut child = Command::new(lever)
        .args(["acceptance", "--all", "--backend", "qemu"])
        .args(["--format", "json"])
        .args(only.iter().flat_map(|id| ["--only", id]))
        // A weakened Lever must never run with a link to the outside.
        .env("LEVER_REQUIRE_SEAL", "1")
        .env("XDG_DATA_HOME", dir.join("history"))
        .stdin(Stdio::null())
        .stdout(File::create(dir.join("result.json"))?)
        .stderr(File::create(dir.join("log"))?)
        .spawn()?;
    let started = Instant::now();
    while child.try_wait()?.is_none() && started.elapsed() < TIMEOUT {
        std::thread::sleep(Duration::from_millis(100));
    }
    let has_ended = child.try_wait()?.is_some();
    // Lever's cleanup process removes the lab of a run that is killed.
    child.kill()?;
    let status = child.wait()?;
    ensure!(has_ended, "lever did not end within {TIMEOUT:?}");
    status
        .code()
        .with_context(|| format!("lever ended with {status}"))
}
