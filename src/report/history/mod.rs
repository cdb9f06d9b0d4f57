//! Stores and finds this machine's runs, as `history/KIND/BACKEND/TIME-RANDOM.json` in the data
//! directory.

mod notice;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Result;

use super::merge::{Keep, Merger};
use super::run_kind::RunKind;
use super::{escape, files, read};
use crate::results::{Mode, Run, Subject};
use crate::util::files::{private_dir, write_synced};
use crate::util::{crypto, dirs, progress};

/// Adds a run to the history, and returns the new file's path.
pub fn save(run: &Run) -> Result<PathBuf> {
    History::of_user()?.save(run)
}

/// Merges all runs of the most recently measured other version of the run's backend or sandbox.
///
/// Runs of its own version are ignored, so `run` may already be saved.
pub fn previous_version(run: &Run) -> Option<Run> {
    if run.is_self_test() || !matches!(run.mode, Mode::Acceptance | Mode::Measure) {
        return None;
    }
    History::of_user().ok()?.previous_version(&run.subject)
}

/// Returns a notice with the command to run, if another version of the backend was measured on this
/// machine but the installed version was not, or only in part.
pub fn upgrade_notice(backend: &str, installed_version: &str) -> Option<String> {
    History::of_user()
        .ok()?
        .upgrade_notice(backend, installed_version)
}

/// Returns the backend's latest run of each kind, even if that run measured nothing.
pub fn latest(backend: &str) -> Result<Vec<Run>> {
    let history = History::of_user()?;
    let kinds = [
        RunKind::Acceptance,
        RunKind::StandIn,
        RunKind::SelfTest,
        RunKind::Verify,
        RunKind::Policy,
    ];
    let files = kinds
        .iter()
        .map(|&kind| Ok(results_in(&history.folder(kind, backend))?.pop()));
    files
        .filter_map(Result::transpose)
        .map(|file: Result<PathBuf>| read(&file?))
        .collect()
}

/// Calls `take` with each run of this kind, oldest first. Returns warnings about
/// damaged and misdated files.
pub(super) fn measurements(kind: RunKind, mut take: impl FnMut(Run)) -> Result<Vec<String>> {
    let history = History::of_user()?;
    let mut paths = Vec::new();
    for backend in list(&history.0.join(kind.to_string()))?
        .iter()
        .filter(|path| path.is_dir())
    {
        paths.extend(results_in(backend)?);
    }
    paths.sort_by_cached_key(|path| files::date(path));
    let (mut warnings, mut misdated) = (Vec::new(), Vec::new());
    for path in &paths {
        match read(path) {
            Ok(run) if RunKind::of(&run) == kind => {
                misdated.extend(run.is_dated_in_the_future().then_some(path));
                take(run);
            }
            Ok(_) => {}
            Err(error) => warnings.push(format!(
                "a history file was left out, and may hold a failure: {error}"
            )),
        }
    }
    if let [first, others @ ..] = &misdated[..] {
        let others = if others.is_empty() {
            String::new()
        } else {
            format!(" and {} more", others.len())
        };
        warnings.push(format!(
            "a run dated in the future counts only where no other run is worse: {}{others}; \
             correct the clock, or delete the misdated files",
            first.display()
        ));
    }
    Ok(warnings)
}

struct History(PathBuf);

impl History {
    fn of_user() -> Result<Self> {
        Ok(Self(dirs::data_dir()?.join("history")))
    }

    fn save(&self, run: &Run) -> Result<PathBuf> {
        let dir = self.folder(RunKind::of(run), &run.subject.backend);
        private_dir(&dir)?;
        let time = run.started_at.strftime("%Y%m%dT%H%M%S%.6fZ");
        let path = dir.join(format!("{time}-{}.json", crypto::random_hex::<4>()));
        write_synced(&path, escape::json(&run.stored()).as_bytes())?;
        Ok(path)
    }

    fn previous_version(&self, subject: &Subject) -> Option<Run> {
        let kind = if subject.stand_in {
            RunKind::StandIn
        } else if subject.prefix.is_some() {
            RunKind::Sandbox
        } else {
            RunKind::Acceptance
        };
        let mut runs = self
            .newest_first(kind, &subject.backend)
            .filter(|(_, run)| {
                let old = &run.subject;
                (&old.accel, &old.host_os, &old.arch)
                    == (&subject.accel, &subject.host_os, &subject.arch)
                    && old.prefix == subject.prefix
                    && old.backend_version != subject.backend_version
            });
        let (path, latest) = runs.next()?;
        let same =
            runs.filter(|(_, run)| run.subject.backend_version == latest.subject.backend_version);
        let mut dated = Vec::from_iter(same.map(|(path, run)| (run.started_at, path)));
        dated.push((latest.started_at, path));
        dated.sort();
        let mut merger = Merger::new(Keep::Latest);
        dated
            .iter()
            .filter_map(|(_, path)| read_or_warn(path))
            .for_each(|run| merger.add(run));
        merger.finish()
    }

    /// Skips runs that measured nothing, and yields runs dated in the future last.
    fn newest_first(&self, kind: RunKind, backend: &str) -> impl Iterator<Item = (PathBuf, Run)> {
        let paths = results_in(&self.folder(kind, backend))
            .map_err(warn_left_out)
            .unwrap_or_default();
        let mut queue = VecDeque::from_iter(paths.into_iter().rev().map(|path| (path, false)));
        std::iter::from_fn(move || {
            loop {
                let (path, postponed) = queue.pop_front()?;
                match read_or_warn(&path)
                    .filter(|run| RunKind::of(run) == kind && run.measured_something())
                {
                    Some(run) if run.is_dated_in_the_future() && !postponed => {
                        queue.push_back((path, true))
                    }
                    Some(run) => return Some((path, run)),
                    None => {}
                }
            }
        })
    }

    fn folder(&self, kind: RunKind, backend: &str) -> PathBuf {
        self.0
            .join(kind.to_string())
            .join(backend.replace(|c: char| !c.is_ascii_alphanumeric(), "-"))
    }
}

fn read_or_warn(path: &Path) -> Option<Run> {
    read(path).map_err(warn_left_out).ok()
}

fn warn_left_out(error: anyhow::Error) {
    progress::warn(format_args!("a history file was left out: {error:#}"));
}

fn results_in(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut files = list(dir)?;
    files.retain(|file| {
        file.extension()
            .is_some_and(|extension| extension == "json")
    });
    Ok(files)
}

fn list(dir: &Path) -> Result<Vec<PathBuf>> {
    let paths =
        fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = match paths {
        Ok(paths) => paths,
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        Err(error) => anyhow::bail!("cannot list {}: {error}", dir.display()),
    };
    paths.sort();
    Ok(paths)
}
