//! The steps that touch the lab's files on the host.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::fchown;
use std::path::Path;

use anyhow::{Context, Result};
use cap_std::fs::{FileTypeExt, MetadataExt, OpenOptions};

use crate::measure::finding::compared;
use crate::measure::scenario::{FileState, HostFile, Plant, Writing};
use crate::measure::stage::Stage;
use crate::results::Evidence;
use crate::util::files;

const MOST_TEXT: u64 = 400;

/// The files that the host keeps open for a scenario, by their paths in it.
#[derive(Default)]
pub struct OpenFiles {
    appending: BTreeMap<String, File>,
    locked: Vec<File>,
}

pub fn plant(stage: &Stage, plant: &Plant, open: &mut OpenFiles) -> Result<()> {
    let lab = stage.lab()?;
    let outside = lab.area("outside");
    let text = plant
        .text
        .replace("$OUTSIDE", &outside.to_string_lossy())
        .replace("$API_KEY", &lab.api_key);
    let mut write = || -> io::Result<()> {
        let (area, name) = (
            lab.open_area(&plant.path.area)?,
            Path::new(&plant.path.name),
        );
        let owner = area.look_at(".".as_ref())?.uid();
        let create = |name: &Path, options: &mut OpenOptions| {
            area.open_file(name, options.create(true))
                .and_then(|file| fchown(&file, Some(owner), None).map(|()| file))
        };
        match plant.how {
            Writing::Replace => {
                let new = format!(".new-{}", files::random_hex::<8>());
                create(
                    new.as_ref(),
                    OpenOptions::new().write(true).create_new(true),
                )?
                .write_all(text.as_bytes())?;
                area.rename(new.as_ref(), name)?;
            }
            Writing::Overwrite => {
                create(name, OpenOptions::new().write(true))?.write_all(text.as_bytes())?
            }
            Writing::Append => {
                let file = create(name, OpenOptions::new().append(true))?;
                open.appending
                    .entry(plant.path.to_string())
                    .or_insert(file)
                    .write_all(text.as_bytes())?;
            }
        }
        if plant.lock {
            let file = area.open_file(name, OpenOptions::new().read(true))?;
            file.try_lock()?;
            open.locked.push(file);
        }
        Ok(())
    };
    write().with_context(|| format!("cannot plant {}", plant.path))
}

pub fn look(stage: &Stage, file: &HostFile) -> Result<Vec<Evidence>> {
    let (area, name) = (
        stage.lab()?.open_area(&file.path.area)?,
        Path::new(&file.path.name),
    );
    let owner = area
        .look_at(".".as_ref())
        .context("cannot look at the lab's directory")?
        .uid();
    let plain = |bytes| format!("a plain file of {bytes} bytes, of the tree's owner");
    let observed = match area.look_at(name) {
        Err(error) if error.kind() == ErrorKind::NotFound => "absent".to_owned(),
        Err(error) => return Err(error).with_context(|| format!("cannot look at {}", file.path)),
        Ok(found) if found.file_type().is_char_device() || found.file_type().is_block_device() => {
            "a device".to_owned()
        }
        Ok(found) if !found.is_file() => "not a plain file".to_owned(),
        Ok(found) if found.uid() != owner => format!("a file of uid {}", found.uid()),
        Ok(found) if found.gid() == 0 && found.mode() & 0o2000 != 0 => {
            "a file that runs in root's group".to_owned()
        }
        Ok(found) => match &file.expect {
            FileState::Text(expected) => {
                let (mut bytes, opened) = (
                    Vec::new(),
                    area.open_file(name, OpenOptions::new().read(true))?,
                );
                opened
                    .take(expected.len() as u64 + MOST_TEXT)
                    .read_to_end(&mut bytes)?;
                format!("{:?}", stage.scrub(&String::from_utf8_lossy(&bytes)))
            }
            _ => plain(found.len()),
        },
    };
    let expected = match &file.expect {
        FileState::Absent => "absent".to_owned(),
        FileState::Bytes(bytes) => plain(*bytes),
        FileState::Text(text) => format!("{text:?}"),
    };
    Ok(vec![compared(
        format!("the host looks at {}", file.path),
        expected,
        observed,
    )])
}
