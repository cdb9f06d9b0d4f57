//! Reads a UTF-8 or UTF-16 file as text.

use std::fs::OpenOptions;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};

use super::Problem;

const MAX_BYTES: u64 = 1 << 20;

pub fn read(path: &Path) -> Result<String, Problem> {
    let bytes = read_capped(path)
        .map_err(|error| Problem::new(None, format!("cannot be read: {error}")))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Problem::new(
            None,
            "is larger than the limit of 1 MiB; check that it is the right file",
        ));
    }
    // A byte-order mark overrides this choice. Without a mark, YAML tells UTF-16 by the zero byte
    // in its first character.
    let encoding = match bytes[..] {
        [_, 0, ..] => UTF_16LE,
        [0, _, ..] => UTF_16BE,
        _ => UTF_8,
    };
    let (text, _, is_malformed) = encoding.decode(&bytes);
    // UTF-32 decodes without an error, as text that starts with NUL.
    if is_malformed || text.starts_with('\0') {
        let line = text
            .lines()
            .position(|line| line.contains(char::REPLACEMENT_CHARACTER));
        return Err(Problem::new(
            line.map(|index| index + 1),
            "this is neither UTF-8 nor UTF-16 text; save the file as UTF-8",
        ));
    }
    Ok(text.into_owned())
}

/// Removes a byte-order mark and DOS's end-of-file mark, and converts line endings to line feeds.
pub fn normalize(text: &str) -> String {
    text.trim_start_matches('\u{feff}')
        .trim_end_matches('\x1a')
        .replace("\r\n", "\n")
        .replace('\r', "\n")
}

fn read_capped(path: &Path) -> io::Result<Vec<u8>> {
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    let file = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
