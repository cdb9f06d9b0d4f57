//! `lever scenario`: prints the schema of scenario files.

use anyhow::Result;
use clap::Subcommand;

use super::output::print_json;
use crate::measure::scenario;
use crate::util::exit::Exit;

#[derive(Subcommand)]
pub enum ScenarioCommand {
    /// Print the JSON Schema of a scenario file, for editors
    #[command(after_help = "Example:\n  lever scenario schema > scenario.schema.json")]
    Schema,
}

pub fn run(ScenarioCommand::Schema: ScenarioCommand) -> Result<Exit> {
    print_json(&scenario::schema())?;
    Ok(Exit::Ok)
}
