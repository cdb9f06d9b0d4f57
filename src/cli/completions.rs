//! `lever completions`: prints a shell completion script.

use anyhow::Result;
use clap::{Args, CommandFactory};

use super::Cli;
use super::output::print;
use crate::util::exit::Exit;

#[derive(Args)]
#[command(after_help = "Examples:
  lever completions bash > ~/.local/share/bash-completion/completions/lever
  lever completions fish > ~/.config/fish/completions/lever.fish")]
pub struct CompletionsArgs {
    /// The shell to print the script for
    shell: clap_complete::Shell,
}

pub fn run(args: CompletionsArgs) -> Result<Exit> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "lever", &mut script);
    print(&String::from_utf8_lossy(&script))?;
    Ok(Exit::Ok)
}
