//! Reads the mutants in this directory, and applies their edits to the text of the source.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The patched text of each edited file, by its path in the package.
pub type Patched = BTreeMap<PathBuf, String>;

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mutant {
    pub name: String,
    pub weakens: String,
    file: PathBuf,
    from: String,
    to: String,
    #[serde(default)]
    also: Vec<Edit>,
    pub caught_by: Vec<StepId>,
    pub observed: Option<String>,
    pub batch: String,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Edit {
    file: PathBuf,
    from: String,
    to: String,
}

#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct StepId {
    pub scenario: String,
    pub step: String,
}

impl TryFrom<String> for StepId {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (scenario, step) = text
            .split_once('/')
            .ok_or_else(|| format!("write `{text}` as SCENARIO/STEP"))?;
        Ok(Self {
            scenario: scenario.to_owned(),
            step: step.to_owned(),
        })
    }
}

impl std::fmt::Display for StepId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.scenario, self.step)
    }
}

/// Returns every mutant, sorted by batch.
pub fn load() -> Result<Vec<Mutant>> {
    let mut mutants: Vec<Mutant> = Vec::new();
    for entry in Path::new(ROOT).join("conformance/mutants").read_dir()? {
        let path = entry?.path();
        if path.extension().is_some_and(|end| end == "yaml") {
            let listed: Vec<Mutant> = serde_yaml::from_str(&fs::read_to_string(&path)?)
                .with_context(|| format!("cannot read the mutants in {}", path.display()))?;
            mutants.extend(listed);
        }
    }
    ensure!(!mutants.is_empty(), "conformance/mutants/ has no mutant");
    mutants.sort_by(|a, b| (&a.batch, &a.name).cmp(&(&b.batch, &b.name)));
    Ok(mutants)
}

/// Applies the mutants in order, in memory.
pub fn patch(mutants: &[Mutant]) -> Result<Patched> {
    let mut patched = Patched::new();
    for mutant in mutants {
        for edit in mutant.edits() {
            edit.apply(&mut patched)
                .with_context(|| format!("{} does not apply", mutant.name))?;
        }
    }
    Ok(patched)
}

impl Mutant {
    /// Fails if the mutant is incomplete, or no longer applies to the source.
    pub fn check(&self) -> Result<()> {
        let name = &self.name;
        // Both names become the names of directories.
        for word in [name, &self.batch] {
            let is_plain = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '-');
            ensure!(
                !word.is_empty() && word.chars().all(is_plain),
                "`{word}` is not a name; use a-z, 0-9 and -"
            );
        }
        ensure!(
            !self.caught_by.is_empty(),
            "{name} names no step; add one to `caught_by`"
        );
        patch(std::slice::from_ref(self)).map(drop)
    }

    /// Returns a step whose failure would count as a catch of both mutants.
    pub fn shared_step(&self, other: &Self) -> Option<&StepId> {
        let are_told_apart = match (&self.observed, &other.observed) {
            (Some(own), Some(others)) => !own.contains(others) && !others.contains(own),
            _ => false,
        };
        let is_shared = |step: &&StepId| !are_told_apart && other.caught_by.contains(step);
        self.caught_by.iter().find(is_shared)
    }

    fn edits(&self) -> impl Iterator<Item = Edit> {
        let first = Edit {
            file: self.file.clone(),
            from: self.from.clone(),
            to: self.to.clone(),
        };
        [first].into_iter().chain(self.also.clone())
    }
}

impl Edit {
    fn apply(&self, patched: &mut Patched) -> Result<()> {
        let file = self.file.display();
        ensure!(
            self.file.starts_with("src")
                && !self.file.starts_with("src/measure")
                && self.file.iter().all(|part| part != ".."),
            "{file} is not part of the product; edit a file in src/, outside src/measure/"
        );
        ensure!(self.from != self.to, "`from` and `to` are the same");
        let text = match patched.entry(self.file.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(
                fs::read_to_string(Path::new(ROOT).join(&self.file))
                    .with_context(|| format!("cannot read {file}"))?,
            ),
        };
        let count = text.matches(&self.from).count();
        ensure!(
            count == 1,
            "`from` must occur once in {file}, and occurs {count} times: {}",
            self.from
        );
        *text = text.replace(&self.from, &self.to);
        Ok(())
    }
}
