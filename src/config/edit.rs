//! Edits `allow_hosts` in a config file, and keeps everything else in the file as it is.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use anyhow::{Context, Result};

use super::load::{Checks, check, load_unchecked};
use super::yaml::{Source, list_edit};
use super::{UncheckedConfig, effective, raw};
use crate::policy::names::AllowEntry;
use crate::util::exit::BadInput;

const KEY: &str = "allow_hosts";

/// Adds the entry unless the file has it, and returns the new config. The jail must be closed.
pub fn allow_host(path: &Path, entry: &AllowEntry) -> Result<UncheckedConfig> {
    edit(path, |text, listed| {
        if listed.contains(entry) {
            return Some(text);
        }
        listed.push(entry.clone());
        list_edit::add(&text, KEY, "egress", &entry.to_string())
    })
}

/// Removes the entry, with or without `private:`, and returns the new config.
pub fn remove_host(path: &Path, entry: &AllowEntry) -> Result<UncheckedConfig> {
    edit(path, |mut text, listed| {
        while let Some(index) = listed.iter().position(|own| own.target == entry.target) {
            text = list_edit::remove(&text, KEY, index)?;
            listed.remove(index);
        }
        Some(text)
    })
}

/// `change` edits the text and the list alike. The file is replaced only if the new text reads as
/// that list, and as the same config otherwise.
fn edit(
    path: &Path,
    change: impl FnOnce(String, &mut Vec<AllowEntry>) -> Option<String>,
) -> Result<UncheckedConfig> {
    let name = path.display().to_string();
    let file = path
        .canonicalize()
        .with_context(|| format!("cannot read {name}"))?;
    let dir = File::open(file.parent().unwrap_or(&file))?;
    dir.lock().context("cannot lock the config's directory")?;
    let before = load_unchecked(Some(path))?;
    let by_hand = || {
        format!("Lever cannot edit {KEY} as {name} writes it; edit the file, and run `lever apply`")
    };
    let text = std::fs::read_to_string(&file).with_context(by_hand)?;
    let mut wanted = written_entries(&Source::new(&name, &text)).with_context(by_hand)?;
    let edited = change(text.clone(), &mut wanted).with_context(by_hand)?;

    let source = Source::new(&name, &edited);
    anyhow::ensure!(written_entries(&source) == Some(wanted), by_hand());
    let after = check(&source, before.path.clone(), Checks::Text).map_err(BadInput::new)?;
    let [old, new] = [&before, &after].map(|config| {
        let mut keys = effective(config);
        keys[KEY].take();
        keys
    });
    anyhow::ensure!(old == new, by_hand());
    if edited != text {
        replace(&file, &dir, &edited).with_context(|| format!("cannot write {name}"))?;
    }
    Ok(after)
}

/// Unlike the config's own list, this keeps repeated entries, so its indices are those of the text.
fn written_entries(source: &Source) -> Option<Vec<AllowEntry>> {
    let written = source.parse::<raw::Instance>().ok()?.allow_hosts;
    written.iter().map(|entry| entry.parse().ok()).collect()
}

pub(super) fn replace(file: &Path, dir: &File, text: &str) -> std::io::Result<()> {
    let old = file.metadata()?;
    let mut new = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?;
    new.write_all(text.as_bytes())?;
    // Only root can give a file away, and anyone else who may replace the file keeps it.
    let _ = fchown(new.as_file(), Some(old.uid()), Some(old.gid()));
    new.as_file().set_permissions(old.permissions())?;
    new.as_file().sync_all()?;
    new.persist(file)?;
    dir.sync_all()
}
