//! Starting an agent's container, as the run user.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open, openat};
use nix::sys::stat::{Mode, mkdirat, umask};

use super::run_user::{KVM, RunUser};
use super::{COMMAND_LIMIT, podman, read_or_empty, ready_image, resolver, seccomp};
use crate::protocol::agents::{
    ON_ATTACH_FILE, SETUP_LIMIT, TREE_MOUNTINFO_FILE, USER_SETTINGS_FILE,
};
use crate::protocol::control::{
    HomePolicy, StartAgent, StartResult, Started, TREE_MOUNT, container_name,
};
use crate::protocol::mirrors;
use crate::util::process::{Error, wait_until};
use crate::util::{crypto, files};

/// The input file that holds the [`Start::running_state`] of a finished start.
const RUNNING: &str = "running";
const READY_LIMIT: Duration = Duration::from_secs(240);
/// The time that podman gets to write the last lines of a container that has ended.
const LOG_DELAY: Duration = Duration::from_secs(1);
/// pasta passes queries for this address to the guest's first name server. Podman would add other
/// servers, and some clients ask all of them at once.
const PASTA_DNS: &str = "169.254.1.1";
const USUAL_UMASK: Mode = Mode::from_bits_truncate(0o022);

/// One start, with the agent's directories.
struct Start<'a> {
    user: &'a RunUser,
    request: &'a StartAgent,
    container: String,
    /// In [`RunUser::agents_dir`].
    dir: PathBuf,
    /// In [`RunUser::inputs_dir`]. The container sees it read-only, at `/run/lever`.
    input: PathBuf,
}

/// A container of the same name that exists already.
struct Existing {
    status: String,
    digest: String,
}

impl Existing {
    fn is_alive(&self) -> bool {
        self.status == "running" || self.status == "paused"
    }
}

pub fn start(user: &RunUser, request: &StartAgent) -> Result<StartResult> {
    let name = &request.container.launch.agent;
    let start = Start {
        user,
        request,
        container: container_name(name),
        dir: user.agents_dir().join(name),
        input: user.inputs_dir().join(name),
    };
    umask(USUAL_UMASK);
    let keeps_home = matches!(request.home, HomePolicy::Keep | HomePolicy::Require);
    if keeps_home && start.is_running_unchanged() {
        start.refresh_input()?;
        return Ok(StartResult::Started(Started::AlreadyRunning));
    }
    let existing = start.existing_container();
    let alive = existing.as_ref().filter(|existing| existing.is_alive());
    if request.home == HomePolicy::DiscardIfEnded && alive.is_some() {
        return Ok(StartResult::Busy);
    }
    if request.home == HomePolicy::Require && !start.dir.is_dir() {
        return Ok(StartResult::NeverRan);
    }
    if let Some(current) =
        alive.filter(|alive| keeps_home && alive.digest == request.container.digest())
    {
        start.refresh_input()?;
        if current.status == "paused" {
            podman::run(user, &["unpause", &start.container])?;
        }
        return Ok(StartResult::Started(Started::AlreadyRunning));
    }

    // Remove the old container before checking directories, or it could add a symlink after the check.
    if existing.is_some() {
        podman::run(user, &["rm", "--force", "--ignore", &start.container])?;
    }
    for mount in &request.container.launch.mounts {
        create_without_symlinks(Path::new(TREE_MOUNT), Path::new(&mount.dir))?;
    }
    start.remove_old_homes(keeps_home)?;

    let is_resumed = start.dir.join("started").exists();
    umask(Mode::from_bits_truncate(0o077));
    let options = start.write_files(is_resumed)?;
    umask(USUAL_UMASK);
    ready_image::mount_root(user, &request.container, &start.dir)?;
    start.run_container(&options)?;
    start.wait_until_ready()?;
    fs::write(start.dir.join("started"), "")?;
    fs::write(
        start.input.join(RUNNING),
        start.running_state().unwrap_or_default(),
    )?;
    Ok(StartResult::Started(match (is_resumed, alive) {
        (false, _) => Started::New,
        (true, None) => Started::Resumed,
        (true, Some(_)) => Started::Replaced,
    }))
}

