//! Loads the built-in scenarios, and the user's own from `--scenarios` directories.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};

use super::{Scenario, Suite, live};
use crate::config::yaml::{self, Problem, Source};
use crate::results::Guarantee;
use crate::util::exit::BadInput;
use crate::util::progress;

/// The path and text of each file in `scenarios/`, listed by `build.rs`.
const BUILT_IN: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/scenarios.rs"));
pub(super) const BUILT_IN_PREFIX: &str = "built-in-";
const MAX_FILES: usize = 1000;

/// Returns the built-in scenarios and those under `dirs` that measure Lever's own jail, in the
/// order in which they run.
pub fn load(dirs: &[PathBuf]) -> Result<Vec<Scenario>> {
    let scenarios = load_checked(dirs, |_, _| Vec::new())?;
    let for_the_jail = |scenario: Scenario| (scenario.suite != Suite::Sandbox).then_some(scenario);
    Ok(keep(
        scenarios,
        for_the_jail,
        "only `lever measure` runs it",
    ))
}

/// Returns the part of each scenario that `lever measure` runs, in the order of the report.
pub fn load_for_any_sandbox(dirs: &[PathBuf]) -> Result<Vec<Scenario>> {
    let scenarios = load_checked(dirs, |_, _| Vec::new())?;
    let reason = "it has neither `any_sandbox` nor `suite: sandbox`";
    let mut scenarios = keep(scenarios, Scenario::for_any_sandbox, reason);
    scenarios.sort_by_cached_key(|scenario| (scenario.guarantee, scenario.id.clone()));
    Ok(scenarios)
}

/// Applies `choose`, and warns of each scenario of the user's that it leaves out.
fn keep(
    scenarios: Vec<Scenario>,
    choose: fn(Scenario) -> Option<Scenario>,
    reason: &str,
) -> Vec<Scenario> {
    let chosen = scenarios.into_iter().filter_map(|scenario| {
        let own_file = (!scenario.built_in).then(|| scenario.file.clone());
        let chosen = choose(scenario);
        if let (None, Some(file)) = (&chosen, own_file) {
            progress::warn(format_args!("{file} is left out, because {reason}"));
        }
        chosen
    });
    chosen.collect()
}

/// Returns the built-in `live` scenarios and those under `dirs`, without their `lab_only` steps.
/// It is an error if one of the user's scenarios could change the jail.
pub fn load_for_live_jail(dirs: &[PathBuf]) -> Result<Vec<Scenario>> {
    let mut scenarios = load_checked(dirs, live::problems)?;
    scenarios.retain(|scenario| scenario.suite == Suite::Live || !scenario.built_in);
    for scenario in &mut scenarios {
        scenario.steps.retain(|step| !step.lab_only);
    }
    scenarios.sort_by_key(|scenario| !scenario.built_in);
    Ok(scenarios)
}

/// Finds further problems in one of the user's scenarios.
type Check = fn(&Scenario, &Source) -> Vec<Problem>;

fn load_checked(dirs: &[PathBuf], check: Check) -> Result<Vec<Scenario>> {
    let mut scenarios = Vec::new();
    for (file, text) in BUILT_IN {
        scenarios.push(Scenario {
            built_in: true,
            ..Scenario::read(&Source::new(file, text), file)?
        });
    }
    let mut paths = Vec::new();
    for dir in dirs {
        paths.extend(yaml_files_in(dir).map_err(BadInput::new)?);
    }
    let mut errors = Vec::new();
    for path in paths {
        match read_user_scenario(&path, &scenarios, check) {
            Ok(scenario) => scenarios.push(scenario),
            Err(error) => errors.push(error.to_string()),
        }
    }
    if !errors.is_empty() {
        bail!(BadInput::new(errors.join("\n")));
    }
    rename_built_ins_on_collision(&mut scenarios)?;
    // In each suite, scenarios that need no container run first, while the container is starting.
    // Among those that boot the VM they run last, because a boot ends the container.
    scenarios.sort_by_key(|scenario| {
        (
            scenario.is_slow(),
            scenario.suite,
            scenario.uses_container() != scenario.is_slow(),
        )
    });
    Ok(scenarios)
}

/// A new release may add a scenario with an id that a user already has. Both must still run, so
/// the built-in scenario gets a prefix.
fn rename_built_ins_on_collision(scenarios: &mut [Scenario]) -> Result<()> {
    let own = scenarios.iter().filter(|scenario| !scenario.built_in);
    let taken = BTreeSet::from_iter(own.map(|scenario| scenario.id.clone()));
    for scenario in scenarios.iter_mut().filter(|scenario| scenario.built_in) {
        while taken.contains(&scenario.id) {
            scenario.id = format!("{BUILT_IN_PREFIX}{}", scenario.id)
                .try_into()
                .map_err(BadInput::new)?;
        }
    }
    Ok(())
}

fn read_user_scenario(
    path: &Path,
    loaded: &[Scenario],
    check: Check,
) -> Result<Scenario, yaml::Error> {
    let source = Source::read(path)?;
    let scenario = Scenario::read(&source, &path.display().to_string())?;
    let has_same_id = |other: &&Scenario| !other.built_in && other.id == scenario.id;
    if let Some(other) = loaded.iter().find(has_same_id) {
        let message = format!("{} has that id too; choose another", other.file);
        return Err(source.error([source.problem(&["id"], message)]));
    }
    let mut problems = check(&scenario, &source);
    let name = scenario.guarantee.name();
    if scenario.guarantee.is_own()
        && let Some(near) = Guarantee::nearest_built_in(name)
    {
        let message = format!(
            "`{name}` is too like one of Lever's guarantees to name one of your own; did you mean `{near}`?"
        );
        problems.push(source.problem(&["guarantee"], message));
    }
    if !problems.is_empty() {
        return Err(source.error(problems));
    }
    Ok(scenario)
}

/// The YAML files under `dir`, sorted by path. Hidden files and directories are left out.
fn yaml_files_in(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    let mut pending = vec![dir.to_owned()];
    while let Some(next) = pending.pop() {
        let entries = next
            .read_dir()
            .and_then(Iterator::collect::<std::io::Result<Vec<_>>>)
            .map_err(|error| {
                anyhow!(
                    "--scenarios: cannot read the directory {}: {error}",
                    next.display()
                )
            })?;
        for entry in entries {
            if entry.file_name().as_encoded_bytes().starts_with(b".") {
                continue;
            }
            let path = entry.path();
            if entry.file_type()?.is_dir() {
                pending.push(path);
            } else if is_yaml(&path) {
                files.push(path);
            }
        }
        ensure!(
            files.len() <= MAX_FILES,
            "--scenarios: {} holds over {MAX_FILES} YAML files",
            dir.display()
        );
    }
    ensure!(
        !files.is_empty(),
        "--scenarios: {} holds no .yaml file",
        dir.display()
    );
    files.sort();
    Ok(files)
}

fn is_yaml(path: &Path) -> bool {
    path.extension()
        .is_some_and(|end| end.eq_ignore_ascii_case("yaml") || end.eq_ignore_ascii_case("yml"))
}
