//! A process that removes a throwaway instance when its Lever ends, however it ends.

use std::io::PipeWriter;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::Jail;
use crate::config;
use crate::host::backend::Throwaway;
use crate::host::programs;
use crate::util::process::Daemon;
use crate::util::{files, progress, text};

const LIMIT: Duration = Duration::from_secs(300);

/// A new directory for a throwaway instance.
pub fn throwaway_dir() -> Result<PathBuf> {
    // Lima puts sockets in here, and a socket's path is limited to about 100 bytes.
    let base = Some(std::env::temp_dir())
        .filter(|dir| dir.as_os_str().len() <= 24)
        .unwrap_or("/tmp".into());
    let dir = tempfile::Builder::new().prefix("lever-").tempdir_in(&base);
    Ok(dir
        .with_context(|| format!("cannot create a directory in {}", base.display()))?
        .keep()
        .canonicalize()?)
}

/// Dropping it removes the lab, and waits for that.
pub struct Janitor {
    dir: PathBuf,
    daemon: Daemon,
    /// The janitor starts work when this closes, which the kernel does if the runner cannot.
    lifeline: Option<PipeWriter>,
}

impl Janitor {
    pub fn hire(dir: &Path) -> Result<Self> {
        let (watched, lifeline) = std::io::pipe()?;
        let janitor = Self {
            dir: dir.to_owned(),
            daemon: Daemon::new(dir, "janitor"),
            lifeline: Some(lifeline),
        };
        let mut sweep = programs::command(programs::own()?)
            .pass_env(&["HOME", "XDG_CACHE_HOME"])
            .dir(Path::new("/"));
        let watched = format!("/dev/fd/{}", sweep.inherit(watched));
        janitor
            .daemon
            .start(sweep.args(["lab", "sweep"]).arg(dir).arg(watched), false)?;
        Ok(janitor)
    }
}

impl Drop for Janitor {
    /// Not `wait_until`: this wait must outlast a Ctrl-C.
    fn drop(&mut self) {
        let (started, pid) = (Instant::now(), self.daemon.pid());
        self.lifeline = None;
        while pid.is_some_and(|pid| nix::sys::signal::kill(pid, None).is_ok())
            && started.elapsed() < LIMIT
        {
            std::thread::sleep(Duration::from_millis(10));
        }
        if let Some(Err(error)) = self.dir.exists().then(|| remove(&self.dir)) {
            let dir = text::shell_word(&self.dir.to_string_lossy());
            progress::warn(format_args!(
                "the lab is left behind: {error:#}\nRun: lever destroy {dir} && rm -r {dir}"
            ));
        }
    }
}

/// The janitor's own work.
pub fn sweep(dir: &Path, lifeline: &Path) -> Result<()> {
    anyhow::ensure!(
        dir.join("janitor.lock").exists(),
        "{} is not a lab",
        dir.display()
    );
    std::fs::read(lifeline)?;
    remove(dir)
}

fn remove(dir: &Path) -> Result<()> {
    if dir.join(config::FILE_NAME).exists() {
        Jail::open(config::load_text(Some(dir))?, Some(Throwaway::default()))?.destroy()?;
    }
    files::remove_dir(dir)
}
