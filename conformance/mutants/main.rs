//! One test for each mutant, which requires that `lever acceptance` notices the weakened product.
//!
//! Those tests are named `BATCH::NAME`, and are ignored by default. The tests named `check::` need
//! no build and no VM. README.md describes the format and the options.

mod compile;
mod judge;
mod mutant;
mod runs;

use std::collections::BTreeSet;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use libtest_mimic::{Arguments, Trial};

use self::mutant::Mutant;
use self::runs::{Batch, Runs};

fn main() -> ExitCode {
    let mut trials = vec![
        trial("check::every_mutant_applies", check_mutants),
        trial("check::every_batch_applies", check_batches),
        trial("check::only_a_failure_is_a_catch", judge::check_rules),
    ];
    // If the mutants cannot be read, `every_mutant_applies` reports that. It is then also listed
    // among the ignored tests, so that a run of only those cannot pass.
    match mutant::load() {
        Ok(mutants) => trials.extend(mutants.iter().map(|one| mutant_trial(one, &mutants))),
        Err(error) => trials.push(trial("load", || Err(error)).with_ignored_flag(true)),
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn trial(name: &str, test: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, || test().map_err(|error| format!("{error:#}").into()))
}

fn mutant_trial(mutant: &Mutant, all: &[Mutant]) -> Trial {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| value == "1");
    let (path, mutants) = if is_set("MUTANTS_ALONE") {
        (Path::new("alone").join(&mutant.name), vec![mutant.clone()])
    } else {
        let others = all.iter().filter(|other| other.batch == mutant.batch);
        let path = Path::new("batches").join(&mutant.batch);
        (path, others.cloned().collect())
    };
    let batch = Batch {
        path,
        mutants,
        runs_all: is_set("MUTANTS_ALL"),
    };
    let name = format!("{}::{}", mutant.batch, mutant.name);
    let mutant = mutant.clone();
    trial(&name, move || require_caught(&mutant, &batch)).with_ignored_flag(true)
}

fn require_caught(mutant: &Mutant, batch: &Batch) -> Result<()> {
    for member in &batch.mutants {
        member.check()?;
    }
    let runs = Runs::lock()?;
    let not_caught = || {
        let files = runs.dir.join(&batch.path);
        format!("not caught: {} (see {})", mutant.weakens, files.display())
    };
    let run = runs.mutated(batch).with_context(not_caught)?;
    for step in &mutant.caught_by {
        judge::require_catch(&run, step, mutant.observed.as_deref()).with_context(not_caught)?;
    }
    let control = runs.control(batch).context("the unmutated run failed")?;
    for step in &mutant.caught_by {
        judge::require_pass(&control, step)?;
    }
    Ok(())
}

fn check_mutants() -> Result<()> {
    let mut names = BTreeSet::new();
    let mut problems = Vec::new();
    for mutant in mutant::load()? {
        problems.extend(mutant.check().err().map(|error| format!("{error:#}")));
        if let Some(name) = names.replace(mutant.name) {
            problems.push(format!("two mutants are named {name}; rename one"));
        }
    }
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    Ok(())
}

fn check_batches() -> Result<()> {
    for batch in mutant::load()?.chunk_by(|a, b| a.batch == b.batch) {
        mutant::patch(batch).with_context(|| format!("in the batch {}", batch[0].batch))?;
        for (index, mutant) in batch.iter().enumerate() {
            for other in &batch[..index] {
                if let Some(step) = mutant.shared_step(other) {
                    bail!(
                        "{} and {} both name {step}, so either could be caught for the other; \
                         move one to another batch, or give each its own `observed`",
                        other.name,
                        mutant.name
                    );
                }
            }
        }
    }
    Ok(())
}
