//! Finds a config file, reads it and runs the checks.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::findings::Findings;
use super::model::{Config, UncheckedConfig};
use super::mounts::mount_faults;
use super::yaml::{self, Source};
use super::{filesystem, instance, raw, unknown_keys};
use crate::host::programs;
use crate::util::exit::BadInput;

pub const FILE_NAME: &str = "lever.yaml";

/// Reads and checks a config. `path` is a file or its directory, and defaults to `./lever.yaml`.
///
/// Nothing that an agent can put in the tree makes this fail, so an agent cannot stop the operator
/// from tightening the config.
pub fn load(path: Option<&Path>) -> Result<Config> {
    Ok(Config(read(path, Checks::Host).map_err(BadInput::new)?))
}

/// Like [`load`], but also fails if an agent's directory cannot be mounted.
pub fn load_strictly(path: Option<&Path>) -> Result<Config> {
    Ok(Config(
        read(path, Checks::HostAndTree).map_err(BadInput::new)?,
    ))
}

/// Like [`load`], but checks only the file's text, so it works after the tree, the key or the
/// prompt has been deleted or tampered with.
pub fn load_unchecked(path: Option<&Path>) -> Result<UncheckedConfig> {
    Ok(read(path, Checks::Text).map_err(BadInput::new)?)
}

/// How much to check. Each level includes the levels before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Checks {
    /// The file's text.
    Text,
    /// This host's platform, and the files that the config names.
    Host,
    /// The agents' directories inside the tree.
    HostAndTree,
}

fn read(path: Option<&Path>, checks: Checks) -> Result<UncheckedConfig, yaml::Error> {
    let (shown, absolute) = require_file(locate(path)?)?;
    check(&Source::read(&shown)?, absolute, checks).inspect(|config| {
        config
            .live_tree()
            .into_iter()
            .for_each(programs::exclude_tree)
    })
}

/// Checks the text of a file that Lever came across itself. Returns `None` unless it is a config.
pub(super) fn try_load_unchecked(path: &Path) -> Option<UncheckedConfig> {
    check(&Source::read(path).ok()?, path.to_owned(), Checks::Text).ok()
}

pub(super) fn check(
    source: &Source,
    path: PathBuf,
    checks: Checks,
) -> Result<UncheckedConfig, yaml::Error> {
    let (raw, unknown) = source.parse_past_unknown_keys::<raw::Instance>(&unknown_keys::explain)?;
    let mut findings = Findings::new(source, unknown);
    let config = instance::check(&raw, path, &mut findings);
    if checks >= Checks::Host {
        instance::check_host(
            &config,
            std::env::consts::OS,
            std::env::consts::ARCH,
            &mut findings,
        );
        filesystem::check(&raw, &config, &mut findings);
    }
    if checks == Checks::HostAndTree && !findings.is_refused("tree") {
        mount_faults(&config)
            .iter()
            .for_each(|fault| findings.refuse(&fault.key, &fault.message));
    }
    findings.finish().map(|()| config)
}

/// Returns the file's path twice: as the user would write it, and under its directory's real path.
pub(super) fn locate(path: Option<&Path>) -> Result<(PathBuf, PathBuf), yaml::Error> {
    let shown = match path {
        Some(dir) if dir.is_dir() => dir.join(FILE_NAME),
        Some(file) => file.to_owned(),
        None => FILE_NAME.into(),
    };
    let dir = shown
        .parent()
        .filter(|dir| !dir.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    let root = match dir.canonicalize() {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => dir.to_owned(),
        found => found.map_err(|error| file_error(&shown, format!("cannot be read: {error}")))?,
    };
    let absolute = root.join(shown.file_name().unwrap_or_default());
    Ok((shown, absolute))
}

fn require_file((shown, absolute): (PathBuf, PathBuf)) -> Result<(PathBuf, PathBuf), yaml::Error> {
    if shown.try_exists().unwrap_or(true) {
        return Ok((shown, absolute));
    }
    let misnamed = shown.with_extension("yml");
    let fix = if misnamed.exists() {
        format!(
            ", but there is {}; rename that file, or pass its path",
            misnamed.display()
        )
    } else {
        "; go to the instance's directory, pass the config's path, or run `lever init`".to_owned()
    };
    Err(file_error(&shown, format!("there is no such file{fix}")))
}

fn file_error(shown: &Path, message: String) -> yaml::Error {
    yaml::Error::new(&shown.display().to_string(), [(None, message)])
}
