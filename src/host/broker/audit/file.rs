//! Appends to the audit log's current file, rotates the file, and counts lost entries.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::{AuditEntry, AuditOutcome, FILE_BYTES, OLD_FILES, VERSION, file_path};
use crate::protocol::Reason;
use crate::util::progress;

pub struct Writer {
    state: PathBuf,
    /// `None` after the file was moved or deleted. The next write then opens the path again.
    current: Option<OpenFile>,
    /// Lost entries that the log has not reported yet.
    gap: Option<Gap>,
    /// Whether the last write failed. The broker warns only about the first failure in a row.
    failing: bool,
}

struct OpenFile {
    file: File,
    size: u64,
    lines: u64,
    /// Whether the file ends in an incomplete line.
    has_partial_line: bool,
}

struct Gap {
    entries: u64,
    /// Why the first of these entries was lost.
    cause: String,
}

impl Writer {
    pub fn open(state: &Path) -> io::Result<Self> {
        let current = Some(OpenFile::open(state)?);
        Ok(Self {
            state: state.to_owned(),
            current,
            gap: None,
            failing: false,
        })
    }

    /// Appends an entry with one `write`, before the reply is sent. The file is not synced, so the
    /// entry survives a crash of the broker but not a crash of the host.
    pub fn write(&mut self, entry: &AuditEntry) {
        let written = self.prepare().and_then(|file| file.append(entry));
        if let Err(error) = &written {
            if !self.failing {
                progress::warn(format_args!(
                    "cannot write the audit log, so entries are being lost: {error}"
                ));
            }
            self.note_loss(1, &format!("it could not be written: {error}"));
        }
        self.failing = written.is_err();
    }

    /// Returns the file to append to, after reopening or rotating it if needed, and after reporting
    /// any gap.
    fn prepare(&mut self) -> io::Result<&mut OpenFile> {
        self.close_if_changed()?;
        if self
            .current
            .as_ref()
            .is_some_and(|current| current.size >= FILE_BYTES)
        {
            self.rotate()?;
        }
        let current = match self.current.take() {
            Some(current) => current,
            None => OpenFile::open(&self.state)?,
        };
        let current = self.current.insert(current);
        if let Some(gap) = &self.gap {
            current.append(&gap.entry())?;
            self.gap = None;
        }
        Ok(current)
    }

    /// Notices that the open file was deleted, moved or truncated, and counts the entries that were
    /// lost. A move loses none.
    fn close_if_changed(&mut self) -> io::Result<()> {
        let Some(current) = &self.current else {
            return Ok(());
        };
        let (held, lines) = (current.file.metadata()?, current.lines);
        let named = fs::metadata(file_path(&self.state, 0));
        if !named.is_ok_and(|named| (named.dev(), named.ino()) == (held.dev(), held.ino())) {
            if held.nlink() == 0 {
                self.note_loss(lines, "its file was deleted or replaced");
            }
            self.current = None;
        } else if held.len() < current.size {
            let reopened = OpenFile::open(&self.state)?;
            self.note_loss(
                lines.saturating_sub(reopened.lines),
                "its file was truncated",
            );
            self.current = Some(reopened);
        }
        Ok(())
    }

    fn note_loss(&mut self, entries: u64, cause: &str) {
        if entries > 0 {
            self.gap
                .get_or_insert_with(|| Gap {
                    entries: 0,
                    cause: cause.to_owned(),
                })
                .entries += entries;
        }
    }

    fn rotate(&mut self) -> io::Result<()> {
        // Shift files only up to the first unused name, so that a retry after a failure discards no
        // further file.
        let free = (0..OLD_FILES).find(|&generation| !file_path(&self.state, generation).exists());
        for generation in (0..free.unwrap_or(OLD_FILES)).rev() {
            fs::rename(
                file_path(&self.state, generation),
                file_path(&self.state, generation + 1),
            )?;
        }
        self.current = None;
        Ok(())
    }
}

impl Drop for Writer {
    /// Reports any remaining gap now, because the count is in memory and the next broker cannot
    /// know it.
    fn drop(&mut self) {
        if self.close_if_changed().is_ok() && self.gap.is_some() {
            let _ = self.prepare();
        }
        if let Some(gap) = &self.gap {
            progress::warn(gap.describe());
        }
    }
}

impl OpenFile {
    fn open(state: &Path) -> io::Result<Self> {
        let file = OpenOptions::new()
            .read(true)
            .append(true)
            .create(true)
            .mode(0o600)
            .open(file_path(state, 0))?;
        let size = file.metadata()?.len();
        let (mut reader, mut lines) = (BufReader::new((&file).take(size)), 0);
        while reader.skip_until(b'\n')? > 0 {
            lines += 1;
        }
        Ok(Self {
            has_partial_line: ends_mid_line(&file, size),
            file,
            size,
            lines,
        })
    }

    fn append(&mut self, entry: &AuditEntry) -> io::Result<()> {
        let mut line = Vec::with_capacity(512);
        line.extend(self.has_partial_line.then_some(b'\n'));
        serde_json::to_writer(&mut line, entry)?;
        line.push(b'\n');
        if let Err(error) = self.file.write_all(&line) {
            // On a full disk, part of the line may have been written.
            self.size = self.file.metadata()?.len();
            self.has_partial_line = ends_mid_line(&self.file, self.size);
            return Err(error);
        }
        self.size += line.len() as u64;
        self.lines += 1;
        self.has_partial_line = false;
        Ok(())
    }
}

fn ends_mid_line(file: &File, size: u64) -> bool {
    let mut last = [0];
    size > 0 && (file.read_exact_at(&mut last, size - 1).is_err() || last != [b'\n'])
}

impl Gap {
    fn describe(&self) -> String {
        let noun = if self.entries == 1 {
            "entry"
        } else {
            "entries"
        };
        format!(
            "the audit log lost {} {noun} because {}",
            self.entries, self.cause
        )
    }

    fn entry(&self) -> AuditEntry {
        AuditEntry {
            v: VERSION,
            time: jiff::Timestamp::now(),
            route: "audit".to_owned(),
            outcome: AuditOutcome::Failed,
            reason: Some(Reason::NotSaved),
            message: Some(self.describe()),
            lost: Some(self.entries),
            ..AuditEntry::default()
        }
    }
}
