//! `lever verify`: measures the user's running jail.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Args;

use super::acceptance::path_text;
use super::finish_run::save_to_history;
use super::output::print_if_read;
use super::{ConfigArg, jail};
use crate::config;
use crate::host::backend::State;
use crate::measure::{self, scenario};
use crate::report::{self, Format, Style};
use crate::util::exit::Exit;
use crate::util::text::shell_words;
use crate::util::{process, progress};

#[derive(Args)]
#[command(after_help = "Examples:
  lever verify
  lever verify --scenarios checks    also run your own scenarios, which must change nothing
  lever verify --watch 5m shop/lever.yaml")]
pub struct VerifyArgs {
    #[command(flatten)]
    config: ConfigArg,
    /// Also run the scenarios in this directory; may be repeated
    #[arg(long, value_name = "DIR")]
    scenarios: Vec<PathBuf>,
    /// Repeat at this interval, such as 30s or 5m, and stop when a check does not pass
    #[arg(long, value_name = "INTERVAL", value_parser = config::parse_duration)]
    watch: Option<Duration>,
    /// The output format
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(args: VerifyArgs) -> Result<Exit> {
    let scenarios = scenario::load_for_live_jail(&args.scenarios)?;
    process::catch_interrupts()?;
    let mut command = Vec::from(["lever", "verify"].map(str::to_owned));
    command.extend(args.config.config.as_deref().map(path_text));
    for dir in &args.scenarios {
        command.extend(["--scenarios".to_owned(), path_text(dir)]);
    }
    let command = shell_words(command);
    loop {
        let jail = jail::open(&args.config)?;
        let state = jail.backend.state()?;
        if state != State::Running {
            progress::say(format_args!(
                "lever: nothing was measured, since the jail is {state}; run `lever apply`"
            ));
            return Ok(Exit::Unmeasured);
        }
        let run = measure::verify(jail, &scenarios, &command)?;
        let is_read = print_if_read(&report::render(&run, args.format, Style::for_stdout()))?;
        match args.watch {
            Some(interval) if is_read && run.exit() == Exit::Ok => process::pause(interval)?,
            _ => {
                save_to_history(&run);
                return Ok(run.exit());
            }
        }
    }
}
