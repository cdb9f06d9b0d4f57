//! `lever up`, `attach` and `worker`: start and control the agents.

use std::io::IsTerminal;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};

use super::apply::applied_rows;
use super::jail::{apply, open, open_for_control, warn_about_mounts};
use super::output::{print, print_json, print_rows};
use super::{ConfigArg, TextOrJson};
use crate::config;
use crate::config::Agent;
use crate::host::agents::{CommandStart, git_warning};
use crate::host::broker::Admin;
use crate::host::instance::{Instance, InstanceLock, Jail};
use crate::protocol::agents::{Phase, WorkerOrder};
use crate::protocol::control::Started;
use crate::report::history;
use crate::util::exit::{BadInput, Exit};
use crate::util::{ci_log, process, progress, text};

#[derive(Args)]
#[command(after_help = "Examples:\n  lever up\n  lever up --fresh --no-attach shop/lever.yaml")]
pub struct UpArgs {
    #[command(flatten)]
    config: ConfigArg,
    /// Discard the manager's home, conversation and installs, and load newer images from the host
    #[arg(long)]
    fresh: bool,
    /// Leave the manager running in the background, without attaching
    #[arg(long)]
    no_attach: bool,
}

#[derive(Args)]
#[command(after_help = "Examples:\n  lever attach\n  lever attach reports shop/lever.yaml")]
pub struct AttachArgs {
    /// A worker's name [default: the manager]
    name: Option<String>,
    #[command(flatten)]
    config: ConfigArg,
}

#[derive(Args)]
pub struct WorkerArg {
    /// The name of a worker in the config
    name: String,
    #[command(flatten)]
    config: ConfigArg,
}

#[derive(Subcommand)]
pub enum WorkerCommand {
    /// Start a worker
    #[command(after_help = "Example:\n  lever worker start reports --task 'Summarise table A'")]
    Start {
        #[command(flatten)]
        worker: WorkerArg,
        /// Give the worker a new task, with a new home directory and conversation [default:
        /// continue its last task]
        #[arg(long, allow_hyphen_values = true)]
        task: Option<String>,
    },
    /// List the workers and their states
    #[command(after_help = "Example:\n  lever worker list --format json")]
    List {
        #[command(flatten)]
        config: ConfigArg,
        /// The output format
        #[arg(long, value_enum, default_value = "text")]
        format: TextOrJson,
    },
    /// Pause a running worker
    #[command(after_help = "Example:\n  lever worker suspend reports")]
    Suspend(WorkerArg),
    /// Resume a suspended or stopped worker
    #[command(after_help = "Example:\n  lever worker resume reports")]
    Resume(WorkerArg),
    /// Stop a worker. Its directory in the tree and its home directory are kept
    #[command(after_help = "Example:\n  lever worker stop reports")]
    Stop(WorkerArg),
}

pub fn up(args: UpArgs) -> Result<Exit> {
    let jail = open(&args.config)?;
    let manager = &jail.config.manager.agent;
    if manager.image.is_none() {
        bail!(BadInput::new(
            "the config has no `manager.image`; set it, or run `lever apply` for a jail with no agent"
        ));
    }
    process::catch_interrupts()?;
    let upgrade =
        history::upgrade_notice(&jail.config.backend.to_string(), &jail.backend.version()?);
    upgrade
        .into_iter()
        .chain(git_warning(&jail.config))
        .for_each(progress::warn);
    if args.fresh {
        jail.renew_ready_image()?;
    }
    let mut rows = applied_rows(&jail, &apply(&jail)?);
    config::require_mounts(&jail.config, &manager.name)?;
    warn_about_mounts(&jail.config);
    let started = match jail.load_images_and_start_manager(args.fresh, CommandStart::AtOnce)? {
        Started::New => "started",
        Started::Resumed => "started again, with its home",
        Started::Replaced => "restarted with its home, because its config changed",
        Started::AlreadyRunning => "already running",
    };
    rows.push(("manager", started.to_owned()));
    print_rows(&rows)?;
    if args.no_attach {
        return Ok(Exit::Ok);
    }
    if terminal().is_none() {
        progress::say("There is no terminal to attach. Run `lever attach` from a terminal.");
        return Ok(Exit::Ok);
    }
    match jail.phase(manager)? {
        Phase::Stopped => print(&format!(
            "{}\nThe manager has ended.",
            log_tail(&jail, manager)?
        ))
        .map(|()| Exit::Ok),
        phase => attach_terminal(&jail, manager, phase),
    }
}

