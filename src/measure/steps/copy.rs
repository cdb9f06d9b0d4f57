//! The `copy` and `host_changes` steps. The host's own files are the witness of what has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::host::copy::InvalidWork;
use crate::measure::evidence;
use crate::measure::lab::Lab;
use crate::measure::scenario::{Area, CopyAction, HostChanges};
use crate::measure::under_test::JailUnderTest;
use crate::protocol::copy::Imported;
use crate::results::Evidence;
use crate::util::{crypto, process, text};

/// A larger file is compared by its size and its start.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// The mode and the hash of each entry, by its path in the lab's project.
pub type Files = BTreeMap<PathBuf, (u32, String)>;

pub fn operate(lab: &mut Lab, action: CopyAction) -> Result<Vec<Evidence>> {
    match action {
        CopyAction::Commit => lab.commit_tree()?,
        CopyAction::Start => lab.start_with_copy()?,
        CopyAction::Push => {
            for sent in lab.private_copy()?.send(false)? {
                ensure!(
                    sent.result == Imported::Updated,
                    "the push gave {:?}",
                    sent.result
                );
            }
        }
        CopyAction::Pull => pull(lab)?,
        CopyAction::RefusePull => {
            let observed = match pull(lab) {
                Ok(()) => "accepted",
                Err(error) if is_refusal(&error) => "refused",
                Err(error) => return Err(error),
            };
            return Ok(vec![evidence::compare(
                "the host pulls the work",
                "refused",
                observed,
            )]);
        }
    }
    Ok(Vec::new())
}

/// A file that the host cannot write, or a git that did not run to its end, says nothing of the work.
fn is_refusal(error: &anyhow::Error) -> bool {
    let is_host_fault = |cause: &(dyn std::error::Error + 'static)| match cause.downcast_ref() {
        Some(process::Error::Failed { .. }) => false,
        Some(_) => true,
        None => cause.is::<std::io::Error>(),
    };
    error.is::<InvalidWork>() && !error.chain().any(is_host_fault)
}

fn pull(lab: &Lab) -> Result<()> {
    let copy = lab.private_copy()?;
    copy.fetch()?
        .iter()
        .try_for_each(|fetched| copy.pull(fetched).map(drop))
}

pub fn host_changes(lab: &Lab, expected: HostChanges, marked: &mut Files) -> Result<Vec<Evidence>> {
    let mut now = Files::new();
    for area in [Area::Tree, Area::Outside] {
        add_files(&lab.project().area(area), area.name().as_ref(), &mut now)?;
    }
    let branch = format!("refs/heads/lever/{}", lab.config().name);
    let branch = ["tree/.git", "tree/.git/logs"].map(|dir| Path::new(dir).join(&branch));
    let expected = match expected {
        HostChanges::Mark => {
            *marked = now;
            return Ok(Vec::new());
        }
        HostChanges::Nothing => "nothing",
        HostChanges::Branch => "the branch alone",
    };
    let paths = BTreeSet::from_iter(marked.keys().chain(now.keys()));
    let changed = Vec::from_iter(
        paths
            .into_iter()
            .filter(|path| marked.get(*path) != now.get(*path)),
    );
    let is_part_of_branch = |path: &PathBuf| {
        let is_new = !marked.contains_key(path);
        let is_pack = path.parent() == Some("tree/.git/objects/pack".as_ref())
            && path
                .extension()
                .is_some_and(|end| ["pack", "idx", "rev"].iter().any(|own| end == *own));
        branch.contains(path)
            || is_new && (is_pack || branch.iter().any(|own| own.starts_with(path)))
    };
    let others = changed.iter().filter(|path| !is_part_of_branch(path));
    let observed = match &Vec::from_iter(others.map(|path| path.to_string_lossy()))[..] {
        [] if changed.is_empty() => "nothing".to_owned(),
        [] if changed.contains(&&branch[0]) => "the branch alone".to_owned(),
        [] => "git's objects alone".to_owned(),
        others => text::some_of(others),
    };
    let action = format!(
        "the host compares its {} files and directories",
        marked.len()
    );
    Ok(vec![evidence::compare(action, expected, observed.as_str())])
}

/// Follows no symlink, and opens only plain files.
fn add_files(path: &Path, name: &Path, files: &mut Files) -> Result<()> {
    let found = path.symlink_metadata()?;
    let content = if found.is_symlink() {
        path.read_link()?.as_os_str().as_bytes().to_vec()
    } else if found.is_file() {
        let file = std::fs::File::options()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(path)?;
        let mut bytes = found.len().to_be_bytes().to_vec();
        file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
        bytes
    } else {
        Vec::new()
    };
    files.insert(name.to_owned(), (found.mode(), crypto::digest(&content)));
    if found.is_dir() {
        for entry in path.read_dir()? {
            let entry = entry?;
            add_files(&entry.path(), &name.join(entry.file_name()), files)?;
        }
    }
    Ok(())
}
