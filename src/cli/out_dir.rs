//! Writes the directory that `lever acceptance --out` names.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};

use crate::measure::Logs;
use crate::report;
use crate::results::Run;
use crate::util::exit::BadInput;
use crate::util::files;

pub const DIFF: &str = "diff.md";
const FILES: [&str; 9] = [
    "result.json",
    "result.txt",
    "result.md",
    "result.html",
    "junit.xml",
    DIFF,
    "console.log",
    "ruleset.txt",
    "audit.jsonl",
];

/// Removes an earlier run's files, so that nobody mistakes them for this run's. Other files stay.
/// If the earlier result is this run's baseline, it is renamed to `baseline.json`.
pub fn prepare(dir: &Path, baseline: Option<&Path>) -> Result<()> {
    let result = dir.join(FILES[0]);
    let baseline = baseline.and_then(|path| path.canonicalize().ok());
    let is_baseline = |path: &Path| baseline.is_some() && path.canonicalize().ok() == baseline;
    if result.exists() && (is_baseline(dir) || is_baseline(&result)) {
        std::fs::rename(&result, dir.join("baseline.json"))
            .with_context(|| format!("cannot keep {}", result.display()))?;
    }
    let remove = |name| match std::fs::remove_file(dir.join(name)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    };
    let tried = std::fs::create_dir_all(dir).and_then(|()| tempfile::tempfile_in(dir));
    let tried = tried.and_then(|_| FILES.into_iter().try_for_each(remove));
    let tried = tried.with_context(|| format!("--out: cannot write in {}", dir.display()));
    Ok(tried.map_err(|error| BadInput::new(format!("{error:#}")))?)
}

pub fn save(dir: &Path, run: &Run, logs: &Logs) -> Result<()> {
    report::save_all(run, dir)?;
    logs.iter()
        .try_for_each(|(name, text)| files::write_synced(&dir.join(name), text.as_bytes()))
}
