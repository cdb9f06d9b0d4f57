//! Appending to the audit log, and rotating it.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result};
use hyper::Response;

use super::{Entry, FILE_BYTES, OLD_FILES, Outcome, VERSION, file_path};
use crate::broker::lock;
use crate::wire::http::{self, Body};
use crate::wire::{Refusal, token};
use crate::{progress, text};

const FIELD_CHARS: usize = 128;
const MESSAGE_CHARS: usize = 400;
const CONSTRAINTS: usize = 16;

pub struct Log(Mutex<Writer>);

/// An entry that is written when it is dropped, so that a request which is cut off still leaves a line.
pub struct Record<'a> {
    pub entry: Entry,
    log: &'a Log,
}

struct Writer {
    state: PathBuf,
    file: File,
    size: u64,
    line: Vec<u8>,
    /// The file may end in part of a line.
    torn: bool,
    /// The last write failed, and that has been said.
    warned: bool,
}

impl Log {
    pub fn open(state: &Path) -> Result<Self> {
        let open = || -> io::Result<Writer> {
            let file = append(state)?;
            let size = file.metadata()?.len();
            let mut last = [b'\n'];
            file.read_at(&mut last, size.saturating_sub(1))?;
            Ok(Writer {
                state: state.to_owned(),
                file,
                size,
                line: Vec::new(),
                torn: last != [b'\n'],
                warned: false,
            })
        };
        let writer = open().with_context(|| format!("cannot open {}", file_path(state, 0).display()))?;
        Ok(Self(Mutex::new(writer)))
    }

    pub fn begin(&self, route: &str, agent: Option<String>) -> Record<'_> {
        Record { entry: Entry { v: VERSION, route: route.to_owned(), agent, ..Entry::default() }, log: self }
    }
}

impl Record<'_> {
    /// Notes the outcome, and gives the reply to send.
    pub fn conclude(&mut self, outcome: Result<Response<Body>, Refusal>) -> Response<Body> {
        self.entry.outcome = Outcome::Allowed;
        let response = outcome.unwrap_or_else(|refusal| {
            let response = http::refuse(&refusal);
            self.entry.outcome =
                if response.status().is_server_error() { Outcome::Failed } else { Outcome::Denied };
            self.entry.reason = Some(refusal.reason);
            self.entry.message = Some(refusal.message);
            response
        });
        self.entry.status = Some(response.status().as_u16());
        response
    }
}

impl Drop for Record<'_> {
    fn drop(&mut self) {
        let entry = &mut self.entry;
        entry.time = jiff::Timestamp::now();
        let fields = [&mut entry.method, &mut entry.tool, &mut entry.op, &mut entry.subject];
        for field in fields.into_iter().flatten().chain([&mut entry.route]) {
            tame(field, FIELD_CHARS);
        }
        entry.message.iter_mut().for_each(|message| tame(message, MESSAGE_CHARS));
        for (mut key, mut value) in std::mem::take(&mut entry.constraints).into_iter().take(CONSTRAINTS) {
            tame(&mut key, FIELD_CHARS);
            tame(&mut value, FIELD_CHARS);
            entry.constraints.insert(key, value);
        }
        let mut writer = lock(&self.log.0);
        let written = writer.write(entry);
        if let (Err(error), false) = (&written, writer.warned) {
            progress::warn(format_args!("cannot write the audit log, so entries are being lost: {error}"));
        }
        (writer.torn, writer.warned) = (written.is_err(), written.is_err());
    }
}

impl Writer {
    /// One `write` for each entry, before its reply: it survives the broker's death, though not the host's.
    fn write(&mut self, entry: &Entry) -> io::Result<()> {
        if self.size >= FILE_BYTES {
            self.rotate()?;
        }
        self.line.clear();
        self.line.extend(self.torn.then_some(b'\n'));
        serde_json::to_writer(&mut self.line, entry)?;
        self.line.push(b'\n');
        self.file.write_all(&self.line)?;
        self.size += self.line.len() as u64;
        Ok(())
    }

    fn rotate(&mut self) -> io::Result<()> {
        // Shifting stops at the first gap, so that trying again after a failure discards nothing more.
        let gap = (0..OLD_FILES).find(|&generation| !file_path(&self.state, generation).exists());
        for generation in (0..gap.unwrap_or(OLD_FILES)).rev() {
            fs::rename(file_path(&self.state, generation), file_path(&self.state, generation + 1))?;
        }
        self.file = append(&self.state)?;
        self.size = 0;
        Ok(())
    }
}

fn append(state: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(file_path(state, 0))
}

/// Shortens text that an agent chose, and removes a token that it put in the wrong place.
fn tame(field: &mut String, limit: usize) {
    if field.len() > limit {
        *field = text::clip(field, limit);
    }
    while field.contains(token::PREFIX)
        && let Some(start) = field.find(token::PREFIX)
    {
        let length =
            field[start..].bytes().take_while(|b| b.is_ascii_alphanumeric() || b"-_".contains(b)).count();
        field.replace_range(start..start + length, "[token]");
    }
}
