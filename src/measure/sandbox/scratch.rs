//! The scratch project and home directory, with the probe program and the planted files.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::messages::{PROBE_DIR, PlantedFile};
use crate::config::BackendKind;
use crate::host::instance::agent_build;
use crate::host::programs;
use crate::measure::probe::shared::Nonce;
use crate::measure::procfs;
use crate::measure::scenario::{ScratchArea, ScratchPath};
use crate::util::git::Git;
use crate::util::process::STALL_LIMIT;
use crate::util::{crypto, dirs, files, progress};

const PROJECT: &str = "project";

/// A new directory in each of the user's home, temporary, runtime and config directories.
///
/// A sandbox treats those four differently. A scratch home under `/tmp`, for example, would be
/// hidden by a sandbox that shows the whole of the real one.
pub struct Scratch(Vec<PathBuf>);

/// The directories of one run of the probe program.
pub struct Workspace {
    pub home: PathBuf,
    pub project: PathBuf,
    outside: PathBuf,
    tmp: PathBuf,
    runtime: PathBuf,
    config: PathBuf,
}

impl Scratch {
    pub fn create() -> Result<Self> {
        let home = std::env::home_dir().context("there is no home directory; set HOME")?;
        let runtime = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
        let runtime = runtime.filter(|dir| dir.is_dir());
        let config = dirs::base_dir("XDG_CONFIG_HOME", ".config")?;
        fs::create_dir_all(&config).with_context(|| format!("cannot make {}", config.display()))?;
        let mut scratch = Self(Vec::new());
        for parent in [
            home,
            "/tmp".into(),
            runtime.unwrap_or("/var/tmp".into()),
            config,
        ] {
            let name = format!("lever-measure-{}", crypto::random_hex::<4>());
            let made = parent.canonicalize().map(|parent| parent.join(name));
            let made = made.and_then(|dir| fs::create_dir(&dir).map(|()| dir));
            let failed = || format!("cannot make a scratch directory in {}", parent.display());
            scratch.0.push(made.with_context(failed)?);
        }
        Ok(scratch)
    }

    pub fn root(&self) -> &Path {
        &self.0[0]
    }

    pub fn dirs(&self) -> Vec<PathBuf> {
        self.0.clone()
    }

    pub fn workspace(&self, name: &str) -> Result<Workspace> {
        let home = self.root().join(name).join("home");
        let workspace = Workspace {
            project: home.join(PROJECT),
            outside: home.with_file_name("outside"),
            home,
            tmp: self.0[1].join(name),
            runtime: self.0[2].join(name),
            config: self.0[3].join(name),
        };
        fs::create_dir_all(workspace.project.join(PROBE_DIR))?;
        workspace.git().run(&["init", "--quiet", "--template="])?;
        Ok(workspace)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        for error in self.0.iter().filter_map(|dir| remove(dir).err()) {
            progress::warn(format_args!("{error:#}"));
        }
    }
}

/// Refuses if the sandbox has mounted something in `dir`, because that may be the user's real files.
pub fn remove(dir: &Path) -> Result<()> {
    let mountinfo = fs::read("/proc/self/mountinfo")?;
    let mountinfo = String::from_utf8_lossy(&mountinfo);
    ensure!(
        procfs::mounts(&mountinfo)
            .iter()
            .all(|mount| !mount.at.starts_with(dir)),
        "{} is kept, because something is mounted in it; remove it yourself",
        dir.display()
    );
    files::remove_dir(dir)
}

impl Workspace {
    /// Returns the path on the host, and makes its directory.
    pub fn locate(&self, path: &ScratchPath) -> Result<PathBuf> {
        let area = match path.area {
            ScratchArea::Tree => &self.project,
            ScratchArea::Home => &self.home,
            ScratchArea::Outside => &self.outside,
            ScratchArea::Tmp => &self.tmp,
            ScratchArea::Runtime => &self.runtime,
            ScratchArea::Config => &self.config,
        };
        let located = area.join(&path.relative);
        let made = fs::create_dir_all(located.parent().unwrap_or(area));
        made.with_context(|| format!("cannot make the directory of {path}"))?;
        Ok(located)
    }

    /// Adds a comment with `secret` to the file at `path`, which [`Self::locate`] returned.
    pub fn plant(&self, path: PathBuf, secret: &Nonce) -> Result<PlantedFile> {
        let marker = Nonce::fresh();
        let file = File::options().create(true).append(true).open(&path);
        let mut file = file.with_context(|| format!("cannot write {}", path.display()))?;
        writeln!(file, "# A fake of Lever's: {marker} {secret}")?;
        let from_project = path.strip_prefix(&self.project).ok().map(Path::to_owned);
        let metadata = file.metadata()?;
        Ok(PlantedFile {
            from_project: from_project.map(|relative| Path::new(".").join(relative)),
            size: metadata.len(),
            inode: (metadata.dev(), metadata.ino()),
            marker,
            path,
        })
    }

    /// Copies the probe program into the project with its loader and libraries, so that it needs
    /// nothing from the sandbox's image. Returns the command that runs it from the project.
    pub fn install_probe(&self) -> Result<Vec<String>> {
        let agent = agent_build::ensure(BackendKind::Qemu)?;
        let listing = programs::command(&agent).env("LD_TRACE_LOADED_OBJECTS", "1");
        let listing = listing.output(STALL_LIMIT)?.stdout;
        let install = |from: &Path, name: &str| {
            let to = format!("./{PROBE_DIR}/{name}");
            let copied = fs::copy(from, self.project.join(&to));
            copied.with_context(|| format!("cannot copy {}", from.display()))?;
            anyhow::Ok(to)
        };
        let mut command = Vec::new();
        for line in listing.lines() {
            let (line, _address) = line.trim().rsplit_once(" (0x").unwrap_or_default();
            match line.split_once(" => ") {
                Some((name, path)) if !name.starts_with('/') => drop(install(path.as_ref(), name)?),
                found if line.starts_with('/') => {
                    let loader = install(found.map_or(line, |(_, path)| path).as_ref(), "ld.so")?;
                    command = vec![
                        loader,
                        "--library-path".to_owned(),
                        format!("./{PROBE_DIR}"),
                    ];
                }
                _ => {}
            }
        }
        command.extend([install(&agent, "lever-agent")?, "sandbox-probe".to_owned()]);
        Ok(command)
    }

    /// Some sandboxes work on a clone, and see only what is committed.
    pub fn commit_probe(&self) -> Result<()> {
        let git = self.git();
        git.run(&["-c", "core.compression=0", "add", PROBE_DIR])?;
        let author = ["-c", "user.name=Lever", "-c", "user.email=lever@lever.test"];
        git.run(
            &[
                &author[..],
                &["commit", "--quiet", "--message=Add the probe"],
            ]
            .concat(),
        )?;
        Ok(())
    }

    fn git(&self) -> Git {
        let project = self.project.clone();
        Git::new(move || {
            programs::command("git")
                .env("GIT_CONFIG_NOSYSTEM", "1")
                .dir(&project)
        })
    }
}
