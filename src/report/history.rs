//! The runs made on this machine: `history/KIND/BACKEND/TIME-RANDOM.json` in the data directory.

use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Result;

use super::merge::{Keep, Merger};
use super::standing::Kind;
use super::{escape, files, read};
use crate::results::{Guarantee, Run, Subject};
use crate::util::{progress, text};

/// How many runs back the notice looks, so that a long history does not slow `apply`.
const NOTICE_DEPTH: usize = 50;

/// Returns the new file's path.
pub fn save(run: &Run) -> Result<PathBuf> {
    History::of_user()?.save(run)
}

/// All that was measured here on the version before the subject's, as one run.
///
/// Saving the subject's own run first makes no difference.
pub fn previous_version(subject: &Subject) -> Option<Run> {
    History::of_user().ok()?.previous_version(subject)
}

/// Says what to run if the backend was measured here, but this version was not, or only in part.
pub fn upgrade_notice(backend: &str, installed_version: &str) -> Option<String> {
    History::of_user()
        .ok()?
        .upgrade_notice(backend, installed_version)
}

/// The latest run of each kind on a backend, whatever it measured.
pub fn latest(backend: &str) -> Result<Vec<Run>> {
    let history = History::of_user()?;
    let kinds = [
        Kind::Acceptance,
        Kind::StandIn,
        Kind::SelfTest,
        Kind::Verify,
    ];
    let files = kinds
        .iter()
        .map(|&kind| Ok(results_in(&history.folder(kind, backend))?.pop()));
    files
        .filter_map(Result::transpose)
        .map(|file: Result<PathBuf>| read(&file?))
        .collect()
}

/// Hands over each run that measured a real backend, oldest first. Returns warnings about the files.
pub(super) fn measurements(mut take: impl FnMut(Run)) -> Result<Vec<String>> {
    let history = History::of_user()?;
    let mut paths = Vec::new();
    for backend in list(&history.0.join(Kind::Acceptance.to_string()))?
        .iter()
        .filter(|path| path.is_dir())
    {
        paths.extend(results_in(backend)?);
    }
    paths.sort_by_cached_key(|path| files::date(path));
    let (mut warnings, mut misdated) = (Vec::new(), Vec::new());
    for path in &paths {
        match read(path) {
            Ok(run) if Kind::of(&run) == Kind::Acceptance => {
                misdated.extend(run.is_dated_in_the_future().then_some(path));
                take(run);
            }
            Ok(_) => {}
            Err(error) => warnings.push(format!("left out, and may hold a failure: {error}")),
        }
    }
    if let [first, others @ ..] = &misdated[..] {
        let others = if others.is_empty() {
            String::new()
        } else {
            format!(" and {} more", others.len())
        };
        warnings.push(format!(
            "dated in the future, so it counts only where no other run is worse: {}{others}; \
             correct the clock, or delete what is misdated",
            first.display()
        ));
    }
    Ok(warnings)
}

/// What the upgrade notice needs of a run.
struct Summary {
    subject: Subject,
    lan_target: Option<SocketAddr>,
    measured: BTreeSet<Guarantee>,
}

impl Summary {
    fn of(run: Run) -> Self {
        let measured = run
            .results
            .iter()
            .filter(|entry| entry.verdict.is_measured());
        let measured = measured.map(|entry| entry.guarantee).collect();
        Self {
            lan_target: run.lan_target(),
            measured,
            subject: run.subject,
        }
    }
}

struct History(PathBuf);

impl History {
    fn of_user() -> Result<Self> {
        Ok(Self(crate::host::dirs::data_dir()?.join("history")))
    }

    fn save(&self, run: &Run) -> Result<PathBuf> {
        let dir = self.folder(Kind::of(run), &run.subject.backend);
        crate::util::files::private_dir(&dir)?;
        let time = run.started_at.strftime("%Y%m%dT%H%M%S%.6fZ");
        let path = dir.join(format!(
            "{time}-{}.json",
            crate::util::files::random_hex::<4>()
        ));
        crate::util::files::write_synced(&path, escape::json(run).as_bytes())?;
        Ok(path)
    }

