//! Reads a result file, and saves a run in every format.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;

use super::{Format, Style, render};
use crate::results::{Run, SCHEMA, Verdict};
use crate::util::exit::BadInput;
use crate::util::{files, text};

const MAX_MIB: u64 = 64;
const HOW_TO_MAKE: &str = "`lever acceptance --out DIR` writes one, as DIR/result.json";

/// Reads a result file, or the `result.json` in a directory that `--out` wrote.
pub fn read(path: &Path) -> Result<Run> {
    let path = if path.is_dir() {
        &path.join("result.json")
    } else {
        path
    };
    load(path)
        .and_then(|bytes| parse(&bytes))
        .map_err(|error| bad_file(path, &format!("{error:#}")))
}

/// Like [`read`], but refuses a self-test and a run in which nothing held. No later run could count
/// as a regression from those.
pub fn read_baseline(path: &Path) -> Result<Run> {
    let run = read(path)?;
    let held = run
        .results
        .iter()
        .any(|case| matches!(case.verdict, Verdict::Pass | Verdict::Limit));
    if run.is_self_test() || !held {
        let fault = if run.is_self_test() {
            "the result is a self-test"
        } else {
            "no scenario held in this result"
        };
        return Err(bad_file(
            path,
            &format!("{fault}, so it cannot be a baseline; name the result of a good run"),
        ));
    }
    Ok(run)
}

/// Returns when the run started, without building its cases. [`read`] reports any error later.
pub(super) fn date(path: &Path) -> Option<jiff::Timestamp> {
    #[derive(Deserialize)]
    struct Dated {
        started_at: jiff::Timestamp,
    }
    serde_json::from_slice::<Dated>(&load(path).ok()?)
        .ok()
        .map(|dated| dated.started_at)
}

pub fn save_all(run: &Run, dir: &Path) -> Result<()> {
    fs::create_dir_all(dir)
        .with_context(|| format!("cannot create the directory {}", dir.display()))?;
    let files = [
        ("result.json", Format::Json),
        ("result.txt", Format::Table),
        ("junit.xml", Format::Junit),
        ("result.md", Format::Markdown),
        ("result.html", Format::Html),
    ];
    files.into_iter().try_for_each(|(name, format)| {
        files::write_synced(
            &dir.join(name),
            render(run, format, Style::PLAIN).as_bytes(),
        )
    })
}

pub(super) fn parse(bytes: &[u8]) -> Result<Run> {
    let error = match serde_json::from_slice::<Run>(bytes) {
        Ok(run) if run.schema == SCHEMA => return Ok(run),
        other => other.err(),
    };
    let header = match serde_json::from_slice::<Header>(bytes) {
        Ok(header) => header,
        Err(error) if error.is_eof() => {
            bail!(
                "the file is truncated after {} bytes; copy it again, or repeat the run",
                bytes.len()
            )
        }
        Err(error) if error.is_syntax() => {
            bail!("not a Lever result: not JSON ({error}); {HOW_TO_MAKE}")
        }
        Err(_) => Header::default(),
    };
    match (header.schema, header.lever_version, error) {
        (Some(schema), ..) if schema > SCHEMA.into() => {
            bail!(
                "the file has result schema {schema}, and this Lever reads up to {SCHEMA}; upgrade Lever"
            )
        }
        (Some(schema), Some(version), Some(error)) if schema == u64::from(SCHEMA) => bail!(
            "the result is damaged, or needs a newer Lever (it was written by {}): {}",
            text::clip(&version, 40),
            text::clip(&error.to_string(), 400)
        ),
        _ => bail!("not a Lever result; {HOW_TO_MAKE}"),
    }
}

/// The fields that explain why a file did not parse as a result.
#[derive(Default, Deserialize)]
struct Header {
    schema: Option<u64>,
    lever_version: Option<String>,
}

fn load(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take((MAX_MIB << 20) + 1).read_to_end(&mut bytes))
        .map_err(|error| anyhow!("cannot read the file: {error}"))?;
    ensure!(
        bytes.len() as u64 <= MAX_MIB << 20,
        "the file is over {MAX_MIB} MiB, the limit for a result"
    );
    Ok(bytes)
}

fn bad_file(path: &Path, fault: &str) -> anyhow::Error {
    BadInput::new(text::one_line(&format!("{}: {fault}", path.display()))).into()
}
