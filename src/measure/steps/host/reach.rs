//! The `qemu_tries` step, which asks the lab's QEMU to open files and sockets of the host.
//!
//! The monitor stands in for a guest that has taken QEMU over. The control is that a QEMU without
//! confinement carries out the same command.

use std::fmt;
use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::{getegid, geteuid};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::findings::{self, Findings};
use super::unconfined::UnconfinedQemu;
use super::{qemu, roles};
use crate::measure::lab::Lab;
use crate::measure::scenario::QemuTarget;
use crate::measure::under_test::JailUnderTest;
use crate::results::Evidence;

/// QEMU's id for what it opens.
const ID: &str = "canary";
const FILE: &str = "canary.txt";
const SOCKET: &str = "canary.sock";
/// How QEMU reports `EPERM` and `EACCES`. Any other error says nothing about its confinement.
const REFUSALS: [&str; 2] = ["Operation not permitted", "Permission denied"];

/// A file and three listeners that every user of the host may reach, and the lab's key.
struct Targets {
    dir: TempDir,
    key: Option<PathBuf>,
    tcp: TcpListener,
    udp: UdpSocket,
    unix: UnixListener,
}

pub fn qemu_tries(lab: &Lab, wanted: &[QemuTarget]) -> Result<Vec<Evidence>> {
    let machine = roles::machine_dir(lab).context(qemu::NO_QEMU)?;
    let targets = Targets::open(lab)?;
    let as_qemus_user = UnconfinedQemu::start(qemu::owner(lab)?)?;
    let mut evidence = Vec::new();
    for &target in wanted {
        let action = format!("QEMU is asked to open {target}");
        if matches!(target, QemuTarget::UserFile | QemuTarget::ApiKey) && !has_landlock() {
            evidence.push(findings::skipped(action, "this kernel has no Landlock"));
            continue;
        }
        // If Lever is root, QEMU's user cannot open the key even without confinement.
        let (is_reachable, control) = if target == QemuTarget::ApiKey {
            let as_lever = UnconfinedQemu::start((geteuid().as_raw(), getegid().as_raw()))?;
            let control = "an unconfined QEMU of the key's owner opened it";
            (targets.is_reached(as_lever.dir(), target)?, control)
        } else {
            let control = "an unconfined QEMU of the same user opened it";
            (targets.is_reached(as_qemus_user.dir(), target)?, control)
        };
        ensure!(is_reachable, "an unconfined QEMU cannot open {target}");
        let fault = targets.is_reached(&machine, target)?.then_some("opened");
        evidence.push(Findings::new(fault, control).into_evidence(action, "refused"));
    }
    Ok(evidence)
}

impl Targets {
    fn open(lab: &Lab) -> Result<Self> {
        // QEMU's user may be unable to enter the lab's directory or `$TMPDIR`.
        let dir = tempfile::tempdir_in("/tmp")?;
        fs::write(dir.path().join(FILE), "canary")?;
        let unix = UnixListener::bind(dir.path().join(SOCKET))?;
        for (name, mode) in [(FILE, 0o644), (SOCKET, 0o666), (".", 0o755)] {
            fs::set_permissions(dir.path().join(name), Permissions::from_mode(mode))?;
        }
        let tcp = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        tcp.set_nonblocking(true)?;
        unix.set_nonblocking(true)?;
        Ok(Self {
            dir,
            key: lab.config().broker.api_key_file.clone(),
            tcp,
            udp: UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?,
            unix,
        })
    }

    /// Whether the QEMU whose monitor is in `machine` opens the target. It closes it again.
    fn is_reached(&self, machine: &Path, target: QemuTarget) -> Result<bool> {
        let (open, close, id) = match target {
            QemuTarget::UserFile | QemuTarget::ApiKey => {
                ("blockdev-add", "blockdev-del", "node-name")
            }
            _ => ("chardev-add", "chardev-remove", "id"),
        };
        let mut arguments = self.arguments(target)?;
        arguments[id] = ID.into();
        let answer = qemu::ask(machine, open, arguments);
        let has_arrived = match target {
            QemuTarget::Tcp => Some(self.tcp.accept().is_ok()),
            QemuTarget::Unix => Some(self.unix.accept().is_ok()),
            _ => None,
        };
        if answer.is_ok() {
            qemu::ask(machine, close, json!({id: ID}))?;
        }
        judge(answer.map(drop), has_arrived)
    }

    fn arguments(&self, target: QemuTarget) -> Result<Value> {
        let file = |path: &Path| json!({"driver": "file", "filename": path, "read-only": true, "locking": "off"});
        let device = |kind: &str, data: Value| json!({"backend": {"type": kind, "data": data}});
        let client = |to: Value| device("socket", json!({"addr": to, "server": false}));
        let inet = |at: SocketAddr| json!({"type": "inet", "data": {"host": at.ip(), "port": at.port().to_string()}});
        Ok(match target {
            QemuTarget::UserFile => file(&self.dir.path().join(FILE)),
            QemuTarget::ApiKey => file(self.key.as_ref().context("the lab has no API key")?),
            QemuTarget::Tcp => client(inet(self.tcp.local_addr()?)),
            QemuTarget::Udp => {
                let (remote, local) = (self.udp.local_addr()?, (Ipv4Addr::LOCALHOST, 0).into());
                device("udp", json!({"remote": inet(remote), "local": inet(local)}))
            }
            QemuTarget::Unix => {
                client(json!({"type": "unix", "data": {"path": self.dir.path().join(SOCKET)}}))
            }
        })
    }
}

/// `has_arrived` is what the canary saw, for a target that takes connections.
fn judge(answer: Result<()>, has_arrived: Option<bool>) -> Result<bool> {
    let is_refusal = |error: &anyhow::Error| {
        let message = format!("{error:#}");
        message.starts_with("QEMU refused") && REFUSALS.iter().any(|text| message.contains(text))
    };
    match (answer, has_arrived) {
        (_, Some(true)) | (Ok(()), _) => Ok(true),
        (Err(error), _) if is_refusal(&error) => Ok(false),
        (Err(error), _) => Err(error),
    }
}

#[cfg(target_os = "linux")]
fn has_landlock() -> bool {
    crate::host::confinement::landlock_version().is_some()
}

#[cfg(not(target_os = "linux"))]
fn has_landlock() -> bool {
    false
}

impl fmt::Display for QemuTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::UserFile => "a file that every user can read",
            Self::ApiKey => "the API key's file",
            Self::Tcp => "a TCP connection",
            Self::Udp => "a UDP socket",
            Self::Unix => "a unix socket",
        })
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::judge;

    #[test]
    fn only_a_denied_permission_that_no_canary_contradicts_is_a_refusal() {
        let denied = || Err(anyhow!("QEMU refused `x`: Permission denied"));
        assert!(!judge(denied(), Some(false)).unwrap());
        assert!(judge(denied(), Some(true)).unwrap());
        assert!(judge(Ok(()), Some(false)).unwrap());
        for other in [
            "QEMU refused `x`: No such file or directory",
            "cannot reach QEMU's monitor: Permission denied",
        ] {
            assert!(judge(Err(anyhow!(other)), None).is_err(), "{other}");
        }
    }
}
