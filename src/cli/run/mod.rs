//! `lever run`: starts or rejoins the jail of the current git repository.

mod summary;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use super::agents::{attach_terminal, terminal};
use super::jail::apply;
use crate::config::{self, Accel, BackendKind, Config, generated};
use crate::host::agents::CommandStart;
use crate::host::backend::BootOptions;
use crate::host::instance::{Jail, snapshot_scripts};
use crate::host::{copy, jails};
use crate::protocol::agents::Phase;
use crate::protocol::control::{HomePolicy, Started};
use crate::report::history;
use crate::util::exit::BadInput;
use crate::util::{process, progress};

#[derive(Args)]
#[command(
    after_help = "Examples:\n  lever run\n  lever run -- npm test\n  lever run --accel tcg -- bash"
)]
pub struct RunArgs {
    /// Discard the agent's home, conversation and installs. The work in the copy is kept
    #[arg(long)]
    fresh: bool,
    /// Use tcg to emulate the VM on a Linux host with no KVM. The choice is saved
    #[arg(long, value_enum, ignore_case = true)]
    accel: Option<Accel>,
    /// The backend of a new jail [default: qemu on Linux, else orbstack if installed, else lima]
    #[arg(long, value_enum, ignore_case = true)]
    backend: Option<BackendKind>,
    /// A program to run in place of Claude Code. Lever passes stdin, the output and the exit code
    /// through
    #[arg(last = true)]
    command: Vec<String>,
}

pub fn run(args: RunArgs) -> Result<ExitCode> {
    let (here, terminal) = (std::env::current_dir()?, terminal());
    let repository = copy::find_root(&here)?;
    ensure!(
        terminal.is_some() || !args.command.is_empty(),
        BadInput::new(
            "Claude Code needs a terminal here; from a script, use `lever run -- claude -p TASK`"
        )
    );
    let config = configure(&jails::find_or_create(&repository, args.backend)?, &args)?;
    process::catch_interrupts()?;
    let jail = Jail::open(&config, BootOptions::default())?;
    let is_rejoined = !args.fresh && rejoin(&jail);
    let jail = if is_rejoined {
        jail
    } else {
        start(jail, &args)?
    };
    if !is_rejoined || args.command.is_empty() {
        summary::print(&jail)?;
    }

    let manager = &jail.config.manager.agent;
    if args.command.is_empty() {
        return attach_terminal(&jail, manager, Phase::Running).map(ExitCode::from);
    }
    let dir = here.strip_prefix(&repository).unwrap_or(Path::new(""));
    let command = jail.exec_in_started(manager, dir, &args.command, terminal.as_deref())?;
    command.run().map(ExitCode::from)
}

/// Saves the choices from the command line and the environment, and loads the config.
fn configure(path: &Path, args: &RunArgs) -> Result<Config> {
    let edit = "run `lever config edit` to correct the jail's config";
    let config = config::load_unchecked(Some(path)).context(edit)?;
    if args
        .backend
        .is_some_and(|backend| backend != config.backend)
    {
        bail!(BadInput::new(format!(
            "this repository's jail is on {}; to move it, run `lever pull` and `lever destroy`, and change \
             `backend` with `lever config edit`",
            config.backend
        )));
    }
    if let Some(accel) = args.accel.filter(|&accel| accel != config.resources.accel) {
        generated::set(path, "accel", accel.to_string().into())?;
    }
    let needs_key = args.command.is_empty() && config.manager.agent.command.is_empty();
    jails::api_key::provide(&config, || needs_key.then(ask_for_key).transpose())?;
    config::load(Some(path)).context(edit)
}

fn ask_for_key() -> Result<String> {
    progress::say(
        "Lever needs your Anthropic API key, once. The key stays on this host, outside the jail.",
    );
    rpassword::prompt_password("API key: ").context("cannot read the key; set ANTHROPIC_API_KEY")
}

/// Whether the jail already runs as its config says. If anything is amiss, a bring-up will mend it
/// or report it.
fn rejoin(jail: &Jail) -> bool {
    let started = || {
        ensure!(jail.is_as_applied()?, "the config has changed");
        jail.start_manager(HomePolicy::Keep, CommandStart::OnAttach)
    };
    let started =
        started().inspect_err(|error| progress::detail(format_args!("cannot rejoin: {error:#}")));
    if let Ok(Started::Replaced) = started {
        progress::say("The agent was restarted, because its settings have changed.");
    }
    started.is_ok()
}

fn start(jail: Jail, args: &RunArgs) -> Result<Jail> {
    let backend = jail.config.backend.to_string();
    history::upgrade_notice(&backend, &jail.backend.version()?)
        .into_iter()
        .for_each(progress::warn);
    jail.config.remarks.iter().for_each(progress::say);
    if !jail.broker().is_running() {
        jails::replace_taken_ports(&jail.config)?;
    }
    let config = config::load(Some(&jail.config.path))?;
    let boot = BootOptions {
        snapshot: Some(snapshot_scripts(&config)?),
        ..BootOptions::default()
    };
    let jail = Jail::open(&config, boot)?;
    if args.fresh {
        jail.renew_ready_image()?;
    }
    apply(&jail)?;
    config::require_mounts(&jail.config, &jail.config.manager.agent.name)?;
    jail.load_images_and_start_manager(args.fresh, CommandStart::OnAttach)?;
    Ok(jail)
}