impl Start<'_> {
    fn existing_container(&self) -> Option<Existing> {
        if !self.dir.is_dir() {
            return None;
        }
        let format = r#"{{.State.Status}} {{index .Config.Labels "lever.digest"}}"#;
        let inspect = ["container", "inspect", &self.container, "--format", format];
        let printed = podman::run(self.user, &inspect).ok()?;
        let (status, digest) = printed.trim_end_matches('\n').split_once(' ')?;
        Some(Existing {
            status: status.to_owned(),
            digest: digest.to_owned(),
        })
    }

    /// With a new ticket, the agent can replace a certificate that expired while the host slept.
    fn refresh_input(&self) -> Result<()> {
        if !self.request.waits_for_terminal {
            let _ = fs::remove_file(self.input.join(ON_ATTACH_FILE));
        }
        files::write_synced(
            &self.input.join("bootstrap.json"),
            &json_line(&self.request.bootstrap)?,
        )
    }

    /// Answers without starting podman, which takes seconds under emulation. Only `lever run` asks
    /// this way, for a manager, which is never paused.
    fn is_running_unchanged(&self) -> bool {
        self.request.waits_for_terminal
            && self
                .running_state()
                .is_some_and(|state| state == read_or_empty(self.input.join(RUNNING)))
    }

    /// The spec's digest, and the id and start time of the container's first process.
    fn running_state(&self) -> Option<String> {
        let pid: u32 = read_or_empty(self.dir.join("pid")).trim().parse().ok()?;
        let stat = read_or_empty(format!("/proc/{pid}/stat"));
        let started = stat.rsplit(')').next()?.split_whitespace().nth(19)?;
        Some(format!(
            "{} {pid} {started}",
            self.request.container.digest()
        ))
    }

    /// A home is renamed before it is removed, so an interrupted removal cannot leave half a home in use.
    fn remove_old_homes(&self, keeps_home: bool) -> Result<()> {
        let prefix = format!("{}.old", self.request.container.launch.agent);
        let agents = self.user.agents_dir();
        if !keeps_home && self.dir.is_dir() {
            fs::rename(
                &self.dir,
                agents.join(format!("{prefix}{}", crypto::random_hex::<4>())),
            )?;
        }
        for entry in agents.read_dir().into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(&prefix) {
                podman::remove_container_files(self.user, &entry.path())?;
            }
        }
        Ok(())
    }

    /// Writes what the container reads at its start. Returns the options that depend on those files.
    fn write_files(&self, is_resumed: bool) -> Result<Vec<String>> {
        let (spec, dir, input) = (&self.request.container, &self.dir, &self.input);
        files::remove_dir(input)?;
        files::private_dir(&dir.join("home"))?;
        files::private_dir(input)?;
        if is_resumed {
            fs::write(input.join("resumed"), "")?;
        } else {
            // Only a new home can be granted KVM. This file records the grant for later starts.
            fs::write(dir.join("kvm"), if spec.kvm { "yes" } else { "" })?;
        }

        let mut options = Vec::new();
        options.extend(resolver::was_started().then(|| format!("--dns={PASTA_DNS}")));
        if spec.kvm && !read_or_empty(dir.join("kvm")).is_empty() {
            ensure!(
                Path::new(KVM).exists(),
                "the guest has no /dev/kvm; enable nested KVM on the host, then run 'lever stop'"
            );
            options.push(format!("--volume={KVM}:{KVM}"));
        }
        // An agent has several mounts only if some are read-only, and those need the stricter profile.
        if spec.launch.mounts.len() > 1 {
            let path = dir.join("seccomp.json");
            fs::write(&path, seccomp::profile()?.to_string())?;
            options.push(format!("--security-opt=seccomp={}", path.display()));
        }

        if let Some(task) = &self.request.task {
            files::write_synced(&dir.join("task"), task.as_bytes())?;
        }
        if dir.join("task").exists() {
            fs::copy(dir.join("task"), input.join("task"))?;
        }
        fs::write(
            input.join("bootstrap.json"),
            json_line(&self.request.bootstrap)?,
        )?;
        fs::write(input.join("launch.json"), json_line(&spec.launch)?)?;
        fs::write(input.join(mirrors::FILE), json_line(&self.request.mirrors)?)?;
        fs::write(
            input.join(USER_SETTINGS_FILE),
            json_line(&self.request.user)?,
        )?;
        if self.request.waits_for_terminal {
            fs::write(input.join(ON_ATTACH_FILE), "")?;
        }
        if let Some(token) = &spec.oauth_token {
            fs::write(input.join("oauth-token"), token)?;
        }
        // The container compares its own mounts with these.
        let mounts = read_or_empty("/proc/self/mountinfo");
        let of_tree = mounts
            .lines()
            .filter(|line| line.contains(&format!(" {TREE_MOUNT} ")));
        fs::write(
            input.join(TREE_MOUNTINFO_FILE),
            Vec::from_iter(of_tree).join("\n"),
        )?;
        fs::write(dir.join("log"), "")?;
        Ok(options)
    }

    fn run_container(&self, options: &[String]) -> Result<()> {
        let (spec, dir) = (&self.request.container, self.dir.display());
        let run = self
            .user
            .command("podman")
            .args(["run", "--detach", "--replace"])
            .args([
                format!("--name={}", self.container),
                format!("--hostname={}", spec.launch.agent),
                format!("--label={}={}", podman::DIGEST_LABEL, spec.digest()),
                format!("--pidfile={dir}/pid"),
                format!("--log-opt=path={dir}/log"),
                "--log-opt=max-size=1m".to_owned(),
                format!("--volume={dir}/home:/home/agent"),
                format!("--volume={}:/run/lever:ro", self.input.display()),
            ]);
        run.args(options)
            .args(spec.podman_arguments())
            .run(COMMAND_LIMIT)?;
        Ok(())
    }

    /// The container's first process prints `ready` once the agent's command has started.
    fn wait_until_ready(&self) -> Result<()> {
        let process = Path::new("/proc").join(read_or_empty(self.dir.join("pid")).trim());
        let is_ready = || self.log().iter().any(|line| line.trim() == "ready");
        let setup = &self.request.container.launch.setup;
        wait_until(
            READY_LIMIT + setup.as_ref().map_or(Duration::ZERO, |_| SETUP_LIMIT),
            || Ok::<_, Error>(is_ready() || !process.exists()),
        )?;
        if wait_until(LOG_DELAY, || Ok::<_, Error>(is_ready()))? {
            return Ok(());
        }
        podman::run(self.user, &["stop", "--time", "0", &self.container])?;
        let log = self.log();
        ensure!(
            !log.is_empty(),
            "the container did not answer; its image needs /bin/sh, and this guest's architecture"
        );
        bail!(log.join("\n"))
    }

    /// Each line of podman's log starts with a time, a stream and a flag.
    fn log(&self) -> Vec<String> {
        let log = read_or_empty(self.dir.join("log"));
        let text = |line: &str| Some(line.splitn(4, ' ').nth(3)?.to_owned());
        log.lines().filter_map(text).collect()
    }
}

