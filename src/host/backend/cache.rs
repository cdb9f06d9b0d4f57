//! Manages the user's cache of images, boot snapshots and builds of `lever-agent`.
//!
//! Each entry is a directory named by the hash of its recipe. A manifest in the directory is
//! checked before each use.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::util::{crypto, files, progress};

const MANIFEST: &str = "manifest.json";
const VERSION: u32 = 1;
const KINDS: [&str; 4] = ["images", "snapshots", "agents", "ready-images"];

pub struct CacheEntry {
    dir: PathBuf,
}

/// A cache entry as `lever image list` shows it.
#[derive(Serialize)]
pub struct Listed {
    pub kind: &'static str,
    pub path: PathBuf,
    pub bytes: u64,
    pub built_at: Option<jiff::Timestamp>,
    /// For a snapshot, the identity of the image that the snapshot was booted from.
    pub parent: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    built_at: jiff::Timestamp,
    parent: Option<String>,
    files: BTreeMap<String, Fingerprint>,
}

#[derive(Serialize, Deserialize)]
struct Fingerprint {
    bytes: u64,
    modified: (i64, i64),
    sha256: String,
}

impl CacheEntry {
    pub fn image(recipe: &str) -> Result<Self> {
        Self::new(KINDS[0], recipe)
    }

    pub fn snapshot(recipe: &str) -> Result<Self> {
        Self::new(KINDS[1], recipe)
    }

    pub fn agent(recipe: &str) -> Result<Self> {
        Self::new(KINDS[2], recipe)
    }

