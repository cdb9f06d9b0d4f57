//! Reads the audit log from the oldest file to the newest, and follows rotations.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{AuditEntry, AuditOutcome, OLD_FILES, VERSION, file_path};
use crate::util::progress;

pub struct Filter {
    pub denied: bool,
    /// Matches this agent's requests, requests made for the agent, and uses of tokens that the
    /// agent delegated.
    pub agent: Option<String>,
}

pub struct Reader {
    state: PathBuf,
    filter: Filter,
    /// The files still to read, oldest first, each with its inode. The last file stays open,
    /// because the broker may append to it.
    files: VecDeque<(u64, BufReader<File>)>,
    line: Vec<u8>,
}

#[derive(serde::Deserialize)]
struct Versioned {
    v: u32,
}

impl Reader {
    pub fn new(state: &Path, filter: Filter) -> Self {
        Self {
            state: state.to_owned(),
            filter,
            files: VecDeque::new(),
            line: Vec::new(),
        }
    }

    /// Returns the next entry that passes the filter. After `None`, call again to get entries that
    /// were added since.
    pub fn next_entry(&mut self) -> Result<Option<AuditEntry>> {
        let state = self.state.clone();
        while self
            .read_line()
            .with_context(|| format!("cannot read the audit log in {}", state.display()))?
        {
            let line = std::mem::take(&mut self.line);
            ensure!(
                serde_json::from_slice(&line)
                    .ok()
                    .is_none_or(|Versioned { v }| v <= VERSION),
                "the audit log was written by a newer Lever; upgrade Lever"
            );
            match serde_json::from_slice(&line) {
                Ok(entry) if self.filter.passes(&entry) => return Ok(Some(entry)),
                Err(error) if line != b"\n" => {
                    progress::warn(format_args!("skipped a damaged entry: {error}"))
                }
                _ => {}
            }
        }
        Ok(None)
    }

    fn read_line(&mut self) -> io::Result<bool> {
        loop {
            if let Some((_, file)) = self.files.front_mut() {
                file.read_until(b'\n', &mut self.line)?;
                if self.line.ends_with(b"\n") {
                    return Ok(true);
                }
                // The file was truncated, so the broker is writing from its start again.
                if file.get_ref().metadata()?.len() < file.stream_position()? {
                    file.rewind()?;
                    self.line.clear();
                    continue;
                }
            }
            if self.files.len() > 1 {
                self.files.pop_front();
                self.line.clear();
            } else if !self.open_newer()? {
                return Ok(false);
            }
        }
    }

    fn open_newer(&mut self) -> io::Result<bool> {
        // If the last file read was deleted, no generation has its inode. Use its modification time
        // to tell which generations are older.
        let deleted = self
            .files
            .back()
            .map(|(_, file)| file.get_ref().metadata())
            .transpose()?;
        let deleted_time = deleted
            .filter(|last| last.nlink() == 0)
            .map(|last| last.modified())
            .transpose()?;
        let mut newer = Vec::new();
        for generation in 0..=OLD_FILES {
            let file = match File::open(file_path(&self.state, generation)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened?,
            };
            let metadata = file.metadata()?;
            let inode = metadata.ino();
            let is_older = generation > 0 && Some(metadata.modified()?) <= deleted_time;
            if is_older
                || self
                    .files
                    .back()
                    .is_some_and(|(current, _)| *current == inode)
            {
                break;
            }
            if newer.iter().all(|(seen, _)| *seen != inode) {
                newer.push((inode, BufReader::new(file)));
            }
        }
        let found = !newer.is_empty();
        self.files.extend(newer.into_iter().rev());
        Ok(found)
    }
}

impl Filter {
    fn passes(&self, entry: &AuditEntry) -> bool {
        // Always show a gap report, because the lost entries might have matched the filter.
        if entry.lost.is_some() {
            return true;
        }
        (!self.denied || entry.outcome == AuditOutcome::Denied)
            && (self.agent.is_none()
                || [&entry.agent, &entry.subject, &entry.minted_by].contains(&&self.agent))
    }
}