    fn previous_version(&self, subject: &Subject) -> Option<Run> {
        let kind = if subject.stand_in {
            Kind::StandIn
        } else {
            Kind::Acceptance
        };
        let mut runs = self
            .newest_first(kind, &subject.backend)
            .filter(|(_, run)| {
                let old = &run.subject;
                (&old.accel, &old.host_os, &old.arch)
                    == (&subject.accel, &subject.host_os, &subject.arch)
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

    fn upgrade_notice(&self, backend: &str, installed: &str) -> Option<String> {
        let recent = |kind| {
            let runs = self.newest_first(kind, backend).take(NOTICE_DEPTH);
            Vec::from_iter(runs.map(|(_, run)| Summary::of(run)))
        };
        // A stand-in can raise the notice, but never silence one that real runs raise.
        let runs = Some(recent(Kind::Acceptance)).filter(|runs| !runs.is_empty());
        let runs = runs.unwrap_or_else(|| recent(Kind::StandIn));
        let old = &runs
            .iter()
            .find(|run| run.subject.backend_version != installed)?
            .subject;
        let before = format!(
            "{}{}",
            old.backend_version,
            if old.stand_in { " (stand-in)" } else { "" }
        );
        let mut command = format!("lever acceptance --backend {backend}");
        // Only the user knows whether that address is still their own device's.
        let target = runs.iter().find_map(|run| run.lan_target);
        command.extend(
            target.map(|target| format!(" --lan-target {}", text::shell_word(&target.to_string()))),
        );
        let run = if target.is_some() {
            "if its last --lan-target is still a device of yours, run"
        } else {
            "run"
        };
        let notice = if runs.first()?.subject.backend_version == installed {
            let lacking = &measured(&runs, &old.backend_version) - &measured(&runs, installed);
            let lacking: Vec<_> = lacking.iter().map(Guarantee::to_string).collect();
            if lacking.is_empty() {
                return None;
            }
            format!(
                "measured here on {backend} {before}, but not yet on {installed}: {}; {run}: {command} --all",
                lacking.join(", ")
            )
        } else {
            format!(
                "{backend} is now {installed}, but was last measured here at {before}; {run}: {command}"
            )
        };
        Some(text::one_line(&notice))
    }

    /// Leaves out runs that measured nothing, and puts those dated in the future last.
    fn newest_first(&self, kind: Kind, backend: &str) -> impl Iterator<Item = (PathBuf, Run)> {
        let paths = results_in(&self.folder(kind, backend))
            .map_err(warn_left_out)
            .unwrap_or_default();
        let mut queue = VecDeque::from_iter(paths.into_iter().rev().map(|path| (path, false)));
        std::iter::from_fn(move || {
            loop {
                let (path, postponed) = queue.pop_front()?;
                match read_or_warn(&path)
                    .filter(|run| Kind::of(run) == kind && run.measured_something())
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

    fn folder(&self, kind: Kind, backend: &str) -> PathBuf {
        self.0
            .join(kind.to_string())
            .join(backend.replace(|c: char| !c.is_ascii_alphanumeric(), "-"))
    }
}

fn read_or_warn(path: &Path) -> Option<Run> {
    read(path).map_err(warn_left_out).ok()
}

fn warn_left_out(error: anyhow::Error) {
    progress::warn(format_args!("left out of the history: {error:#}"));
}

fn measured(runs: &[Summary], version: &str) -> BTreeSet<Guarantee> {
    let of_version = runs
        .iter()
        .filter(|run| run.subject.backend_version == version);
    of_version.flat_map(|run| &run.measured).copied().collect()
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::tests::{after, before};
    use crate::results::{Mode, Verdict};

    #[test]
    fn the_notice_lasts_until_the_new_version_is_measured_as_widely() {
        let dir = tempfile::tempdir().unwrap();
        let history = History(dir.path().into());
        let notice = || history.upgrade_notice("orbstack", "9.1.0");
        assert_eq!(notice(), None);
        history.save(&real(before())).unwrap();
        assert_eq!(history.upgrade_notice("orbstack", "9.0.0"), None);
        assert_eq!(history.upgrade_notice("lima", "9.1.0"), None);

        let mut inconclusive = real(after());
        inconclusive
            .results
            .iter_mut()
            .for_each(|entry| entry.verdict = Verdict::Inconclusive);
        let in_mode = |mode| Run {
            mode,
            ..real(after())
        };
        for no_measurement in [
            after(),
            in_mode(Mode::SelfTest),
            in_mode(Mode::Verify),
            inconclusive,
        ] {
            history.save(&no_measurement).unwrap();
            let expected = "orbstack is now 9.1.0, but was last measured here at 9.0.0; \
                            run: lever acceptance --backend orbstack";
            assert_eq!(notice().unwrap(), expected);
        }

        history.save(&only("host-canary", real(after()))).unwrap();
        assert!(
            notice()
                .unwrap()
                .contains("not yet on 9.1.0: hypervisor-boundary, lan-unreachable;")
        );
        history.save(&real(after())).unwrap();
        assert_eq!(notice(), None);
    }

    #[test]
    fn the_notice_has_the_target_that_was_last_used() {
        let dir = tempfile::tempdir().unwrap();
        let history = History(dir.path().into());
        for (hour, flag) in [
            (1, "--lan-target 10.1.1.1:80"),
            (2, "--lan-target '[fd00::9]:631'"),
            (3, ""),
        ] {
            let mut run = Run {
                started_at: format!("2026-01-01T0{hour}:00:00Z").parse().unwrap(),
                ..real(before())
            };
            run.results[0].rerun = format!("lever acceptance --backend orbstack {flag} --only a");
            history.save(&run).unwrap();
        }
        let notice = history.upgrade_notice("orbstack", "9.1.0").unwrap();
        assert!(
            notice
                .ends_with("run: lever acceptance --backend orbstack --lan-target '[fd00::9]:631'"),
            "{notice}"
        );
    }

    #[test]
    fn the_previous_version_is_all_of_its_runs() {
        let dir = tempfile::tempdir().unwrap();
        let history = History(dir.path().into());
        let subject = real(after()).subject;
        history.save(&real(after())).unwrap();
        assert!(history.previous_version(&subject).is_none());
        let later = Run {
            started_at: "2026-01-01T12:00:00Z".parse().unwrap(),
            ..real(before())
        };
        let mut older = Run {
            started_at: "2025-01-01T00:00:00Z".parse().unwrap(),
            ..real(after())
        };
        older.subject.backend_version = "8.0.0".into();
        for run in [real(before()), only("host-canary", later), older] {
            history.save(&run).unwrap();
        }
        let previous = history.previous_version(&subject).unwrap();
        assert_eq!(previous.subject.backend_version, "9.0.0");
        assert_eq!(previous.results.len(), before().results.len());
        assert!(
            history
                .previous_version(&Subject {
                    accel: "other".into(),
                    ..subject
                })
                .is_none()
        );
    }

    #[test]
    fn a_run_dated_in_the_future_is_not_the_last_measurement() {
        let dir = tempfile::tempdir().unwrap();
        let history = History(dir.path().into());
        let mut misdated = Run {
            started_at: "2999-01-01T00:00:00Z".parse().unwrap(),
            ..real(before())
        };
        misdated.subject.backend_version = "8.0.0".into();
        for run in [misdated, real(before())] {
            history.save(&run).unwrap();
        }
        assert_eq!(
            history
                .previous_version(&real(after()).subject)
                .unwrap()
                .subject
                .backend_version,
            "9.0.0"
        );
        assert!(
            history
                .upgrade_notice("orbstack", "9.1.0")
                .unwrap()
                .contains("last measured here at 9.0.0")
        );
    }

    #[test]
    fn a_stand_in_has_a_history_of_its_own() {
        let dir = tempfile::tempdir().unwrap();
        let history = History(dir.path().into());
        assert!(
            history
                .save(&before())
                .unwrap()
                .starts_with(dir.path().join("stand-in"))
        );
        assert!(
            history
                .upgrade_notice("orbstack", "9.1.0")
                .unwrap()
                .contains("9.0.0 (stand-in)")
        );
        assert!(history.previous_version(&after().subject).is_some());
        assert!(history.previous_version(&real(after()).subject).is_none());
    }

    fn real(mut run: Run) -> Run {
        run.subject.stand_in = false;
        run
    }

    fn only(scenario: &str, mut run: Run) -> Run {
        run.results.retain(|entry| entry.scenario == scenario);
        run
    }
}
