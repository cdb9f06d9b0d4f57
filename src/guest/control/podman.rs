//! Rootless podman's containers and images. Starting a container is in `start_agent`.

use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;

use super::COMMAND_LIMIT;
use super::run_user::RunUser;
use crate::protocol::agents::Phase;
use crate::protocol::control::{GuestText, ImageId, ListedAgent, LoadedImage, container_name};
use crate::util::{files, text};

/// The label that holds the digest of a container's spec.
pub const DIGEST_LABEL: &str = "lever.digest";
const LOAD_LIMIT: Duration = Duration::from_secs(3600);
const LOG_LINES: usize = 20;

/// Returns what podman printed, if it succeeded.
pub fn run(user: &RunUser, arguments: &[&str]) -> Result<String> {
    Ok(user.command("podman").args(arguments).run(COMMAND_LIMIT)?)
}

pub fn list(user: &RunUser) -> Result<Vec<ListedAgent>> {
    // podman is slow to start, and no agent has ever run here.
    if !user.agents_dir().is_dir() {
        return Ok(Vec::new());
    }
    let format = r#"{{.Names}} {{.State}} {{.ExitCode}} {{index .Labels "lever.digest"}}"#;
    let filter = format!("label={DIGEST_LABEL}");
    let listing = run(
        user,
        &["ps", "--all", "--filter", &filter, "--format", format],
    )?;
    let started_in_this_boot = |agent: &str| user.inputs_dir().join(agent).is_dir();
    Ok(listing
        .lines()
        .filter_map(|line| listed_agent(line, started_in_this_boot))
        .collect())
}

fn listed_agent(line: &str, started_in_this_boot: impl Fn(&str) -> bool) -> Option<ListedAgent> {
    let [container, state, exit_code, digest] = line.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let name = container.strip_prefix(&container_name(""))?;
    if name.is_empty() || name.contains(['/', '.']) {
        return None;
    }
    let phase = match (state, exit_code.parse::<i32>()) {
        ("running", _) => Phase::Running,
        ("paused", _) => Phase::Suspended,
        // A container that a restart of the VM ended has not failed, whatever its exit code.
        (_, Ok(1..)) if started_in_this_boot(name) => Phase::Error,
        _ => Phase::Stopped,
    };
    Some(ListedAgent {
        name: name.into(),
        phase,
        digest: digest.into(),
    })
}

pub fn pause(user: &RunUser, agent: &str) -> Result<()> {
    run(user, &["pause", &container_name(agent)]).map(drop)
}

pub fn remove(user: &RunUser, agent: &str) -> Result<()> {
    run(user, &["rm", "--force", "--ignore", &container_name(agent)])?;
    files::remove_dir(&user.inputs_dir().join(agent))
}

pub fn discard_all(user: &RunUser) -> Result<()> {
    if user.agents_dir().is_dir() {
        let filter = format!("label={DIGEST_LABEL}");
        run(user, &["rm", "--force", "--time", "0", "--filter", &filter])?;
    }
    remove_container_files(user, &user.agents_dir())?;
    remove_container_files(user, &user.inputs_dir())
}

/// A container can leave files that belong to its sub-ids. Only podman's namespace can remove those.
pub fn remove_container_files(user: &RunUser, dir: &Path) -> Result<()> {
    // An agent can nest directories deeply enough to overflow the stack of `remove_dir_all`.
    if user
        .command("rm")
        .arg("-rf")
        .arg(dir)
        .run(COMMAND_LIMIT)
        .is_err()
    {
        let remove = user
            .command("podman")
            .args(["unshare", "rm", "-rf"])
            .arg(dir);
        remove.run(COMMAND_LIMIT)?;
    }
    Ok(())
}

/// An agent with no container has an empty log.
pub fn log_tail(user: &RunUser, agent: &str) -> Result<Vec<GuestText>> {
    let logs = user
        .command("podman")
        .args(["logs", &container_name(agent)]);
    let log = logs.output(COMMAND_LIMIT)?.stdout;
    // The first line is the `ready` of the container's first process.
    let (_, output) = log.split_once('\n').unwrap_or_default();
    Ok(text::tail(output, LOG_LINES)
        .lines()
        .map(GuestText::from)
        .collect())
}

pub fn has_image(user: &RunUser, image: &str) -> Result<bool> {
    let exists = user.command("podman").args(["image", "exists", image]);
    Ok(exists.output(COMMAND_LIMIT)?.code == 0)
}

/// Loads the archive on stdin, and returns once its images are on the disk.
pub fn load(user: &RunUser) -> Result<Vec<LoadedImage>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Inspected {
        id: ImageId,
        digest: GuestText,
        repo_tags: Option<Vec<GuestText>>,
    }

    let archive = std::io::stdin().as_fd().try_clone_to_owned()?;
    let load = user.command("podman").args(["load", "--quiet"]);
    let loaded = load.input_file(archive.into()).run(LOAD_LIMIT)?;
    let lists = loaded
        .lines()
        .filter(|line| line.starts_with("Loaded image"));
    let names = lists
        .filter_map(|line| line.split_once(": "))
        .flat_map(|(_, names)| names.split(','));
    let inspect = Vec::from_iter(["image", "inspect"].into_iter().chain(names));
    let mut images: Vec<Inspected> = serde_json::from_str(&run(user, &inspect)?)?;
    images.dedup_by(|a, b| a.id == b.id);
    nix::unistd::sync();
    let described = images.into_iter().map(|image| LoadedImage {
        id: image.id,
        digest: image.digest,
        names: image.repo_tags.unwrap_or_default(),
    });
    Ok(described.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exit_code_is_an_error_only_in_the_boot_that_started_the_agent() {
        let phase =
            |line, is_this_boot| listed_agent(line, |_| is_this_boot).map(|agent| agent.phase);
        assert_eq!(
            phase("lever-agent-a exited 137 d", true),
            Some(Phase::Error)
        );
        assert_eq!(
            phase("lever-agent-a exited 137 d", false),
            Some(Phase::Stopped)
        );
        assert_eq!(
            phase("lever-agent-a exited 0 d", true),
            Some(Phase::Stopped)
        );
        assert_eq!(
            phase("lever-agent-a paused 0 d", true),
            Some(Phase::Suspended)
        );
        assert_eq!(phase("lever-agent-.. running 0 d", true), None);
    }
}
