//! `lever logs`: prints an agent's latest output.

use anyhow::Result;
use clap::Args;

use super::ConfigArg;
use super::jail::open_for_control;
use super::output::print_text;
use crate::util::exit::Exit;
use crate::util::progress;

#[derive(Args)]
#[command(after_help = "Examples:\n  lever logs\n  lever logs reports --lines 20")]
pub struct LogsArgs {
    /// A worker's name [default: the manager]
    agent: Option<String>,
    #[command(flatten)]
    config: ConfigArg,
    /// How many lines to print
    #[arg(short = 'n', long, default_value_t = 200)]
    lines: usize,
}

pub fn run(mut args: LogsArgs) -> Result<Exit> {
    args.config.take_path_from(&mut args.agent);
    let jail = open_for_control(&args.config)?;
    let agent = jail.agent(args.agent.as_deref().unwrap_or("manager"))?;
    let lines = jail.output_of(agent, args.lines)?;
    if lines.is_empty() {
        progress::say(format_args!("{} has printed nothing.", agent.name));
        return Ok(Exit::Ok);
    }
    print_text(&Vec::from_iter(lines.iter().map(ToString::to_string)).join("\n"))?;
    Ok(Exit::Ok)
}
