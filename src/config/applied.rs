//! Saves and reads `applied.json`, the config that an instance is running with.
//!
//! The commands that inspect or stop an instance fall back to this copy, so that no edit of
//! `lever.yaml` can make a running jail unreachable.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::load::{Checks, FILE_NAME, check, load_unchecked, locate, try_load_unchecked};
use super::model::{BackendKind, Config, UncheckedConfig};
use super::paths::STATE_DIR;
use crate::config::yaml::Source;
use crate::host::programs;
use crate::policy::names::AllowEntry;
use crate::util::{files, progress};

const APPLIED_FILE: &str = "applied.json";
const MACHINE_FILE: &str = "vm/machine.json";

#[derive(PartialEq, Serialize, Deserialize)]
struct AppliedFile {
    version: u32,
    /// The name of the config file in the instance's directory.
    file: PathBuf,
    /// The file's own text, so that it reads back as exactly the same config.
    text: String,
    /// The name and backend of the VM. After `lever reload` they can differ from those in the text.
    name: String,
    backend: BackendKind,
    /// The real path that the tree had.
    tree: PathBuf,
    /// Replaces the text's list, after `lever egress allow` or `remove`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    allow_hosts: Option<Vec<AllowEntry>>,
}

pub fn record_applied(config: &UncheckedConfig) -> Result<()> {
    let file = config
        .path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
        .into();
    let (path, applied) = (
        config.state_dir().join(APPLIED_FILE),
        AppliedFile {
            version: 1,
            file,
            text: config.text.clone(),
            name: config.name.clone(),
            backend: config.backend,
            tree: config.tree.clone(),
            allow_hosts: None,
        },
    );
    if files::read_versioned(&path, 1).ok().flatten().as_ref() == Some(&applied) {
        return Ok(());
    }
    files::write_synced(&path, &serde_json::to_vec_pretty(&applied)?)
}

/// Records that of `config`, only `allow_hosts` has been applied.
pub fn record_allowed_hosts(config: &UncheckedConfig) -> Result<()> {
    let path = config.state_dir().join(APPLIED_FILE);
    let Some(mut applied) = files::read_versioned::<AppliedFile>(&path, 1)? else {
        return Ok(());
    };
    applied.allow_hosts = Some(config.allow_hosts.clone());
    files::write_synced(&path, &serde_json::to_vec_pretty(&applied)?)
}

/// Returns the config that was last applied in this directory. Its paths are unchecked.
pub fn applied_in(root: &Path) -> Result<Option<UncheckedConfig>> {
    read_applied(root, Checks::Text)
}

/// Like [`applied_in`], but also checks the host files that the config names, as they are now.
pub fn load_applied(root: &Path) -> Result<Config> {
    let applied = read_applied(root, Checks::Host)?;
    applied
        .map(Config)
        .context("no config has been applied; run `lever apply`")
}

fn read_applied(root: &Path, checks: Checks) -> Result<Option<UncheckedConfig>> {
    let path = root.join(STATE_DIR).join(APPLIED_FILE);
    let Some(applied) = files::read_versioned::<AppliedFile>(&path, 1)? else {
        return Ok(None);
    };
    let source = Source::new(&path.display().to_string(), &applied.text);
    let mut config = check(&source, root.join(applied.file), checks)?;
    config.name = applied.name;
    config.backend = applied.backend;
    config.allow_hosts = applied.allow_hosts.unwrap_or(config.allow_hosts);
    // A checked config must keep the tree that was checked.
    if checks == Checks::Text {
        config.tree = applied.tree;
    }
    Ok(Some(config))
}

