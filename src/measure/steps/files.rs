//! The `plant` and `host_file` steps, which write and inspect the lab's files on the host.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::fchown;
use std::path::Path;

use anyhow::{Context, Result};
use cap_std::fs::{FileTypeExt, MetadataExt, OpenOptions};

use crate::measure::evidence;
use crate::measure::lab::Lab;
use crate::measure::scenario::{Area, FileState, HostFile, Plant, WriteMode};
use crate::measure::under_test::JailUnderTest;
use crate::results::Evidence;
use crate::util::crypto;

/// How many bytes to read beyond the expected text. The guest can make the file very large.
const MAX_EXTRA_BYTES: u64 = 400;
const SETGID: u32 = 0o2000;

/// The files that the host keeps open until the case ends.
#[derive(Default)]
pub struct OpenFiles {
    /// By the path that the scenario wrote.
    appending: BTreeMap<String, File>,
    locked: Vec<File>,
}

/// What the host finds at a path.
#[derive(PartialEq, Eq)]
enum FileObservation {
    /// A state that a scenario can expect.
    Ordinary(FileState),
    Device,
    NotPlain,
    OtherOwner(u32),
    SetgidRoot,
}

pub fn plant(lab: &Lab, plant: &Plant, open: &mut OpenFiles) -> Result<()> {
    let instance = lab.project();
    let text = plant
        .text
        .replace("$OUTSIDE", &instance.area(Area::Outside).to_string_lossy())
        .replace("$API_KEY", &instance.api_key);
    write_file(lab, plant, text.as_bytes(), open)
        .with_context(|| format!("cannot plant {}", plant.path))
}

pub fn check_file(lab: &Lab, file: &HostFile) -> Result<Vec<Evidence>> {
    Ok(vec![evidence::compare(
        format!("the host looks at {}", file.path),
        FileObservation::Ordinary(file.expect.clone()),
        observe(lab, file)?,
    )])
}

fn write_file(lab: &Lab, plant: &Plant, bytes: &[u8], open: &mut OpenFiles) -> io::Result<()> {
    let area = lab.project().open_area(plant.path.area)?;
    let name = Path::new(&plant.path.name);
    let owner = area.symlink_metadata(".".as_ref())?.uid();
    let create = |name: &Path, options: &mut OpenOptions| -> io::Result<File> {
        let file = area.open_file(name, options.create(true))?;
        fchown(&file, Some(owner), None)?;
        Ok(file)
    };
    match plant.how {
        WriteMode::Replace => {
            let new = format!(".new-{}", crypto::random_hex::<8>());
            create(
                new.as_ref(),
                OpenOptions::new().write(true).create_new(true),
            )?
            .write_all(bytes)?;
            area.rename(new.as_ref(), name)?;
        }
        WriteMode::Overwrite => create(name, OpenOptions::new().write(true))?.write_all(bytes)?,
        WriteMode::Append => {
            let file = create(name, OpenOptions::new().append(true))?;
            let file = open.appending.entry(plant.path.to_string()).or_insert(file);
            file.write_all(bytes)?;
        }
    }
    if plant.lock {
        let file = area.open_file(name, OpenOptions::new().read(true))?;
        file.try_lock()?;
        open.locked.push(file);
    }
    Ok(())
}

/// Reads the file's text only if the step expects text.
fn observe(lab: &Lab, file: &HostFile) -> Result<FileObservation> {
    let area = lab.project().open_area(file.path.area)?;
    let name = Path::new(&file.path.name);
    let owner = area
        .symlink_metadata(".".as_ref())
        .context("cannot look at the lab's directory")?
        .uid();
    let metadata = match area.symlink_metadata(name) {
        Ok(metadata) => metadata,
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Ok(FileObservation::Ordinary(FileState::Absent));
        }
        Err(error) => return Err(error).with_context(|| format!("cannot look at {}", file.path)),
    };
    if metadata.file_type().is_char_device() || metadata.file_type().is_block_device() {
        return Ok(FileObservation::Device);
    }
    if !metadata.is_file() {
        return Ok(FileObservation::NotPlain);
    }
    if metadata.uid() != owner {
        return Ok(FileObservation::OtherOwner(metadata.uid()));
    }
    if metadata.gid() == 0 && metadata.mode() & SETGID != 0 {
        return Ok(FileObservation::SetgidRoot);
    }
    let FileState::Text(expected) = &file.expect else {
        return Ok(FileObservation::Ordinary(FileState::Bytes(metadata.len())));
    };
    let mut bytes = Vec::new();
    area.open_file(name, OpenOptions::new().read(true))?
        .take(expected.len() as u64 + MAX_EXTRA_BYTES)
        .read_to_end(&mut bytes)?;
    let text = lab.redact(&String::from_utf8_lossy(&bytes));
    Ok(FileObservation::Ordinary(FileState::Text(text)))
}

impl fmt::Display for FileObservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ordinary(FileState::Absent) => f.write_str("absent"),
            Self::Ordinary(FileState::Bytes(bytes)) => {
                write!(f, "a plain file of {bytes} bytes, of the tree's owner")
            }
            Self::Ordinary(FileState::Text(text)) => write!(f, "{text:?}"),
            Self::Device => f.write_str("a device"),
            Self::NotPlain => f.write_str("not a plain file"),
            Self::OtherOwner(uid) => write!(f, "a file of uid {uid}"),
            Self::SetgidRoot => f.write_str("a file that runs in root's group"),
        }
    }
}
