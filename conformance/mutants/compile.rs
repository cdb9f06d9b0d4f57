//! Builds a mutated Lever in a copy of the source. It never writes to the checkout.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::mutant::{Patched, ROOT};

/// The files and directories that a build reads.
const INPUTS: [&str; 6] = [
    "Cargo.lock",
    "Cargo.toml",
    "build.rs",
    "golden/results",
    "scenarios",
    "src",
];

/// Returns the path of the mutated `lever`. The next build in `dir` replaces that program.
pub fn build(dir: &Path, patched: &Patched, log: &Path) -> Result<PathBuf> {
    let (source, target) = (dir.join("source"), dir.join("target"));
    copy_source(&source, patched)?;
    let status = Command::new(env!("CARGO"))
        .args(["build", "--locked", "--bins", "--target-dir"])
        .arg(&target)
        .current_dir(&source)
        .stdin(Stdio::null())
        .stderr(File::create(log)?)
        .status()?;
    ensure!(
        status.success(),
        "the mutated source does not build:\n{}",
        fs::read_to_string(log)?
    );
    Ok(target.join("debug/lever"))
}

/// Writes only the files that differ, so that cargo rebuilds only what a batch changes.
fn copy_source(copy: &Path, patched: &Patched) -> Result<()> {
    let wanted = inputs_in(Path::new(ROOT))?;
    for stale in inputs_in(copy)?.difference(&wanted) {
        fs::remove_file(copy.join(stale))?;
    }
    for file in &wanted {
        let bytes = match patched.get(file) {
            Some(text) => text.clone().into_bytes(),
            None => fs::read(Path::new(ROOT).join(file))?,
        };
        let path = copy.join(file);
        if !fs::read(&path).is_ok_and(|old| old == bytes) {
            fs::create_dir_all(path.parent().expect("the file is inside the copy"))?;
            fs::write(path, bytes)?;
        }
    }
    Ok(())
}

/// The files of [`INPUTS`] that exist below `root`, as relative paths.
fn inputs_in(root: &Path) -> Result<BTreeSet<PathBuf>> {
    let mut files = BTreeSet::new();
    let mut pending = Vec::from(INPUTS.map(PathBuf::from));
    while let Some(next) = pending.pop() {
        let path = root.join(&next);
        if path.is_dir() {
            for entry in path.read_dir()? {
                pending.push(next.join(entry?.file_name()));
            }
        } else if path.is_file() {
            files.insert(next);
        }
    }
    Ok(files)
}