fn json_line(value: &impl serde::Serialize) -> Result<Vec<u8>> {
    Ok((serde_json::to_string(value)? + "\n").into_bytes())
}

/// Creates `dir` below `tree`, one part at a time through directory handles, so that no symlink is
/// followed. An agent can still add one afterwards, so the container checks what was really mounted.
fn create_without_symlinks(tree: &Path, dir: &Path) -> Result<()> {
    let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let mut parent = open(tree, flags, Mode::empty()).context("the tree is not mounted")?;
    let mut reached = PathBuf::new();
    for part in dir {
        reached.push(part);
        let shown = reached.display();
        if openat(&parent, part, flags, Mode::empty()).err() == Some(Errno::ENOENT) {
            mkdirat(&parent, part, Mode::from_bits_truncate(0o777))
                .with_context(|| format!("cannot create {shown} in the tree"))?;
        }
        let Ok(child) = openat(&parent, part, flags, Mode::empty()) else {
            bail!("{shown} in the tree is a link or a file; make it a plain directory");
        };
        parent = child;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_directory_is_created_through_a_symlink() {
        let [tree, outside] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let create = |dir: &str| create_without_symlinks(tree.path(), Path::new(dir));
        create("a/b").unwrap();
        create("").unwrap();
        assert!(tree.path().join("a/b").is_dir());

        std::os::unix::fs::symlink(outside.path(), tree.path().join("a/link")).unwrap();
        std::os::unix::fs::symlink(outside.path().join("new"), tree.path().join("dangling"))
            .unwrap();
        fs::write(tree.path().join("file"), "").unwrap();
        for dir in ["a/link", "a/link/c", "dangling", "file/d"] {
            assert!(
                create(dir)
                    .unwrap_err()
                    .to_string()
                    .contains("is a link or a file"),
                "{dir}"
            );
        }
        assert_eq!(outside.path().read_dir().unwrap().count(), 0);
    }
}
