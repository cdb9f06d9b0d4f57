//! Sets up Claude Code, which is what an agent runs unless its config has a `command`.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::console::Console;
use super::{MCP_CONFIG, home_dir};
use crate::guest::container::enrol::IdentityStore;
use crate::guest::container::manager::ask;
use crate::protocol::agents::{Events, Launch, WORKSPACE, WaitRequest};
use crate::util::files;

/// Without `IS_SANDBOX`, Claude Code refuses to skip permission prompts as root. The second
/// variable turns off requests that would only time out in a jail with closed egress.
pub const ENVIRONMENT: [(&str, &str); 2] = [
    ("IS_SANDBOX", "1"),
    ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
];

/// The notice is fixed text. If it included the message, Claude Code would take a sender's words
/// for the user's own input.
const NOTICE: &str = "A message is waiting. Read it with: lever-manager msg list";

/// Answers Claude Code's first-run questions in its settings file, and returns the command line to
/// run.
pub fn prepare(launch: &Launch, task: &str) -> Result<Vec<String>> {
    let home = home_dir()?;
    let settings = home.join(".claude.json");
    if settings.symlink_metadata().is_err() {
        let answers = json!({
            "hasCompletedOnboarding": true,
            "bypassPermissionsModeAccepted": true,
            "projects": {WORKSPACE: {"hasTrustDialogAccepted": true}},
        });
        files::write_synced(&settings, answers.to_string().as_bytes())?;
    }
    let mut argv = vec![
        "claude".to_owned(),
        "--dangerously-skip-permissions".to_owned(),
        format!("--mcp-config={MCP_CONFIG}"),
        format!("--append-system-prompt={}", system_prompt(launch)),
    ];
    let mut kept = home
        .join(".claude/projects/-workspace")
        .read_dir()
        .into_iter()
        .flatten()
        .flatten();
    if kept.any(|entry| entry.path().extension().is_some_and(|end| end == "jsonl")) {
        argv.push("--continue".to_owned());
    } else if !task.trim().is_empty() {
        argv.extend(["--".to_owned(), task.to_owned()]);
    }
    Ok(argv)
}

/// Types a notice at Claude Code's prompt whenever new messages arrive.
pub async fn announce_messages(home: IdentityStore, console: Console) {
    let mut after = 0;
    loop {
        let Ok(Events { events }) = ask(&home, "/msg/wait", &WaitRequest { after }).await else {
            tokio::time::sleep(Duration::from_secs(15)).await;
            continue;
        };
        let Some(last) = events.last() else { continue };
        after = last.id;
        while !console.has_bracketed_paste() {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        let escape = events
            .iter()
            .any(|event| event.interrupt)
            .then_some("\x1b".to_owned());
        for keys in escape
            .into_iter()
            .chain([format!("\x1b[200~{NOTICE}\x1b[201~"), "\r".to_owned()])
        {
            // Pause between inputs, because Claude Code reads keys that arrive together as one
            // input.
            tokio::time::sleep(Duration::from_secs(1)).await;
            let console = console.clone();
            let _ = tokio::task::spawn_blocking(move || console.type_in(keys.as_bytes())).await;
        }
    }
}

fn system_prompt(launch: &Launch) -> String {
    let mut text = format!(
        "You are the agent `{}` in a Lever jail. Brokered tools need a token from the lever-capability \
         server, passed as the argument _capability. `lever-manager msg send NAME TEXT` messages another \
         agent, such as `manager`, and `lever-manager msg list` reads your messages.",
        launch.agent
    );
    if !launch.workers.is_empty() {
        text += &format!(
            " Your workers are {}: see `lever-manager agent --help` for how to start one with a task.",
            launch.workers.join(", ")
        );
    }
    text
}
