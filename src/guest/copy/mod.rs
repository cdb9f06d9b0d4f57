//! The guest's half of a private copy: `lever-agent copy`.
//!
//! Agents control the repositories that this works in. So after the first copy it runs in a container
//! that has only the tree and no network, and git never reads a repository's own config.

mod export;
mod import;
mod merge;
mod repository;

use std::fs::File;
use std::io::{BufRead, Write};
use std::path::Path;

use anyhow::{Context, Result};

use self::repository::Repository;
use crate::protocol::copy::{CopyRequest, read_message, write_message};

/// Answers one request about the copy at `tree`. Nothing changes until the whole request has
/// arrived.
pub fn serve(tree: &Path, input: &mut dyn BufRead, output: &mut dyn Write) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let (request, packs) = read_message(input, scratch.path())?;
    let context = |path: &str| format!("in /workspace/{path}");
    match request {
        CopyRequest::Export(wanted) => {
            let export = wanted.iter().map(|wanted| {
                export::export(tree, wanted).with_context(|| context(&wanted.location.path))
            });
            let (work, packs): (Vec<_>, Vec<File>) = export.collect::<Result<_>>()?;
            write_message(output, &work, packs)
        }
        CopyRequest::Import(import) => {
            let imported = import
                .repositories
                .iter()
                .zip(packs)
                .map(|(incoming, pack)| {
                    import::import(tree, &import, incoming, pack)
                        .with_context(|| context(&incoming.location.path))
                });
            write_message(output, &imported.collect::<Result<Vec<_>>>()?, Vec::new())
        }
    }
}
