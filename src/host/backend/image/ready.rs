//! Builds and caches the ready image: a root filesystem for agents, with Claude Code and the usual
//! tools of a developer.
//!
//! An instance pins the build that it first used, by hard links in its state directory. So all
//! jails share the same files, and a rebuild changes no jail until `--fresh`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::{Sudo, bootstrap};
use crate::config::{BackendKind, UncheckedConfig};
use crate::host::backend::cache::CacheEntry;
use crate::host::backend::{Machine, arch};
use crate::host::instance::{build_machine, setup};
use crate::host::network::presets;
use crate::host::programs;
use crate::util::text::shell_words;
use crate::util::{files, progress};

const ARCHIVE: &str = "root.tar";
const DISK: &str = "root.ext4";
const PIN: &str = "ready-image.json";
const PINNED_FILES: &str = "ready-image";
const LIMIT: Duration = Duration::from_secs(3600);
const LABEL: &str =
    "Building the agent image, once; this downloads Claude Code and takes a few minutes";

const SCRIPT: &str = include_str!("../../../guest/setup/ready-image.sh");
const BUILD_IN_GUEST: &str = include_str!("../../../guest/setup/ready-image-build.sh");
const PACKAGES: &str = "build-essential ca-certificates curl file git iproute2 jq less nano nodejs npm \
                        openssh-client pkgconf procps python-is-python3 python3-dev python3-pip python3-venv \
                        ripgrep sudo tzdata unzip xz-utils";
const OPTIONS: [&str; 5] = [
    "--variant=minbase",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    "--customize-hook=upload setup.sh /setup.sh",
    "--customize-hook=chroot \"$1\" sh /setup.sh && rm \"$1/setup.sh\"",
];
/// Runs under fakeroot, so that an ordinary user can keep the archive's owners and modes.
const MAKE_DISK: &str = "set -e; mkdir root; tar --numeric-owner -xpf root.tar -C root --exclude='./dev/*'
mke2fs -q -t ext4 -O ^has_journal -m 0 -E root_owner=0:0 -d root root.ext4 $(($(wc -c <root.tar) / 512))k";

/// The package indexes that the image's own clients use by default.
#[derive(Serialize, Deserialize)]
pub struct Indexes {
    pub npm: String,
    pub pip: String,
    /// Maps `debian` and `debian-security` to the URL of that archive.
    pub debian: BTreeMap<String, String>,
}

/// `ready-image.json`: the build that an instance uses.
#[derive(Serialize, Deserialize)]
pub struct Pinned {
    version: u32,
    pub id: String,
    pub indexes: Indexes,
    #[serde(skip)]
    dir: PathBuf,
}

impl Pinned {
    pub fn archive(&self) -> PathBuf {
        self.dir.join(ARCHIVE)
    }

    #[cfg(target_os = "linux")]
    pub fn disk(&self) -> PathBuf {
        self.dir.join(DISK)
    }
}

pub fn entry() -> Result<CacheEntry> {
    CacheEntry::ready_image(&[&options().join(" "), SCRIPT, MAKE_DISK].join("\n"))
}

/// On a Mac, `backend` runs the VM in which the image is built.
pub fn ensure(backend: BackendKind, sudo: Sudo) -> Result<CacheEntry> {
    let entry = entry()?;
    entry.ensure(None, |into| build(into, backend, sudo))?;
    Ok(entry)
}

pub fn rebuild(backend: BackendKind, sudo: Sudo) -> Result<CacheEntry> {
    let entry = entry()?;
    entry.rebuild(|into| build(into, backend, sudo))?;
    Ok(entry)
}

pub fn pinned(state_dir: &Path) -> Result<Option<Pinned>> {
    let pin = files::read_versioned::<Pinned>(&state_dir.join(PIN), 1)?;
    Ok(pin.map(|pin| Pinned {
        dir: state_dir.join(PINNED_FILES).join(&pin.id),
        ..pin
    }))
}

pub fn pinned_for(machine: &Machine) -> Result<Option<Pinned>> {
    Ok(pinned(&machine.state_dir)?.filter(|_| machine.uses_ready_image))
}

pub fn require_pinned(config: &UncheckedConfig) -> Result<Pinned> {
    pinned(&config.state_dir())?.context("the jail has no agent image yet; run `lever apply`")
}

