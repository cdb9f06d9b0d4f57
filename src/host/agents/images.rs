//! Loading images into the guest, from an archive or from the host's podman or Docker.
//!
//! Lever never pulls an image.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::config::Agent;
use crate::host::backend::image::ready;
use crate::host::instance::Jail;
use crate::host::programs;
use crate::host::programs::require;
use crate::protocol::control::{
    self, HasImage, HasReadyImage, LoadImages, LoadedImage, UnpackReadyImage,
};
use crate::util::exit::BadInput;
use crate::util::process::Cmd;
use crate::util::{files, progress};

const VERSION: u32 = 1;
const LOAD_LIMIT: Duration = Duration::from_secs(3600);
const ENGINE_ENV: [&str; 9] = [
    "HOME",
    "XDG_RUNTIME_DIR",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "CONTAINER_HOST",
    "CONTAINER_CONNECTION",
    "DOCKER_HOST",
    "DOCKER_CONTEXT",
    "DOCKER_CONFIG",
];

/// `images.json`: the id that each image name in the config stands for. Agents run by id, so that a
/// tag in one archive cannot replace an image from another.
#[derive(Default, Serialize, Deserialize)]
struct ImageIndex {
    version: u32,
    images: BTreeMap<String, Image>,
}

#[derive(Serialize, Deserialize)]
struct Image {
    /// Identifies the version of the archive, or of the host's image, that was loaded.
    source: String,
    id: String,
}

impl Jail {
    /// Loads each image that the guest lacks, and each archive that has changed. With `renew`, it
    /// also reloads each image that has changed in the host's podman or Docker.
    pub fn load_images(&self, renew: bool) -> Result<()> {
        self.require_running()?;
        // A load can take many minutes, so it does not hold the instance's lock.
        let lock = self.config.state_dir().join("images.lock");
        let _lock = files::lock(&lock, "another command is loading an image")?;
        self.unpack_ready_image()?;
        let mut wanted = BTreeMap::new();
        for agent in self
            .config
            .agents()
            .filter(|agent| !agent.uses_ready_image())
        {
            if let Some(name) = &agent.image {
                let archive = wanted.entry(name.as_str()).or_insert(None);
                *archive = archive.or(agent.image_tar.as_deref());
            }
        }
        let mut index = self.image_index()?;
        for (name, archive) in wanted {
            let known = index.images.get(name);
            let present = self.ask(HasImage(known.map_or(name, |image| &image.id).to_owned()))?;
            let is_loaded =
                |source: &str| present && known.is_some_and(|image| image.source == source);
            let image = match archive {
                Some(archive) if is_loaded(&archive_version(archive)?) => continue,
                Some(archive) => {
                    let source = archive_version(archive)?;
                    let id = pick(name, &self.load(name, archive)?).with_context(|| {
                        format!(
                            "{} does not hold {name}; save that image, or correct `image`",
                            archive.display()
                        )
                    })?;
                    Image { source, id }
                }
                None if present && !renew => continue,
                None => match on_host(name) {
                    Some((_, source)) if is_loaded(&source) => continue,
                    Some((engine, source)) => Image {
                        id: self.copy_from(&engine, name)?,
                        source,
                    },
                    None if present => continue,
                    None => bail!(
                        "the image {name} is not in the jail, nor in this host's podman or Docker; \
                         build or pull it here, or name its archive in `image_tar`"
                    ),
                },
            };
            index.version = VERSION;
            index.images.insert(name.to_owned(), image);
            files::write_synced(
                &self.image_index_path(),
                &serde_json::to_vec_pretty(&index)?,
            )?;
        }
        Ok(())
    }

    /// Switches to the cache's build of the ready image. Call this before the bring-up.
    pub fn renew_ready_image(&self) -> Result<()> {
        if self.config.uses_ready_image() {
            ready::pin_newest(&self.config)?;
        }
        Ok(())
    }

    fn unpack_ready_image(&self) -> Result<()> {
        if !self.config.uses_ready_image() || self.backend.profile().attaches_ready_image {
            return Ok(());
        }
        let image = ready::require_pinned(&self.config)?;
        if self.ask(HasReadyImage(image.id.clone()))? {
            return Ok(());
        }
        let archive = File::open(image.archive()).context("cannot read the agent image")?;
        progress::reading("Unpacking the agent image in the jail", &archive, || {
            self.ask_with_input(UnpackReadyImage(image.id), &archive, LOAD_LIMIT)
        })
    }

    pub(super) fn image_of(&self, agent: &Agent) -> Result<control::Image> {
        if agent.uses_ready_image() {
            let id = ready::require_pinned(&self.config)?.id;
            let is_attached = self.backend.profile().attaches_ready_image;
            ensure!(
                !is_attached || self.backend.attached_image()?.as_ref() == Some(&id),
                "the machine was started without this agent image; run `lever apply`"
            );
            return Ok(control::Image::Ready { id, is_attached });
        }
        self.loaded_image_of(agent).map(control::Image::Loaded)
    }

