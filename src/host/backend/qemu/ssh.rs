//! Runs commands in the guest as root over SSH. The client and host keys are new at each start.
//!
//! `ssh` runs in the machine's directory and uses relative file names. That keeps the control
//! socket's path short, and keeps the user's paths out of the SSH options.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::host::backend::packages;
use crate::host::programs;
use crate::util::files;
use crate::util::process::{Cmd, STALL_LIMIT};

const CONFIG: &str = "ssh.config";
const READY: &str = "ssh.ready";
const SOCKET: &str = "ssh.sock";

/// The guest's private host key, and the public key that the guest must accept.
pub struct Keys {
    pub host_key: String,
    pub authorized: String,
}

pub fn new_keys(dir: &Path) -> Result<Keys> {
    for name in [READY, SOCKET, "id", "id.pub", "host", "host.pub"] {
        let _ = fs::remove_file(dir.join(name));
    }
    for name in ["id", "host"] {
        // A restored guest remembers the lengths of the key files, so use a fixed comment.
        let keygen = programs::command(packages::require("ssh-keygen")?)
            .args(["-q", "-t", "ed25519", "-N", "", "-C", "lever"]);
        keygen.args(["-f", name]).dir(dir).run(STALL_LIMIT)?;
    }
    let read = |name| fs::read_to_string(dir.join(name)).context("cannot read a new SSH key");
    files::write_synced(
        &dir.join("known_hosts"),
        format!("lever {}", read("host.pub")?).as_bytes(),
    )?;
    Ok(Keys {
        host_key: read("host")?,
        authorized: read("id.pub")?,
    })
}

pub fn set_port(dir: &Path, port: u16) -> Result<()> {
    let config = format!(
        "HostName 127.0.0.1\nPort {port}\nUser root\nBatchMode yes\nLogLevel ERROR\nEscapeChar none\n\
         IdentityFile id\nIdentitiesOnly yes\nIdentityAgent none\nKexAlgorithms curve25519-sha256\n\
         HostKeyAlias lever\nUserKnownHostsFile known_hosts\nGlobalKnownHostsFile none\n\
         StrictHostKeyChecking yes\nUpdateHostKeys no\n\
         ControlMaster auto\nControlPath {SOCKET}\nControlPersist 300\nServerAliveInterval 10\nServerAliveCountMax 6\n"
    );
    files::write_synced(&dir.join(CONFIG), config.as_bytes())
}

pub fn is_ready(dir: &Path) -> bool {
    dir.join(READY).exists()
}

/// Tries an SSH login, and returns whether it succeeded. A TCP connection alone proves nothing,
/// because the host's end accepts it even before the guest listens.
///
/// The timeout is long: on a busy host, each abandoned attempt would leave an sshd process that
/// slows the next attempt.
pub fn try_login(dir: &Path) -> Result<bool> {
    let answered = ssh(dir)?
        .args(["guest", "true"])
        .output(3 * STALL_LIMIT)?
        .code
        == 0;
    if answered {
        fs::write(dir.join(READY), "")?;
    }
    Ok(answered)
}

/// Closes the SSH control connection that commands share.
pub fn close_connection(dir: &Path) -> Result<()> {
    ssh(dir)?
        .args(["-O", "exit", "guest"])
        .output(STALL_LIMIT)?;
    Ok(())
}

pub fn shell(dir: &Path, script: &str, terminal: bool) -> Result<Cmd> {
    Ok(ssh(dir)?.args([if terminal { "-tt" } else { "-T" }, "--", "guest", script]))
}

fn ssh(dir: &Path) -> Result<Cmd> {
    let timeout = format!("ConnectTimeout={}", STALL_LIMIT.as_secs());
    Ok(programs::command(packages::require("ssh")?)
        .dir(dir)
        .args(["-F", CONFIG, "-o", &timeout]))
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_start_gets_new_ssh_keys() {
        let dir = tempfile::tempdir().unwrap();
        let [first, second] = [(); 2].map(|()| super::new_keys(dir.path()).unwrap());
        assert!(first.host_key != second.host_key && first.authorized != second.authorized);
    }
}
