//! `lever diff`, `pull` and `push`: move work between a repository and its private copy.

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use super::ConfigArg;
use super::jail::{apply, open, open_for_control};
use super::output::print_text;
use crate::host::backend::State;
use crate::host::copy::{Fetched, PrivateCopy, Record};
use crate::host::instance::Instance;
use crate::protocol::copy::{HOST_REMOTE, Imported};
use crate::util::exit::{BadInput, Exit};
use crate::util::{process, progress, text};

#[derive(Args)]
#[command(after_help = "Examples:\n  lever diff\n  lever diff --stat")]
pub struct DiffArgs {
    #[command(flatten)]
    config: ConfigArg,
    /// List the changed files, without their changes
    #[arg(long)]
    stat: bool,
}

pub fn diff(args: DiffArgs) -> Result<Exit> {
    let jail = open_with_copy(&args.config)?;
    let copy = running_copy(&jail)?;
    let mut has_changes = false;
    for fetched in copy.fetch()? {
        let diff = fetched.diff(args.stat)?;
        if !diff.is_empty() {
            has_changes = true;
            let heading = place(&fetched.repository.location.path);
            if args.stat && !heading.is_empty() {
                print_text(&format!("{}:", heading.trim_start()))?;
            }
            print_text(&diff)?;
        }
        warn(&copy, &fetched)?;
    }
    if !has_changes {
        progress::say("No file has changed in the jail.");
    }
    Ok(Exit::Ok)
}

pub fn pull(config: ConfigArg) -> Result<Exit> {
    let jail = open_with_copy(&config)?;
    let copy = running_copy(&jail)?;
    let (branch, mut has_pulled) = (copy.branch(), false);
    for fetched in copy.fetch()? {
        // Review first, so that no failure can leave a branch without its warnings.
        warn(&copy, &fetched)?;
        let Some(pulled) = copy.pull(&fetched)? else {
            continue;
        };
        has_pulled = true;
        print_text(&format!(
            "{branch}{} has {} that you lack{}.",
            place(&fetched.repository.location.path),
            text::count(pulled.commits, "commit"),
            if pulled.has_uncommitted {
                "; the last holds uncommitted work"
            } else {
                ""
            }
        ))?;
    }
    if has_pulled {
        progress::say(format_args!(
            "Read it with `git diff ...{branch}`, and take it with `git merge {branch}`."
        ));
    } else {
        print_text("There is no new work to pull.")?;
    }
    Ok(Exit::Ok)
}

pub fn push(config: ConfigArg) -> Result<Exit> {
    let jail = open_with_copy(&config)?;
    // What is hidden must come from the file as it is now, and not from an older config.
    let jail = open(&ConfigArg {
        config: Some(jail.config.path),
    })?;
    let copy = running_copy(&jail)?;
    let mut exit = Exit::Ok;
    for sent in warning_about_history(&jail, || copy.send(false))? {
        let place = place(&sent.path);
        match sent.result {
            Imported::Updated => print_text(&format!("The jail has your newer work{place}."))?,
            Imported::Unchanged if place.is_empty() => {
                print_text("The jail has your files already.")?
            }
            Imported::Unchanged => {}
            Imported::Refused(why) => {
                exit = Exit::Failed;
                progress::say(format_args!(
                    "The jail's files{place} are unchanged, because {why}.\nRun `lever pull`, merge here and \
                     push again. Or commit, push, and ask the agent to run `git merge {HOST_REMOTE}/HEAD`."
                ));
            }
        }
    }
    Ok(exit)
}

/// Runs `send`, and warns about each hidden file that it put in the jail's history.
pub fn warning_about_history<T>(jail: &Instance, send: impl FnOnce() -> Result<T>) -> Result<T> {
    let in_history = || {
        Record::read(&jail.config)
            .unwrap_or_default()
            .left_out
            .in_history
    };
    let (before, sent) = (in_history(), send());
    let new = Vec::from_iter(&in_history() - &before);
    if !new.is_empty() {
        progress::warn(format_args!(
            "agents can read the committed versions of {}, because the jail gets the history. \
             Replace any secret that was committed",
            text::some_of(&new)
        ));
    }
    sent
}

/// Fails unless all the work in the instance's private copy is also on the host.
pub fn refuse_to_drop_work(jail: &Instance) -> Result<()> {
    if !Record::exists(&jail.config) || !jail.backend.exists()? {
        return Ok(());
    }
    let unpulled = unpulled_work(jail).context(
        "cannot tell whether the jail has work that was not pulled; `lever destroy --force` deletes it unchecked",
    )?;
    ensure!(
        unpulled.is_empty(),
        "the jail has work that was not pulled: {}\nRun `lever pull`, or delete the work with `lever destroy --force`",
        text::some_of(&unpulled)
    );
    Ok(())
}

fn unpulled_work(jail: &Instance) -> Result<Vec<String>> {
    start_if_stopped(jail)?;
    let Some(copy) = jail.private_copy()? else {
        return Ok(Vec::new());
    };
    let mut unpulled = Vec::new();
    for fetched in copy.fetch()? {
        let place = place(&fetched.repository.location.path);
        unpulled.extend(
            fetched
                .is_new
                .then(|| format!("commits or changed files{place}")),
        );
        unpulled.extend(fetched.left_behind);
    }
    Ok(unpulled)
}

fn open_with_copy(config: &ConfigArg) -> Result<Instance> {
    let jail = open_for_control(config)?;
    process::catch_interrupts()?;
    if jail.config.live_tree().is_some() {
        bail!(BadInput::new(
            "this jail has no private copy, because its `tree_mode` is `live`; use git in the tree"
        ));
    }
    ensure!(
        jail.backend.exists()?,
        "the jail does not exist yet; start it with `lever run` or `lever apply`"
    );
    Ok(jail)
}

fn running_copy(jail: &Instance) -> Result<PrivateCopy<'_>> {
    start_if_stopped(jail)?;
    jail.private_copy()?
        .context("the jail has no copy yet; run `lever run` or `lever apply`")
}

/// Starts no agent.
fn start_if_stopped(jail: &Instance) -> Result<()> {
    if jail.backend.state()? != State::Running || jail.is_booting() {
        apply(&open(&ConfigArg {
            config: Some(jail.config.path.clone()),
        })?)?;
    }
    Ok(())
}

fn warn(copy: &PrivateCopy, fetched: &Fetched) -> Result<()> {
    const SHOWN: usize = 200;
    let flagged = copy.review(fetched)?;
    if !flagged.is_empty() {
        progress::warn("read these changes before you check them out or merge them:");
        flagged
            .iter()
            .take(SHOWN)
            .for_each(|line| progress::say(format_args!("  {line}")));
    }
    if flagged.len() > SHOWN {
        progress::say(format_args!(
            "  and {} more, which is very unusual",
            flagged.len() - SHOWN
        ));
    }
    if !fetched.left_behind.is_empty() {
        progress::warn(format_args!(
            "a pull does not bring {}; have the agent merge what you want into its current branch",
            text::some_of(&fetched.left_behind)
        ));
    }
    Ok(())
}

/// Empty for the tree's own repository.
fn place(path: &str) -> String {
    if path.is_empty() {
        return String::new();
    }
    format!(" in the submodule {}", text::one_line(path))
}