    pub fn ready_image(recipe: &str) -> Result<Self> {
        Self::new(KINDS[3], recipe)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Calls `build` to fill a new directory, unless the entry exists and matches its manifest. A
    /// lock ensures that only one process builds.
    pub fn ensure(
        &self,
        parent: Option<&Self>,
        build: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        if self.matches_manifest() {
            return Ok(());
        }
        let _lock = self.lock()?;
        if self.matches_manifest() {
            return Ok(());
        }
        if self.dir.exists() {
            progress::warn(format_args!(
                "{} is damaged, so it is made again",
                self.dir.display()
            ));
        }
        self.build(parent, build)
    }

    /// Builds the entry again. If `build` fails, the existing entry is kept.
    pub fn rebuild(&self, build: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let _lock = self.lock()?;
        self.build(None, build)
    }

    /// Returns a digest of the entry's files, which differs between builds of one recipe.
    pub fn identity(&self) -> Result<String> {
        let manifest = self
            .manifest()
            .with_context(|| format!("{} has no manifest", self.dir.display()))?;
        Ok(crypto::digest(
            String::from_iter(manifest.files.into_values().map(|file| file.sha256)).as_bytes(),
        ))
    }

    /// The hash that the manifest records for one of the entry's files.
    pub fn sha256_of(&self, name: &str) -> Option<String> {
        Some(self.manifest()?.files.remove(name)?.sha256)
    }

    pub fn built_at(&self) -> Option<jiff::Timestamp> {
        self.manifest().map(|manifest| manifest.built_at)
    }

    pub fn remove(&self) -> Result<()> {
        let _lock = self.lock()?;
        files::remove_dir(&self.dir)
    }

    fn new(kind: &str, recipe: &str) -> Result<Self> {
        Ok(Self {
            dir: crate::host::dirs::cache_dir()?
                .join(kind)
                .join(&crypto::digest(recipe.as_bytes())[..16]),
        })
    }

    fn manifest(&self) -> Option<Manifest> {
        let manifest: Manifest =
            serde_json::from_slice(&fs::read(self.dir.join(MANIFEST)).ok()?).ok()?;
        (manifest.version == VERSION).then_some(manifest)
    }

    /// Whether the files match the manifest. For speed, a file is hashed only if its modification
    /// time has changed.
    pub fn matches_manifest(&self) -> bool {
        self.check(false)
    }

    /// Like [`Self::matches_manifest`], but hashes every file, so it also finds corruption that left the
    /// size and modification time unchanged.
    pub fn is_intact(&self) -> bool {
        self.check(true)
    }

    fn check(&self, hash_all: bool) -> bool {
        let intact = |(name, saved): (&String, &Fingerprint)| {
            let path = self.dir.join(name);
            path.metadata().is_ok_and(|now| {
                let trusted = !hash_all && (now.mtime(), now.mtime_nsec()) == saved.modified;
                now.len() == saved.bytes
                    && (trusted || sha256(&path).is_ok_and(|hash| hash == saved.sha256))
            })
        };
        self.manifest()
            .is_some_and(|manifest| manifest.files.iter().all(intact))
    }

    fn lock(&self) -> Result<File> {
        files::private_dir(self.dir.parent().expect("an entry is inside the cache"))?;
        files::lock(
            &self.dir.with_extension("lock"),
            "another Lever process is filling the cache",
        )
    }

    fn build(&self, parent: Option<&Self>, build: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let partial = self.dir.with_extension("partial");
        files::remove_dir(&partial)?;
        files::private_dir(&partial)?;
        let built = build(&partial)
            .and_then(|()| write_manifest(&partial, parent.map(Self::identity).transpose()?));
        let built = built.map_err(|error| files::explain_full_disk(&partial, error));
        if built.is_err() {
            let _ = files::remove_dir(&partial);
        }
        built?;
        files::remove_dir(&self.dir)?;
        fs::rename(&partial, &self.dir)
            .with_context(|| format!("cannot create {}", self.dir.display()))
    }
}

impl Listed {
    pub fn entry(&self) -> CacheEntry {
        CacheEntry {
            dir: self.path.clone(),
        }
    }
}

pub fn list() -> Result<Vec<Listed>> {
    let mut listed = Vec::new();
    for kind in KINDS {
        let dirs = fs::read_dir(crate::host::dirs::cache_dir()?.join(kind))
            .into_iter()
            .flatten()
            .flatten();
        for path in dirs.map(|dir| dir.path()).filter(|path| path.is_dir()) {
            let files = fs::read_dir(&path).into_iter().flatten().flatten();
            let bytes = files
                .filter_map(|file| file.metadata().ok())
                .map(|file| file.blocks() * 512)
                .sum();
            let manifest = CacheEntry { dir: path.clone() }.manifest();
            let built_at = manifest.as_ref().map(|manifest| manifest.built_at);
            listed.push(Listed {
                kind,
                path,
                bytes,
                built_at,
                parent: manifest.and_then(|manifest| manifest.parent),
            });
        }
    }
    listed.sort_by_key(|entry| (entry.kind, entry.built_at));
    Ok(listed)
}

fn write_manifest(dir: &Path, parent: Option<String>) -> Result<()> {
    let mut files = BTreeMap::new();
    for file in fs::read_dir(dir)? {
        let file = file?;
        // QEMU may run as another user, and reopens the descriptors that it inherits. So the files
        // must be readable by everyone.
        fs::set_permissions(file.path(), fs::Permissions::from_mode(0o444))?;
        File::open(file.path())?.sync_all()?;
        let found = file.metadata()?;
        let modified = (found.mtime(), found.mtime_nsec());
        let fingerprint = Fingerprint {
            bytes: found.len(),
            modified,
            sha256: sha256(&file.path())?,
        };
        files.insert(file.file_name().to_string_lossy().into_owned(), fingerprint);
    }
    let manifest = Manifest {
        version: VERSION,
        built_at: jiff::Timestamp::now(),
        parent,
        files,
    };
    files::write_synced(&dir.join(MANIFEST), &serde_json::to_vec_pretty(&manifest)?)
}

pub fn sha256(path: &Path) -> std::io::Result<String> {
    let (mut file, mut buffer) = (File::open(path)?, vec![0; 1 << 20]);
    let mut hash = ring::digest::Context::new(&ring::digest::SHA256);
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hex::encode(hash.finish())),
            read => hash.update(&buffer[..read]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_built_once_and_again_after_damage() {
        let cache = tempfile::tempdir().unwrap();
        let entry = CacheEntry {
            dir: cache.path().join("key"),
        };
        let mut builds = 0;
        let mut ensure = || {
            let build = |dir: &Path| {
                builds += 1;
                Ok(fs::write(dir.join("disk"), "good")?)
            };
            entry.ensure(None, build).unwrap();
            builds
        };
        assert_eq!((ensure(), ensure()), (1, 1));

        let disk = entry.dir.join("disk");
        fs::remove_file(&disk).unwrap();
        fs::write(&disk, "evil").unwrap();
        File::open(&disk)
            .unwrap()
            .set_modified(std::time::UNIX_EPOCH)
            .unwrap();
        assert_eq!(ensure(), 2);
        let built_mtime = disk.metadata().unwrap().modified().unwrap();
        let rewrite = |text| {
            fs::remove_file(&disk).unwrap();
            fs::write(&disk, text).unwrap();
            File::open(&disk)
                .unwrap()
                .set_modified(built_mtime)
                .unwrap();
            entry.is_intact()
        };
        assert_eq!((rewrite("evil"), rewrite("good")), (false, true));
        assert!(entry.rebuild(|_| anyhow::bail!("no network")).is_err());
        assert_eq!(fs::read_to_string(disk).unwrap(), "good");
    }
}
