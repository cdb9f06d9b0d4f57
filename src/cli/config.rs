//! `lever config` and `lever init`: check and create configs.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};

use super::output::{print, print_json};
use super::{ConfigArg, TextOrJson};
use crate::config;
use crate::config::{BackendKind, UncheckedConfig};
use crate::util::exit::Exit;
use crate::util::{progress, text};

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Check a config and the files that it names, and report every problem
    #[command(
        after_help = "Examples:\n  lever config check\n  lever config check shop/lever.yaml --format json"
    )]
    Check {
        #[command(flatten)]
        config: ConfigArg,
        /// The output format. JSON shows the config with its defaults filled in
        #[arg(long, value_enum, default_value = "text")]
        format: TextOrJson,
    },
    /// Print the JSON Schema of lever.yaml, for editors
    #[command(after_help = "Example:\n  lever config schema > lever.schema.json")]
    Schema,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  lever init\n  lever init ~/agents/shop --name shop --backend lima"
)]
pub struct InitArgs {
    /// The instance's directory. It is created if it does not exist
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// The instance's name [default: derived from the directory's name]
    #[arg(long)]
    name: Option<String>,
    /// The backend that runs the VM [default: qemu on Linux, else orbstack if installed, else lima]
    #[arg(long, value_enum, ignore_case = true)]
    backend: Option<BackendKind>,
}

pub fn run(command: ConfigCommand) -> Result<Exit> {
    match command {
        ConfigCommand::Schema => print_json(&config::schema())?,
        ConfigCommand::Check { config, format } => {
            let config = config::load_strictly(config.config.as_deref())?;
            match format {
                TextOrJson::Json => print_json(&config::effective(&config))?,
                TextOrJson::Text => print(&format!(
                    "{} is valid: {}",
                    path_text(&config),
                    summary(&config)
                ))?,
            }
            config.remarks.iter().for_each(progress::say);
            for note in config::notes(&config) {
                progress::say(format_args!("note: {}", text::one_line(&note)));
            }
        }
    }
    Ok(Exit::Ok)
}

pub fn init(args: InitArgs) -> Result<Exit> {
    let config = config::init(&args.dir, args.name.as_deref(), args.backend)?;
    print(&format!(
        "Wrote {}: {}\nPut the agents' files in workspace/ beside it, then run `lever apply` in that directory.",
        path_text(&config),
        summary(&config)
    ))?;
    Ok(Exit::Ok)
}

fn path_text(config: &UncheckedConfig) -> String {
    text::one_line(&config.path.display().to_string())
}

fn summary(config: &UncheckedConfig) -> String {
    let count =
        |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let (workers, tools) = (
        count(config.workers.len(), "worker"),
        count(config.broker.tools.len(), "tool"),
    );
    format!(
        "{} on {}, egress {}, {workers}, {tools}",
        config.name, config.backend, config.egress
    )
}
