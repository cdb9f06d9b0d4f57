//! The steps that touch the lab's files on the host. The guest may have left links there.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, fchown};

use anyhow::{Context, Result};

use crate::results::Evidence;
use crate::runner::finding::compared;
use crate::runner::stage::Stage;
use crate::scenario::{FileState, HostFile, Plant};

pub fn plant(stage: &Stage, plant: &Plant) -> Result<()> {
    let lab = stage.lab()?;
    let path = lab.path(&plant.path);
    let text = plant
        .text
        .replace("$OUTSIDE", &lab.area("outside").to_string_lossy())
        .replace("$API_KEY", &lab.api_key);
    let write = || {
        let owner = lab.area(&plant.path.area).metadata()?;
        let _ = fs::remove_file(&path);
        let mut file = File::create_new(&path)?;
        fchown(&file, Some(owner.uid()), None)?;
        file.write_all(text.as_bytes())
    };
    write().with_context(|| format!("cannot plant {}", plant.path))
}

pub fn look(stage: &Stage, file: &HostFile) -> Result<Vec<Evidence>> {
    let lab = stage.lab()?;
    let owner = lab.area(&file.path.area).metadata().context("cannot look at the lab's directory")?.uid();
    let plain = |bytes| format!("a plain file of {bytes} bytes, of the tree's owner");
    let observed = match lab.path(&file.path).symlink_metadata() {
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
        Ok(found) => plain(found.len()),
    };
    let expected = if let FileState::Bytes(bytes) = file.expect { plain(bytes) } else { "absent".to_owned() };
    Ok(vec![compared(format!("the host looks at {}", file.path), expected, observed)])
}
