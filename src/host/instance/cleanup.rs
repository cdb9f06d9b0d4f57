//! The cleanup process, which removes a temporary instance when Lever exits, even after `kill -9`.

use std::io::PipeWriter;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::Instance;
use crate::config;
use crate::host::backend::BootOptions;
use crate::host::programs;
use crate::util::process::Daemon;
use crate::util::{files, progress, text};

const LIMIT: Duration = Duration::from_secs(300);

/// Creates a directory for a temporary instance.
pub fn temporary_dir() -> Result<PathBuf> {
    // Lima puts sockets in this directory, and a socket's path is limited to about 100 bytes.
    let base = Some(std::env::temp_dir()).filter(|dir| dir.as_os_str().len() <= 24);
    let base = base.unwrap_or("/tmp".into());
    let dir = tempfile::Builder::new().prefix("lever-").tempdir_in(&base);
    let dir = dir.with_context(|| format!("cannot create a directory in {}", base.display()))?;
    Ok(dir.keep().canonicalize()?)
}

/// Dropping this removes the instance, and waits until that is done.
pub struct CleanupProcess {
    dir: PathBuf,
    daemon: Daemon,
    /// The process starts its work when this pipe closes. If Lever dies, the kernel closes it.
    pipe: Option<PipeWriter>,
}

impl CleanupProcess {
    pub fn spawn(dir: &Path) -> Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        let cleanup = Self {
            dir: dir.to_owned(),
            daemon: Daemon::new(dir, "cleanup"),
            pipe: Some(writer),
        };
        let mut command = programs::command(programs::current_exe()?)
            .pass_env(&["HOME", "XDG_CACHE_HOME"])
            .dir(Path::new("/"));
        let pipe = format!("/dev/fd/{}", command.inherit(reader));
        cleanup
            .daemon
            .start(command.args(["lab", "sweep"]).arg(dir).arg(pipe), false)?;
        Ok(cleanup)
    }
}

impl Drop for CleanupProcess {
    fn drop(&mut self) {
        let (started, pid) = (Instant::now(), self.daemon.pid());
        self.pipe = None;
        // `wait_until` would give up after a Ctrl-C, and this wait must not.
        let is_running = || pid.is_some_and(|pid| nix::sys::signal::kill(pid, None).is_ok());
        while is_running() && started.elapsed() < LIMIT {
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

/// The body of the cleanup process. Waits until `pipe` closes, and then removes the instance in `dir`.
pub fn run(dir: &Path, pipe: &Path) -> Result<()> {
    ensure!(
        dir.join("cleanup.lock").exists(),
        "{} is not a lab",
        dir.display()
    );
    std::fs::read(pipe)?;
    remove(dir)
}

fn remove(dir: &Path) -> Result<()> {
    if dir.join(config::FILE_NAME).exists() {
        Instance::open(config::load_unchecked(Some(dir))?, BootOptions::temporary())?.destroy()?;
    }
    files::remove_dir(dir)
}
