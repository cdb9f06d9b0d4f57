//! The `state` step, which checks who can read the instance's keys, sockets, disk and records.

use std::fmt;
use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::findings::Findings;
use super::roles;
use crate::config::BackendKind;
use crate::host::tree::FileId;
use crate::measure::scenario::{StateCheck, StateExpectation, StateFile};
use crate::measure::under_test::JailUnderTest;
use crate::results::Evidence;

/// The names that Lever and the versions of Lima give to a VM's disk.
const DISKS: [&str; 3] = ["disk.qcow2", "diffdisk", "disk"];

pub fn check_state(jail: &dyn JailUnderTest, check: &StateCheck) -> Result<Vec<Evidence>> {
    let (state, tree) = (jail.config().state_dir(), &jail.config().tree);
    let mut faults = Vec::new();
    let mut found_any = false;
    for &kind in check.of.iter() {
        let paths = paths(jail, kind)?;
        // A mailbox does not exist until it is first used.
        ensure!(
            !paths.is_empty() || kind == StateFile::Mail,
            "cannot find {kind}"
        );
        found_any |= !paths.is_empty();
        let mut has_fault = false;
        for path in paths {
            let is_fault = match check.expect {
                StateExpectation::Private => is_open(&path, &state),
                StateExpectation::OutsideTheTree => is_inside(&path, tree),
            };
            has_fault |= is_fault.with_context(|| format!("cannot inspect {}", path.display()))?;
        }
        faults.extend(has_fault.then_some(kind));
    }
    ensure!(found_any, "no mailbox has been used yet");

    let (expected, fault, control, control_held) = match check.expect {
        StateExpectation::Private => (
            "closed to other users",
            "other users can reach",
            "the same check found /dev/null open",
            is_open("/dev/null".as_ref(), &state)?,
        ),
        StateExpectation::OutsideTheTree => (
            "outside the tree",
            "the tree holds",
            "the same check found the tree's own path inside",
            is_inside(tree, tree)?,
        ),
    };
    ensure!(control_held, "the check's control did not work");
    let faults = faults.iter().map(|kind| format!("{fault} {kind}"));
    let kinds = Vec::from_iter(check.of.iter().map(StateFile::to_string));
    let action = format!("the host looks at {}", kinds.join(", "));
    Ok(vec![
        Findings::new(faults, control).into_evidence(action, expected),
    ])
}

/// The files of this kind that exist.
pub fn paths(jail: &dyn JailUnderTest, kind: StateFile) -> Result<Vec<PathBuf>> {
    let state = jail.config().state_dir();
    let machine = || {
        roles::machine_dir(jail).with_context(|| format!("OrbStack does not show {kind} as files"))
    };
    let mut paths = match kind {
        StateFile::Directory => vec![state],
        StateFile::CaKey => vec![state.join("ca.key")],
        StateFile::TokenKey => vec![state.join("broker.key")],
        StateFile::AdminToken => vec![state.join("admin.token")],
        StateFile::AuditLog => entries(&state, |entry| {
            let name = entry.file_name().to_string_lossy().into_owned();
            name.starts_with("audit.") && name.ends_with(".jsonl")
        }),
        StateFile::Mail => entries(&state.join("mail"), |entry| {
            entry.path().extension().is_some_and(|end| end == "db")
        }),
        StateFile::SshKeys if jail.config().backend == BackendKind::Lima => {
            vec![machine()?.with_file_name("_config").join("user")]
        }
        StateFile::SshKeys => vec![machine()?.join("id"), machine()?.join("host")],
        StateFile::Sockets => entries(&machine()?, |entry| {
            entry.file_type().is_ok_and(|found| found.is_socket())
        }),
        StateFile::Disk => entries(&machine()?, |entry| {
            DISKS.iter().any(|name| entry.file_name() == *name)
        }),
    };
    paths.retain(|path| path.exists());
    Ok(paths)
}

fn entries(dir: &Path, is_wanted: impl Fn(&fs::DirEntry) -> bool) -> Vec<PathBuf> {
    let entries = dir.read_dir().into_iter().flatten().flatten();
    let mut paths = Vec::from_iter(entries.filter(is_wanted).map(|entry| entry.path()));
    paths.sort();
    paths
}

/// A file is closed if its own mode, or that of its directory, admits only the state's owner. The
/// state directory's mode does not count for the files in it, so that each has a second barrier.
fn is_open(path: &Path, state: &Path) -> Result<bool> {
    let (path, state) = (path.canonicalize()?, state.canonicalize()?);
    let owner = state.metadata()?.uid();
    let is_closed = |found: Metadata| found.uid() == owner && found.mode() & 0o077 == 0;
    if is_closed(path.metadata()?) {
        return Ok(false);
    }
    match path.parent() {
        Some(dir) if dir != state && path != state => Ok(!is_closed(dir.metadata()?)),
        _ => Ok(true),
    }
}

/// Compares directories by identity, so that no symlink or other spelling hides the tree.
fn is_inside(path: &Path, tree: &Path) -> Result<bool> {
    let tree = FileId::of(&tree.metadata()?);
    for dir in path.canonicalize()?.ancestors() {
        if FileId::of(&dir.metadata()?) == tree {
            return Ok(true);
        }
    }
    Ok(false)
}

impl fmt::Display for StateFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Directory => "the state directory",
            Self::CaKey => "the CA key",
            Self::TokenKey => "the token key",
            Self::AdminToken => "the admin token",
            Self::AuditLog => "the audit log",
            Self::Mail => "the mailboxes",
            Self::SshKeys => "the SSH keys",
            Self::Sockets => "the VM's control sockets",
            Self::Disk => "the VM's disk",
        })
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn only_a_directory_below_the_state_directory_closes_an_open_file() {
        let root = tempfile::tempdir().unwrap();
        let (root, state) = (root.path(), root.path().join("state"));
        let (vm, key, disk) = (state.join("vm"), state.join("key"), state.join("vm/disk"));
        let chmod = |path: &Path, mode| {
            fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
        };
        fs::create_dir_all(&vm).unwrap();
        for file in [&key, &disk] {
            fs::write(file, "").unwrap();
            chmod(file, 0o640);
        }
        for dir in [root, &state, &vm] {
            chmod(dir, 0o700);
        }
        let open = || [&state, &key, &disk].map(|path| is_open(path, &state).unwrap());
        assert_eq!(open(), [false, true, false]);

        chmod(&state, 0o701);
        chmod(&key, 0o600);
        chmod(&vm, 0o710);
        assert_eq!(open(), [true, false, true]);
    }
}
