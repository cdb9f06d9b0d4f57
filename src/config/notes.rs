//! Finds settings that are valid but will probably not work as the user expects.

use std::path::Path;

use super::model::{LlmAuth, Tool, UncheckedConfig};
use crate::host::programs;

pub const NOT_STDIO: &str = "A tool with a `command` must register with the broker and serve HTTP. Run a stdio \
                             MCP server behind an HTTP bridge, and declare it with `external: true`";

/// Words that are common in the commands of published stdio MCP servers.
const STDIO_MARKS: [&str; 6] = [
    "stdio",
    "@modelcontextprotocol/",
    "mcp-server",
    "mcp_server",
    "-mcp",
    "/mcp",
];
const PACKAGE_RUNNERS: [&str; 4] = ["bunx", "npx", "pipx", "uvx"];

/// Returns the notes that `lever config check` prints for a valid config.
pub fn notes(config: &UncheckedConfig) -> Vec<String> {
    let UncheckedConfig {
        manager, broker, ..
    } = config;
    let mut notes = Vec::new();
    if manager.agent.image.is_none() {
        notes.push("there is no manager.image, so the manager cannot be started".to_owned());
    }
    notes.extend(
        match (
            broker.llm_auth,
            &broker.api_key_file,
            &manager.credential_file,
        ) {
            (LlmAuth::ApiKey, None, _) => {
                Some("there is no broker.api_key_file, so model requests will be refused".into())
            }
            (LlmAuth::Subscription, _, None) => {
                Some("there is no manager.credential_file, so agents get no token".into())
            }
            _ => None,
        },
    );
    notes.extend(command_notes(config));
    let tree = crate::host::tree::Tree::open(&config.tree);
    for dir in manager.read_only.iter().filter(|dir| {
        tree.as_ref()
            .is_ok_and(|tree| tree.symlink_metadata(dir).is_err())
    }) {
        notes.push(format!(
            "manager.read_only names `{}`, which is not in the tree; check its spelling",
            dir.display()
        ));
    }
    notes
}

/// Returns a note for each first-party tool that probably cannot start. No command is run.
fn command_notes(config: &UncheckedConfig) -> Vec<String> {
    config.broker.tools.iter().filter_map(note).collect()
}

fn note(tool: &Tool) -> Option<String> {
    let (name, program) = (&tool.name, tool.command.first()?);
    let is_stdio = PACKAGE_RUNNERS.contains(&program.rsplit('/').next().unwrap_or(program))
        || tool
            .command
            .iter()
            .any(|word| STDIO_MARKS.iter().any(|mark| word.contains(mark)));
    if is_stdio {
        Some(format!(
            "the command of the tool {name} looks like a stdio MCP server, which cannot start. {NOT_STDIO}"
        ))
    } else if program.contains('/') {
        let missing = !programs::is_executable(Path::new(program));
        missing.then(|| {
            format!(
                "the tool {name} cannot start: {program} is missing or not executable; correct its `command`"
            )
        })
    } else {
        let missing = programs::find_tool(program).is_none();
        let fix = "install it, or give its path";
        missing.then(|| format!("the tool {name} cannot start: {program} is neither beside lever nor on PATH, outside the tree; {fix}"))
    }
}
