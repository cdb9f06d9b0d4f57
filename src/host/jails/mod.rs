//! The user's jails: those that `lever run` makes, and a list of all that have been brought up.
//!
//! Both are in the user's state directory. Nothing here reads a file from a repository.

pub mod api_key;
mod ports;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};

pub use self::ports::replace_taken_ports;
use super::{copy, programs};
use crate::config::generated::{self, Choices};
use crate::config::{self, BackendKind, FILE_NAME, UncheckedConfig};
use crate::policy::names::Preset;
use crate::util::{crypto, dirs, files, progress};

/// Holds a directory for each jail that `lever run` made.
const GENERATED: &str = "jails";
/// Holds a symlink to the config of each instance.
const REGISTERED: &str = "instances";
const MAX_CPUS: usize = 4;

/// Returns the config of the repository's jail, and writes one if there is none.
pub fn find_or_create(repository: &Path, backend: Option<BackendKind>) -> Result<PathBuf> {
    let parent = dirs::state_dir()?.join(GENERATED);
    anyhow::ensure!(
        !crate::host::tree::Boundary::of(repository)?.is_on_the_way_to(&parent),
        "Lever keeps keys in {}, which is inside this repository; set XDG_STATE_HOME to a directory outside it",
        parent.display()
    );
    files::private_dir(&parent)?;
    let _lock = files::lock(
        &parent.with_extension("lock"),
        "another command is making a jail",
    )?;
    if let Some(found) = generated().find(|config| config.tree == repository) {
        return Ok(found.path);
    }
    let first = config::name_from_dir(repository);
    let mut names =
        std::iter::once(first.clone()).chain((2..).map(|number| format!("{first}-{number}")));
    let others = all()?;
    let is_taken = |name: &String| {
        let path = parent.join(name).join(FILE_NAME);
        path.exists() || others.iter().any(|other| other.name == *name)
    };
    let name = names
        .find(|name| !is_taken(name))
        .expect("the names do not end");
    let path = parent.join(&name).join(FILE_NAME);
    // A config that cannot be read may be this repository's. A second jail would hide its work.
    let twin = parent.join(&first).join(FILE_NAME);
    if twin.exists() && config::configs_in(&parent.join(&first)).next().is_none() {
        return Ok(twin);
    }

    // The ready image has npm, pip and apt. It has neither Cargo nor Go, so those follow the host.
    let mut presets = vec![Preset::Npm, Preset::Pypi, Preset::Debian];
    presets.extend(programs::find("cargo").map(|_| Preset::Crates));
    presets.extend(programs::find("go").map(|_| Preset::Go));
    let choices = Choices {
        name: &name,
        backend: backend.unwrap_or_else(config::default_backend),
        repository,
        presets,
        cpus: std::thread::available_parallelism().map_or(2, |count| count.get().min(MAX_CPUS)),
        ports: ports::free_pair(&others)?,
    };
    files::private_dir(&parent.join(&name))?;
    generated::write(&path, &choices)?;
    Ok(path)
}

/// Returns the config of the jail that `lever run` made for the repository around the current
/// directory.
///
/// That jail wins over `./lever.yaml`, which an agent may have written and the user merged. The
/// exception is an instance that the user has already brought up in this directory.
pub fn for_current_dir() -> Option<PathBuf> {
    static FOUND: OnceLock<Option<PathBuf>> = OnceLock::new();
    FOUND
        .get_or_init(|| for_dir(&std::env::current_dir().ok()?))
        .clone()
}

fn for_dir(dir: &Path) -> Option<PathBuf> {
    let around = generated().filter(|config| dir.starts_with(&config.tree));
    let around = Vec::from_iter(around);
    // Commands such as `lever stop` must find the jail even if git refuses the repository.
    let nearest = around.iter().map(|config| &config.tree).max()?;
    let root = copy::find_root(dir).unwrap_or(nearest.clone());
    let jail = around.iter().find(|config| config.tree == root)?;
    if dir.join(FILE_NAME).exists() {
        if link_to(dir).is_ok_and(|link| link.is_symlink()) && dir.join(config::STATE_DIR).exists()
        {
            return None;
        }
        progress::say(
            "note: using this repository's jail, and not ./lever.yaml; to use that file, pass its path",
        );
    }
    Some(jail.path.clone())
}

pub fn register(config: &UncheckedConfig) -> Result<()> {
    files::private_dir(&dirs::state_dir()?.join(REGISTERED))?;
    let link = link_to(&config.root)?;
    if !fs::read_link(&link).is_ok_and(|target| target == config.path) {
        let _ = fs::remove_file(&link);
        std::os::unix::fs::symlink(&config.path, &link).context("cannot make a symlink")?;
    }
    Ok(())
}

fn link_to(root: &Path) -> Result<PathBuf> {
    let name = crypto::digest(root.as_os_str().as_bytes());
    Ok(dirs::state_dir()?.join(REGISTERED).join(&name[..16]))
}

/// Every jail that `lever run` made, and every other instance that still has its state.
pub fn all() -> Result<Vec<UncheckedConfig>> {
    let mut configs = Vec::from_iter(generated());
    for link in entries(REGISTERED) {
        let Ok(path) = fs::read_link(&link) else {
            continue;
        };
        let root = path.parent().unwrap_or(&path);
        configs.extend(config::applied_in(root).ok().flatten());
    }
    let mut seen = BTreeSet::new();
    configs.retain(|config| seen.insert(config.root.clone()));
    configs.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(configs)
}

/// Each jail's config as it is written, and as it was last applied.
fn generated() -> impl Iterator<Item = UncheckedConfig> {
    let dirs = entries(GENERATED).filter_map(|dir| dir.canonicalize().ok());
    dirs.flat_map(|dir| config::configs_in(&dir))
}

fn entries(name: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let listed = dirs::state_dir()
        .ok()
        .and_then(|dir| dir.join(name).read_dir().ok());
    listed
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}
