//! `lever ls`: lists the user's jails.

use anyhow::Result;
use clap::Args;
use serde_json::json;
use tabled::builder::Builder;
use tabled::settings::{Padding, Style};

use super::TextOrJson;
use super::output::{print_json, print_text};
use crate::config::UncheckedConfig;
use crate::host::backend::BootOptions;
use crate::host::instance::Instance;
use crate::host::jails;
use crate::util::exit::Exit;
use crate::util::{progress, text};

#[derive(Args)]
#[command(after_help = "Example:\n  lever ls --format json")]
pub struct LsArgs {
    /// The output format
    #[arg(long, value_enum, default_value = "text")]
    format: TextOrJson,
}

pub fn run(args: LsArgs) -> Result<Exit> {
    let describe = |config: UncheckedConfig| {
        json!({
            "name": config.name, "machine": state_of(&config), "backend": config.backend,
            "tree_mode": config.tree_mode, "tree": config.tree.to_string_lossy(),
            "config": config.path.to_string_lossy(),
        })
    };
    let jails = Vec::from_iter(jails::all()?.into_iter().map(describe));
    if args.format == TextOrJson::Json {
        return print_json(&jails).map(|()| Exit::Ok);
    }
    if jails.is_empty() {
        progress::say("You have no jails. Run `lever run` in a git repository.");
        return Ok(Exit::Ok);
    }
    let columns = ["name", "machine", "backend", "tree_mode", "tree"];
    let mut table = Builder::new();
    table.push_record(["NAME", "STATE", "BACKEND", "MODE", "TREE"]);
    for jail in &jails {
        table
            .push_record(columns.map(|key| text::one_line(jail[key].as_str().unwrap_or_default())));
    }
    let table = table
        .build()
        .with(Style::empty())
        .with(Padding::new(0, 2, 0, 0))
        .to_string();
    print_text(&Vec::from_iter(table.lines().map(str::trim_end)).join("\n"))?;
    Ok(Exit::Ok)
}

/// One jail's broken backend must not hide the others.
fn state_of(config: &UncheckedConfig) -> String {
    let state = Instance::open(config.clone(), BootOptions::default())
        .and_then(|jail| jail.backend.state());
    let state =
        state.inspect_err(|error| progress::warn(format_args!("{}: {error:#}", config.name)));
    state.map_or("unknown".to_owned(), |state| state.to_string())
}