    /// The id or name that podman is given for this agent.
    fn loaded_image_of(&self, agent: &Agent) -> Result<String> {
        let Some(name) = &agent.image else {
            bail!(BadInput::new(format!(
                "{} has no image; set `manager.image`",
                agent.name
            )));
        };
        match self.image_index()?.images.remove(name) {
            Some(image) => Ok(image.id),
            None if agent.image_tar.is_some() => {
                bail!("the image {name} is not loaded; run `lever up`")
            }
            None => Ok(name.clone()),
        }
    }

    fn copy_from(&self, engine: &Path, name: &str) -> Result<String> {
        let archive = self.config.state_dir().join("image.tar");
        let _ = fs::remove_file(&archive);
        let save = engine_command(engine)
            .args(["save", "--output"])
            .arg(&archive)
            .arg(name);
        let saved = progress::step(&format!("Exporting {name}"), || save.run(LOAD_LIMIT));
        let loaded = saved
            .map_err(Into::into)
            .and_then(|_| self.load(name, &archive));
        let _ = fs::remove_file(&archive);
        match &loaded?[..] {
            [only] => Ok(only.id.as_str().to_owned()),
            other => bail!(
                "{name} names {} images on this host; give it a tag",
                other.len()
            ),
        }
    }

    fn load(&self, name: &str, archive: &Path) -> Result<Vec<LoadedImage>> {
        let file =
            File::open(archive).with_context(|| format!("cannot read {}", archive.display()))?;
        progress::reading(&format!("Loading {name} into the jail"), &file, || {
            self.ask_with_input(LoadImages, &file, LOAD_LIMIT)
        })
        .with_context(|| {
            format!(
                "cannot load {}, which must be from `podman save` or `docker save`",
                archive.display()
            )
        })
    }

    fn image_index(&self) -> Result<ImageIndex> {
        Ok(files::read_versioned(&self.image_index_path(), VERSION.into())?.unwrap_or_default())
    }

    fn image_index_path(&self) -> PathBuf {
        self.config.state_dir().join("images.json")
    }
}

fn archive_version(archive: &Path) -> Result<String> {
    let found = archive
        .metadata()
        .with_context(|| format!("cannot read {}", archive.display()))?;
    Ok(format!(
        "{} {} {}",
        archive.display(),
        found.len(),
        jiff::Timestamp::try_from(found.modified()?)?
    ))
}

/// Returns the first of podman and Docker that has the image, and the image's id there.
fn on_host(name: &str) -> Option<(PathBuf, String)> {
    ["podman", "docker"].into_iter().find_map(|engine| {
        let engine = require(engine, "").ok()?;
        let inspect =
            engine_command(&engine).args(["image", "inspect", "--format", "{{.Id}}", name]);
        Some((
            engine,
            inspect.run(Duration::from_secs(60)).ok()?.trim().to_owned(),
        ))
    })
}

fn engine_command(engine: &Path) -> Cmd {
    programs::command(engine).pass_env(&ENGINE_ENV)
}

/// Finds the loaded image that `name` refers to. A digest in `name` may be the manifest's or the id.
fn pick(name: &str, loaded: &[LoadedImage]) -> Option<String> {
    let is_named = |image: &&LoadedImage| match name.split_once("@sha256:") {
        Some((_, digest)) => {
            image.id.as_str() == digest
                || image.digest.as_str().strip_prefix("sha256:") == Some(digest)
        }
        None => {
            let tagged = name
                .rsplit('/')
                .next()
                .is_some_and(|last| last.contains(':'));
            let name = if tagged {
                name.to_owned()
            } else {
                format!("{name}:latest")
            };
            let prefixes = ["", "localhost/", "docker.io/", "docker.io/library/"];
            image.names.iter().any(|full| {
                full.as_str()
                    .strip_suffix(&name)
                    .is_some_and(|rest| prefixes.contains(&rest))
            })
        }
    };
    loaded
        .iter()
        .find(is_named)
        .map(|image| image.id.as_str().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_archive_must_hold_the_name_or_the_digest() {
        let id = "a".repeat(64);
        let loaded = [LoadedImage {
            id: id.clone().try_into().unwrap(),
            digest: "sha256:bb".into(),
            names: vec!["localhost/agent:latest".into()],
        }];
        let by_id = format!("x/y@sha256:{id}");
        for name in [
            "agent",
            "localhost/agent",
            "localhost/agent:latest",
            &by_id,
            "x/y@sha256:bb",
        ] {
            assert_eq!(pick(name, &loaded).as_ref(), Some(&id), "{name}");
        }
        for name in [
            "gent",
            "localhost/agent:2",
            "other/agent",
            "localhost/agent@sha256:cc",
        ] {
            assert_eq!(pick(name, &loaded), None, "{name}");
        }
    }
}