pub fn pin_if_unpinned(config: &UncheckedConfig) -> Result<()> {
    match pinned(&config.state_dir())? {
        Some(pin) if pin.dir.join(file_for(config)).exists() => Ok(()),
        _ => pin_newest(config),
    }
}

/// Makes the instance use the build that is in the cache, and builds one if there is none.
pub fn pin_newest(config: &UncheckedConfig) -> Result<()> {
    let (entry, state) = (ensure(config.backend, Sudo::Never)?, config.state_dir());
    let id = entry.identity()?[..16].to_owned();
    let dir = state.join(PINNED_FILES).join(&id);
    files::private_dir(&dir)?;
    let _lock = files::lock(
        &state.join("ready-image.lock"),
        "another command is linking the agent image",
    )?;
    let (old, name) = (pinned(&state)?, file_for(config));
    if old.as_ref().is_some_and(|old| old.id == id) && dir.join(name).exists() {
        return Ok(());
    }
    files::link_or_copy(&entry.dir().join(name), &dir.join(name))?;
    let indexes = serde_json::from_slice(&fs::read(entry.dir().join("indexes.json"))?)?;
    let pin = Pinned {
        version: 1,
        id,
        indexes,
        dir,
    };
    files::write_synced(&state.join(PIN), &serde_json::to_vec_pretty(&pin)?)?;
    let older = old.filter(|old| old.id != pin.id);
    older.iter().try_for_each(|old| files::remove_dir(&old.dir))
}

fn file_for(config: &UncheckedConfig) -> &'static str {
    match config.backend {
        BackendKind::Qemu => DISK,
        BackendKind::Lima | BackendKind::Orbstack => ARCHIVE,
    }
}

fn options() -> Vec<String> {
    let own = [
        format!("--architectures={}", arch::HOST.debian),
        format!("--include={PACKAGES}"),
    ];
    OPTIONS.map(str::to_owned).into_iter().chain(own).collect()
}

fn build(into: &Path, backend: BackendKind, sudo: Sudo) -> Result<()> {
    let scratch = tempfile::tempdir_in(into)?;
    let work = scratch.path();
    super::require_space(into, 5, 2)?;
    if cfg!(target_os = "linux") {
        build_on_host(work, sudo).map_err(|error| files::explain_full_disk(work, error))?;
        fs::rename(work.join(DISK), into.join(DISK))?;
    } else {
        let job = build_machine::Job {
            label: LABEL,
            files: &[("setup.sh", &setup_script())],
            script: &format!("set -- {}\n{BUILD_IN_GUEST}", shell_words(options())),
            product: ARCHIVE,
        };
        job.run(backend, work)?;
    }
    let indexes = programs::command("tar").args(["-xOf", ARCHIVE, "./etc/lever-indexes.json"]);
    let indexes = indexes.dir(work).run(LIMIT)?;
    serde_json::from_str::<Indexes>(&indexes)
        .context("the image does not name its package indexes")?;
    fs::write(into.join("indexes.json"), indexes)?;
    Ok(fs::rename(work.join(ARCHIVE), into.join(ARCHIVE))?)
}

fn build_on_host(work: &Path, sudo: Sudo) -> Result<()> {
    arch::require_supported()?;
    super::require_tools()?;
    fs::write(work.join("setup.sh"), setup_script())?;
    let options = [vec!["--mode=unshare".to_owned()], options()].concat();
    bootstrap::root_archive(LABEL, work, options, sudo)?;
    let disk = programs::command("fakeroot")
        .args(["sh", "-c", MAKE_DISK])
        .dir(work);
    progress::with_spinner("Making the image's disk", || disk.run(LIMIT))?;
    Ok(())
}

/// The image trusts the certificate authorities that the host does, so that it works behind a proxy
/// that inspects TLS.
fn setup_script() -> String {
    let authorities = rustls_native_certs::load_native_certs().certs;
    let authorities = Vec::from_iter(authorities.iter().map(|der| BASE64_STANDARD.encode(der)));
    // A URL with `@` has credentials, which stay on the host.
    let registry = presets::npm_registry()
        .ok()
        .filter(|url| !url.contains('@'));
    let inputs = [
        ("AUTHORITIES", &*authorities.join("\n")),
        ("REGISTRY", &registry.unwrap_or_default()),
    ];
    setup::with_inputs(&inputs, SCRIPT)
}