/// Loads the config for a command that inspects, restricts or stops an instance. Its paths are
/// unchecked.
///
/// This is the config file, unless the file is unreadable or names a different VM or broker than
/// the applied config. In those cases it warns and returns the applied config.
pub fn load_for_control(path: Option<&Path>) -> Result<UncheckedConfig> {
    let written = load_unchecked(path);
    let Ok((_, file)) = locate(path) else {
        return written;
    };
    let root = file.parent().unwrap_or(&file);
    let applied = applied_in(root).inspect_err(|error| progress::warn(format_args!("{error:#}")));
    let Some(applied) = applied.ok().flatten() else {
        return written.and_then(|config| require_own_state(&config).map(|()| config));
    };
    if written.is_err() && applied.path != file {
        return written;
    }
    let control_keys = |config: &UncheckedConfig| {
        (
            config.name.clone(),
            config.backend,
            config.broker.admin_port,
        )
    };
    let fault = match written {
        Ok(written) => {
            require_own_state(&written)?;
            if control_keys(&written) == control_keys(&applied) {
                return Ok(written);
            }
            format!(
                "{} now has a different name, backend or admin_port",
                written.path.display()
            )
        }
        Err(error) => format!("{error:#}"),
    };
    progress::warn(format_args!(
        "acting on the config that was last applied, because {fault}"
    ));
    applied
        .live_tree()
        .into_iter()
        .for_each(programs::exclude_tree);
    Ok(applied)
}

/// Fails if the state directory belongs to another instance whose config file still exists. All
/// configs in one directory share the same state directory.
pub fn require_own_state(config: &UncheckedConfig) -> Result<()> {
    let identity =
        |config: &UncheckedConfig| (config.name.clone(), config.backend, config.tree.clone());
    let owner = applied_in(&config.root)
        .ok()
        .flatten()
        .or_else(|| owner_of_unrecorded_state(config));
    match owner {
        Some(owner)
            if owner.path != config.path
                && owner.path.exists()
                && identity(&owner) != identity(config) =>
        {
            bail!(
                "{} belongs to {} on {}, whose config is {}; use that config, or move {} to its own directory",
                config.state_dir().display(),
                owner.machine_name(),
                owner.backend,
                owner.path.display(),
                config.path.display()
            )
        }
        _ => Ok(()),
    }
}

/// Returns the config that is written in `dir` and the one that was applied there, as far as they
/// can be read. Both are missing if `dir` is not an instance's directory.
pub fn configs_in(dir: &Path) -> impl Iterator<Item = UncheckedConfig> + use<> {
    let path = dir.join(FILE_NAME);
    let written = path.exists().then(|| try_load_unchecked(&path)).flatten();
    written.into_iter().chain(applied_in(dir).ok().flatten())
}

/// Returns every live tree that the config or the saved state in `dir` names.
pub fn trees_of(dir: &Path) -> Vec<PathBuf> {
    let trees = configs_in(dir).filter_map(|config| config.live_tree().map(Path::to_owned));
    let machine = files::read_versioned::<Value>(&dir.join(STATE_DIR).join(MACHINE_FILE), 1)
        .ok()
        .flatten();
    trees
        .chain(machine.and_then(|machine| machine["tree"].as_str().map(PathBuf::from)))
        .collect()
}

/// Finds the config that owns a state directory without `applied.json`. The first release saved
/// only the VM's tree or name. If several configs match, `lever.yaml` wins.
fn owner_of_unrecorded_state(config: &UncheckedConfig) -> Option<UncheckedConfig> {
    let state = |file| {
        files::read_versioned::<Value>(&config.state_dir().join(file), 1)
            .ok()
            .flatten()
    };
    let (machine, claim) = (state(MACHINE_FILE), state("claim.json"));
    machine.as_ref().or(claim.as_ref())?;
    let matches_state = |other: &UncheckedConfig| {
        machine
            .as_ref()
            .is_some_and(|machine| other.tree.to_str() == machine["tree"].as_str())
            || claim
                .as_ref()
                .is_some_and(|claim| claim["name"] == other.machine_name())
    };
    let is_yaml = |path: &PathBuf| {
        path.extension()
            .is_some_and(|end| end == "yaml" || end == "yml")
    };
    let files = config
        .root
        .read_dir()
        .ok()?
        .flatten()
        .map(|entry| entry.path())
        .filter(is_yaml);
    let matching = files
        .filter_map(|path| try_load_unchecked(&path))
        .filter(matches_state);
    matching.max_by_key(|other| {
        (
            other.path.file_name() == Some(OsStr::new(FILE_NAME)),
            other.path == config.path,
        )
    })
}
