//! `lever config` and `lever init`: edit, check and create configs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};

use super::output::{print, print_json};
use super::{ConfigArg, TextOrJson};
use crate::config;
use crate::config::{BackendKind, UncheckedConfig};
use crate::host::{copy, jails, programs};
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
    /// Open the config in $VISUAL or $EDITOR, and check it afterwards
    #[command(after_help = "Example:\n  lever config edit")]
    Edit(ConfigArg),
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
        ConfigCommand::Edit(config) => edit(&config)?,
        ConfigCommand::Schema => print_json(&config::schema())?,
        ConfigCommand::Check { config, format } => {
            let config = config::load_strictly(config.path().as_deref())?;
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

fn edit(config: &ConfigArg) -> Result<()> {
    let path = match config.path() {
        Some(dir) if dir.is_dir() => dir.join(config::FILE_NAME),
        Some(file) => file,
        None if Path::new(config::FILE_NAME).exists() => config::FILE_NAME.into(),
        None => jails::find_or_create(&copy::find_root(&std::env::current_dir()?)?, None)?,
    };
    let set = |name| {
        std::env::var(name)
            .ok()
            .filter(|editor| !editor.trim().is_empty())
    };
    let editor = set("VISUAL")
        .or_else(|| set("EDITOR"))
        .unwrap_or("vi".to_owned());
    // The editor is the user's own command, so it gets their whole environment. It runs in the
    // config's directory, where it finds no settings that an agent wrote.
    let path = std::path::absolute(path)?;
    let status = std::process::Command::new("/bin/sh")
        .args(["-c", &format!("{editor} \"$1\""), "sh"])
        .arg(&path)
        .current_dir(path.parent().unwrap_or(&path))
        .env("PATH", programs::search_path())
        .status()?;
    ensure!(
        status.success(),
        "`{editor}` failed ({status}); set EDITOR, or edit {} yourself",
        path.display()
    );
    let config = config::load(Some(&path)).context("the file is saved, but it has a problem")?;
    config.remarks.iter().for_each(progress::say);
    print(&format!(
        "{} is valid. The next `lever run` or `lever up` applies it.",
        path_text(&config)
    ))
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
    let (workers, tools) = (
        text::count(config.workers.len(), "worker"),
        text::count(config.broker.tools.len(), "tool"),
    );
    format!(
        "{} on {}, egress {}, {workers}, {tools}",
        config.name, config.backend, config.egress
    )
}
