//! From a file's bytes to text with plain line ends.

use std::fs::OpenOptions;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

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
    match bytes.as_slice() {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, ..] => Err(wrong_encoding(None)),
        [0xff, 0xfe, ..] | [_, 0, ..] => utf16(&bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, _, ..] => utf16(&bytes, u16::from_be_bytes),
        _ => std::str::from_utf8(&bytes)
            .map(str::to_owned)
            .map_err(|error| {
                let breaks = bytes[..error.valid_up_to()]
                    .iter()
                    .filter(|&&byte| byte == b'\n')
                    .count();
                wrong_encoding(Some(breaks + 1))
            }),
    }
}

/// Drops the byte-order mark and DOS's end-of-file mark, and makes every line end a line feed.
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

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Problem> {
    let (pairs, rest) = bytes.as_chunks::<2>();
    let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
    String::from_utf16(&units)
        .ok()
        .filter(|_| rest.is_empty())
        .ok_or_else(|| wrong_encoding(None))
}

fn wrong_encoding(line: Option<usize>) -> Problem {
    Problem::new(
        line,
        "this is neither UTF-8 nor UTF-16 text; save the file as UTF-8",
    )
}
