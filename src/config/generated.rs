//! Writes and updates the config of a jail that `lever run` makes.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::load::{Checks, check, load_unchecked};
use super::model::BackendKind;
use super::yaml::Source;
use super::{edit, effective};
use crate::policy::names::Preset;
use crate::util::exit::BadInput;
use crate::util::files;

const TEMPLATE: &str = include_str!("generated.yaml");

pub struct Choices<'a> {
    pub name: &'a str,
    pub backend: BackendKind,
    pub repository: &'a Path,
    pub presets: Vec<Preset>,
    pub cpus: usize,
    pub ports: [u16; 2],
}

/// Writes the config, unless it would be refused.
pub fn write(path: &Path, choices: &Choices) -> Result<()> {
    let tree = choices.repository.to_str();
    let tree = tree.context("the repository's path is not UTF-8; rename the directory")?;
    let presets = Vec::from_iter(choices.presets.iter().map(Preset::to_string));
    // The path goes in last, because it may contain a placeholder.
    let text = TEMPLATE
        .replace("{name}", &json!(choices.name).to_string())
        .replace("{backend}", &choices.backend.to_string())
        .replace("{presets}", &presets.join(", "))
        .replace("{cpus}", &choices.cpus.to_string())
        .replace("{jail_port}", &choices.ports[0].to_string())
        .replace("{admin_port}", &choices.ports[1].to_string())
        .replace("{tree}", &json!(tree).to_string());
    let source = Source::new(&path.display().to_string(), &text);
    check(&source, path.to_owned(), Checks::Host).map_err(BadInput::new)?;
    files::write_synced(path, text.as_bytes())
}

/// Sets the scalar at the dotted `key`, which must have a line in the file. That line may be
/// commented out. The file is replaced only if nothing else in it changes.
pub fn set(path: &Path, key: &str, value: Value) -> Result<()> {
    let name = path.display().to_string();
    let file = path.canonicalize()?;
    let dir = File::open(file.parent().unwrap_or(&file))?;
    dir.lock().context("cannot lock the config's directory")?;
    let before = load_unchecked(Some(path))?;
    let by_hand =
        || format!("Lever cannot edit {name}; set `{key}: {value}` with `lever config edit`");

    let last = key.rsplit('.').next().unwrap_or(key);
    let mut lines = Vec::from_iter(before.text.lines().map(str::to_owned));
    let find = |start: String| {
        lines
            .iter()
            .position(|line| line.trim_start().starts_with(&start))
    };
    let found = find(format!("{last}:")).or_else(|| find(format!("#{last}:")));
    let line = &mut lines[found.with_context(by_hand)?];
    let indent = &line[..line.len() - line.trim_start().len()];
    *line = format!("{indent}{last}: {value}");
    let text = lines.join("\n") + "\n";

    let after = check(
        &Source::new(&name, &text),
        before.path.clone(),
        Checks::Text,
    );
    let after = after.map_err(BadInput::new)?;
    let pointer = format!("/{}", key.replace('.', "/"));
    let [old, new] = [&before, &after].map(|config| {
        let mut keys = effective(config);
        keys.pointer_mut(&pointer).map(Value::take);
        keys
    });
    ensure!(old == new, by_hand());
    edit::replace(&file, &dir, &text).with_context(|| format!("cannot write {name}"))
}
