//! Runs mmdebstrap, in a user namespace if this user can create one, and otherwise as root.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{User, geteuid};

use crate::host::backend::packages;
use crate::host::programs;
use crate::util::process::{Error, STALL_LIMIT};
use crate::util::{files, process, progress, text};

/// Debian 13's public signing keys, from the package debian-archive-keyring. The host's own keyring
/// may be missing, or older than Debian 13.
const ARCHIVE_KEYS: &str = include_str!("debian-archive.asc");

/// mmdebstrap may add `signed-by` with the host's keyring to the apt sources, and only recent
/// versions have an option to prevent that. This hook removes the setting.
const IGNORE_HOST_KEYRING: &str =
    r#"--setup-hook=sed -i 's/ \[signed-by=[^]]*\]//' "$1/etc/apt/sources.list""#;

const PROXIES: [&str; 3] = ["http_proxy", "https_proxy", "no_proxy"];
const LIMIT: Duration = Duration::from_secs(4 * 3600);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sudo {
    Never,
    IfNeeded,
}

/// Builds a Debian root file system as `root.tar` in `work`.
pub fn root_archive(label: &str, work: &Path, options: Vec<String>, sudo: Sudo) -> Result<()> {
    let needs_sudo = match require_rootless() {
        Ok(()) => false,
        Err(error) if process::interrupted() => return Err(error),
        Err(why) if sudo == Sudo::IfNeeded => {
            progress::say(format_args!(
                "note: running mmdebstrap with sudo, because {why:#}"
            ));
            true
        }
        Err(why) => {
            bail!("cannot build the image: {why:#}\nOr run: lever image build --sudo")
        }
    };
    // Use a separate temporary directory: without root, mmdebstrap writes there under other uids.
    let temporary = tempfile::Builder::new()
        .prefix("lever-image-")
        .tempdir()?
        .keep();
    let built = run(label, work, &temporary, options, needs_sudo);
    clean_up(&temporary);
    match built {
        Err(_) if process::interrupted() => Err(Error::Interrupted.into()),
        built => built.context("cannot build the image; the build needs access to Debian's mirror"),
    }
}

/// Fails unless this user can run mmdebstrap without sudo. The error says how to fix that.
pub fn require_rootless() -> Result<()> {
    let me = geteuid();
    if me.is_root() {
        return Ok(());
    }
    let name = User::from_uid(me)
        .ok()
        .flatten()
        .map_or(me.to_string(), |user| user.name);
    let has_range = |file| {
        let owners = [name.clone(), me.to_string()];
        let is_own = |line: &str| {
            owners
                .iter()
                .any(|owner| line.split(':').next() == Some(owner))
        };
        fs::read_to_string(file).is_ok_and(|ranges| ranges.lines().any(is_own))
    };
    ensure!(
        ["/etc/subuid", "/etc/subgid"].into_iter().all(has_range),
        "{name} has no range in /etc/subuid and /etc/subgid; as root, assign a free range: \
         usermod --add-subuids 1000000-1065535 --add-subgids 1000000-1065535 {name}"
    );
    packages::require("newuidmap")?;
    let trial = programs::command("mmdebstrap")
        .args(["--unshare-helper", "true"])
        .output(STALL_LIMIT)?;
    ensure!(
        trial.code == 0,
        "{name} may not make user namespaces ({}); `lever doctor` says how to allow them",
        text::tail(&trial.stderr, 1)
    );
    Ok(())
}

fn run(
    label: &str,
    work: &Path,
    temporary: &Path,
    options: Vec<String>,
    with_sudo: bool,
) -> Result<()> {
    let keys = temporary.join("keys");
    fs::create_dir(&keys)?;
    fs::write(keys.join("debian.asc"), ARCHIVE_KEYS)?;
    for (path, mode) in [
        (temporary, 0o1777),
        (&keys, 0o755),
        (&keys.join("debian.asc"), 0o644),
    ] {
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    // Create the file now, so that this user owns it even if root writes the contents.
    fs::write(work.join("root.tar"), "")?;

    let mmdebstrap = packages::require("mmdebstrap")?;
    let command = if with_sudo {
        let sudo = programs::require("sudo", "install it, or allow user namespaces")?;
        programs::command(sudo)
            .arg(format!("--preserve-env=TMPDIR,{}", PROXIES.join(",")))
            .arg(mmdebstrap)
            .arg("--quiet")
    } else {
        programs::command(mmdebstrap)
    };
    let command = command.env("TMPDIR", temporary).pass_env(&PROXIES);
    let command = command
        .args(options)
        .arg("--keyring")
        .arg(&keys)
        .arg(IGNORE_HOST_KEYRING);
    let command = command.args(["trixie", "root.tar"]).dir(work);
    if with_sudo {
        progress::say(format_args!("{label} ..."));
        return Ok(command.run_in_foreground(LIMIT)?);
    }
    Ok(progress::step(label, || command.run(LIMIT)).map(drop)?)
}

/// Removes the temporary directory, including the keyring that an interrupted mmdebstrap leaves.
/// Never removes a leftover root file system, because the host's `/dev` and `/sys` may still be
/// mounted inside.
fn clean_up(temporary: &Path) {
    for entry in fs::read_dir(temporary).into_iter().flatten().flatten() {
        let name = entry.file_name();
        if name == "keys" || name.to_string_lossy().starts_with("mmdebstrap.gpghome") {
            let _ = files::remove_dir(&entry.path());
        }
    }
    if fs::remove_dir(temporary).is_err() {
        let dir = text::shell_word(&temporary.to_string_lossy());
        progress::warn(format_args!(
            "mmdebstrap left files behind; as root, run: rm -r --one-file-system {dir}"
        ));
    }
}
