//! Gives an agent a root filesystem of its own, as an overlay on the ready image.

use std::fs;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use super::run_user::RunUser;
use super::{COMMAND_LIMIT, podman};
use crate::protocol::control::{ATTACHED_IMAGE, ContainerSpec, Image, root_mount};
use crate::util::files;

const UNPACK_LIMIT: Duration = Duration::from_secs(3600);
/// The arguments are the mount point, the image, and the directory for the agent's changes.
const MOUNT_OVERLAY: &str = r#"umount --lazy "$1" 2>/dev/null
exec mount -t overlay -o "userxattr,lowerdir=$2,upperdir=$3/upper,workdir=$3/work" overlay "$1""#;

pub fn is_unpacked(user: &RunUser, id: &str) -> bool {
    unpacked(user, id).is_dir()
}

/// Unpacks the archive on stdin. The image appears only once it is whole.
pub fn unpack(user: &RunUser, id: &str) -> Result<()> {
    let partial = unpacked(user, "partial");
    podman::remove_container_files(user, &partial)?;
    fs::create_dir_all(&partial)?;
    let archive = std::io::stdin().as_fd().try_clone_to_owned()?;
    let tar = [
        "unshare",
        "tar",
        "--numeric-owner",
        "--exclude=./dev/*",
        "-xpf",
        "-",
        "-C",
    ];
    let tar = user.command("podman").args(tar).arg(&partial);
    tar.input_file(archive.into()).run(UNPACK_LIMIT)?;
    nix::unistd::sync();
    Ok(fs::rename(partial, unpacked(user, id))?)
}

/// Does nothing for another image. `agent_dir` keeps the agent's changes.
///
/// An agent that may see only a part of the tree loses its changes at each start. The container
/// checks those mounts itself, and the agent could otherwise replace the shell that runs the check.
pub fn mount_root(user: &RunUser, spec: &ContainerSpec, agent_dir: &Path) -> Result<()> {
    let Image::Ready { id, is_attached } = &spec.image else {
        return Ok(());
    };
    let changes = agent_dir.join(format!("root-{id}"));
    let has_whole_tree = matches!(&spec.launch.mounts[..], [only] if only.dir.is_empty());
    if !has_whole_tree {
        podman::remove_container_files(user, &changes)?;
    }
    let at = root_mount(&spec.launch.agent);
    files::private_dir(&changes.join("work"))?;
    fs::create_dir_all(changes.join("upper"))?;
    fs::create_dir_all(&at)?;
    let image = if *is_attached {
        ATTACHED_IMAGE.into()
    } else {
        unpacked(user, id)
    };
    let mount = user
        .command("podman")
        .args(["unshare", "sh", "-c", MOUNT_OVERLAY, "sh", &at]);
    let mounted = mount.arg(image).arg(changes).run(COMMAND_LIMIT);
    mounted.map(drop).context("cannot mount the agent image")
}

fn unpacked(user: &RunUser, id: &str) -> PathBuf {
    user.agents_dir().with_file_name("images-v1").join(id)
}
