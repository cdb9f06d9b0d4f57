//! The hosts that each preset stands for.
//!
//! Four presets are fixed lists. The others are worked out from the host's own package clients, and
//! saved, so that only a bring-up runs a program or uses the network for them.

mod clients;
mod index;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use self::clients::npm_registry;
use crate::config::UncheckedConfig;
use crate::host::backend::image::ready;
use crate::policy::names::{AllowEntry, HostEntry, Preset, Target};
use crate::protocol::mirrors::Mirrors;
use crate::util::{files, progress};

const FILE: &str = "presets.json";

#[derive(Serialize, Deserialize)]
pub struct Presets {
    version: u32,
    found: BTreeMap<Preset, Found>,
}

/// What one package preset was worked out to be.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Found {
    hosts: BTreeSet<HostEntry>,
    /// Only this preset's fields are set.
    mirrors: Mirrors,
}

/// Returns the config's presets as they were last worked out.
pub fn saved(config: &UncheckedConfig) -> Result<Presets> {
    let wanted = package_presets(config);
    let mut found = BTreeMap::new();
    if !wanted.is_empty() {
        found.extend(
            read(config)?
                .into_iter()
                .filter(|(own, _)| wanted.contains(own)),
        );
    }
    Ok(Presets { version: 1, found })
}

/// Works out the config's package presets again, saves them, and says what has changed. A preset that
/// cannot be worked out keeps the hosts that it had.
pub fn refresh(config: &UncheckedConfig) -> Result<()> {
    let wanted = package_presets(config);
    if wanted.is_empty() {
        return Ok(());
    }
    let before = read(config)?;
    let image = ready::pinned(&config.state_dir())?;
    let indexes = image.as_ref().map(|image| &image.indexes);
    let results = std::thread::scope(|scope| {
        let start = |&preset| scope.spawn(move || (preset, index::work_out(preset, indexes)));
        let threads = Vec::from_iter(wanted.iter().map(start)).into_iter();
        Vec::from_iter(threads.map(|thread| thread.join().expect("it does not panic")))
    });
    let mut found = before.clone();
    for (preset, result) in results {
        match (result, before.get(&preset)) {
            (Ok(new), Some(old)) if new == *old => {}
            (Ok(new), old) => {
                let was = old.map(|old| format!("; it was {old}")).unwrap_or_default();
                progress::say(format_args!("The preset {preset} is {new}{was}"));
                found.insert(preset, new);
            }
            (Err(error), old) => {
                let effect = old.map_or("allows nothing".to_owned(), |old| format!("stays {old}"));
                progress::warn(format_args!(
                    "cannot work out the preset {preset}, so it {effect}: {error:#}"
                ));
            }
        }
    }
    if found == before {
        return Ok(());
    }
    let presets = Presets { version: 1, found };
    files::private_dir(&config.state_dir())?;
    files::write_synced(&path(config), &serde_json::to_vec_pretty(&presets)?)
}

impl Presets {
    pub fn hosts(&self, preset: Preset) -> Vec<HostEntry> {
        match fixed_list(preset) {
            Some(list) => {
                let host = |line: &str| line.parse().expect("a test reads each list");
                list.lines().map(host).collect()
            }
            None => {
                let found = self.found.get(&preset).into_iter();
                found.flat_map(|own| own.hosts.clone()).collect()
            }
        }
    }

    /// The indexes that an agent's package clients should use.
    pub fn mirrors(&self) -> Mirrors {
        let mut all = Mirrors::default();
        for Found { mirrors, .. } in self.found.values().cloned() {
            all.variables.extend(mirrors.variables);
            all.debian.extend(mirrors.debian);
            all.cargo_registry = all.cargo_registry.or(mirrors.cargo_registry);
        }
        all
    }
}

impl std::fmt::Display for Found {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&Vec::from_iter(self.hosts.iter().map(ToString::to_string)).join(", "))
    }
}

fn fixed_list(preset: Preset) -> Option<&'static str> {
    match preset {
        Preset::Github => Some(include_str!("lists/github.txt")),
        Preset::DockerHub => Some(include_str!("lists/docker-hub.txt")),
        Preset::Claude => Some(include_str!("lists/claude.txt")),
        Preset::Codex => Some(include_str!("lists/codex.txt")),
        Preset::Npm | Preset::Pypi | Preset::Crates | Preset::Go | Preset::Debian => None,
    }
}

fn package_presets(config: &UncheckedConfig) -> BTreeSet<Preset> {
    let preset = |entry: &AllowEntry| match entry.target {
        Target::Preset(preset) if fixed_list(preset).is_none() => Some(preset),
        _ => None,
    };
    config.allow_hosts.iter().filter_map(preset).collect()
}

fn read(config: &UncheckedConfig) -> Result<BTreeMap<Preset, Found>> {
    let presets = files::read_versioned::<Presets>(&path(config), 1)?;
    Ok(presets.map(|own| own.found).unwrap_or_default())
}

fn path(config: &UncheckedConfig) -> PathBuf {
    config.state_dir().join(FILE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_fixed_list_has_hosts_and_a_package_preset_starts_with_none() {
        let presets = Presets {
            version: 1,
            found: BTreeMap::new(),
        };
        for preset in [
            Preset::Github,
            Preset::DockerHub,
            Preset::Claude,
            Preset::Codex,
        ] {
            assert!(presets.hosts(preset).len() >= 3);
        }
        assert_eq!(presets.hosts(Preset::Npm), []);
    }
}