pub fn attach(
    AttachArgs {
        mut name,
        mut config,
    }: AttachArgs,
) -> Result<Exit> {
    config.take_path_from(&mut name);
    let jail = open_for_control(&config)?;
    let agent = jail.agent(name.as_deref().unwrap_or("manager"))?;
    if terminal().is_none() {
        bail!(BadInput::new(
            "attaching needs a terminal; from a script, use `lever exec --agent` or `lever msg send`"
        ));
    }
    attach_terminal(&jail, agent, jail.phase(agent)?)
}

pub fn worker(command: WorkerCommand) -> Result<Exit> {
    process::catch_interrupts()?;
    let (WorkerArg { name, config }, order) = match command {
        WorkerCommand::Start { worker, task } => (
            worker,
            WorkerOrder::Start(task.filter(|task| !task.is_empty())),
        ),
        WorkerCommand::Suspend(worker) => (worker, WorkerOrder::Suspend),
        WorkerCommand::Resume(worker) => (worker, WorkerOrder::Resume),
        WorkerCommand::Stop(worker) => (worker, WorkerOrder::Stop),
        WorkerCommand::List { config, format } => {
            let list = open_for_control(&config)?.workers()?;
            match format {
                TextOrJson::Json => print_json(&list)?,
                TextOrJson::Text if list.agents.is_empty() => {
                    progress::say("The config declares no workers.")
                }
                TextOrJson::Text => print(&list.table())?,
            }
            return Ok(Exit::Ok);
        }
    };
    let phase = match order {
        WorkerOrder::Start(task) => start_worker(&config, &name, |jail, lock| {
            jail.start_worker(lock, &name, task)
        })?,
        WorkerOrder::Resume => {
            start_worker(&config, &name, |jail, lock| jail.resume_worker(lock, &name))?
        }
        WorkerOrder::Suspend => open_for_control(&config)?.suspend_worker(&name)?,
        WorkerOrder::Stop => open_for_control(&config)?.stop_worker(&name)?,
    };
    print(&format!("{name} is {phase}."))?;
    Ok(Exit::Ok)
}

/// Checks the worker's name and directory, loads the images, and then calls `start`.
fn start_worker(
    config: &ConfigArg,
    worker: &str,
    start: impl FnOnce(&Jail, &InstanceLock) -> Result<Phase>,
) -> Result<Phase> {
    let jail = open(config)?;
    jail.agent(worker)?;
    config::require_mounts(&jail.config, worker)?;
    jail.load_images(false)?;
    let phase = start(&jail, &jail.lock_running()?)?;

    // The broker stops any worker that differs from the applied config, so the two must agree.
    let applied = config::applied_in(&jail.config.root)?;
    if applied.is_some_and(|applied| config::effective(&applied) != config::effective(&jail.config))
    {
        progress::say("Reloading the broker, because the config has changed");
        jail.egress_proxy().close_tool_ports()?;
        if let Err(error) = Admin::new(&jail.config).reload() {
            progress::warn(format_args!("{error:#}\nRun `lever apply`"));
        }
    }
    Ok(phase)
}

/// Returns `$TERM` if both stdin and stdout are a terminal.
pub fn terminal() -> Option<String> {
    let interactive = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
    interactive.then(|| std::env::var("TERM").unwrap_or_else(|_| "xterm".to_owned()))
}

pub fn attach_terminal(jail: &Instance, agent: &Agent, phase: Phase) -> Result<Exit> {
    if phase != Phase::Running {
        let output = log_tail(jail, agent)?;
        let output = if output.is_empty() {
            output
        } else {
            format!("\nIts last output:\n{output}")
        };
        bail!("{}{output}", jail.not_running(agent, phase));
    }
    progress::say(format_args!(
        "Attaching to {}. Press Ctrl-\\ to detach and leave it running.",
        agent.name
    ));
    Err(jail.attach(agent)?.exec().into())
}

/// Returns the agent's last output, escaped because the agent controls that text.
fn log_tail(jail: &Instance, agent: &Agent) -> Result<String> {
    Ok(ci_log::escape_commands(
        &text::lines(&jail.log_tail(agent)?),
        ci_log::TEXT,
    ))
}
