//! `lever msg`: sends and lists agents' messages.

use anyhow::Result;
use clap::Subcommand;

use super::broker::load_for_control;
use super::output::{print, print_json, print_text};
use super::{ConfigArg, TextOrJson};
use crate::host::broker::Admin;
use crate::protocol::agents::{Event, SendRequest};
use crate::util::exit::Exit;
use crate::util::{progress, text};

#[derive(Subcommand)]
pub enum MsgCommand {
    /// Put a message in an agent's inbox
    #[command(after_help = "Example:\n  lever msg send manager 'Stop after this file'")]
    Send {
        /// The recipient: `manager`, or a worker's name
        to: String,
        /// The message
        body: String,
        #[command(flatten)]
        config: ConfigArg,
        /// Interrupt what Claude Code is doing
        #[arg(long)]
        interrupt: bool,
    },
    /// List the messages in an agent's inbox. None is marked as read
    #[command(after_help = "Examples:\n  lever msg list\n  lever msg list reports --format json")]
    List {
        /// A worker's name [default: the manager]
        agent: Option<String>,
        #[command(flatten)]
        config: ConfigArg,
        /// The output format
        #[arg(long, value_enum, default_value = "text")]
        format: TextOrJson,
    },
}

pub fn run(command: MsgCommand) -> Result<Exit> {
    match command {
        MsgCommand::Send {
            to,
            body,
            config,
            interrupt,
        } => {
            let message = SendRequest {
                to,
                body,
                interrupt,
            };
            Admin::new(&load_for_control(&config)?).send(&message)?;
            print(&format!("Sent to {}.", message.to))?;
        }
        MsgCommand::List {
            mut agent,
            mut config,
            format,
        } => {
            config.take_path_from(&mut agent);
            let config = load_for_control(&config)?;
            let agent = agent.filter(|name| name != "manager");
            let agent = agent.unwrap_or(config.manager.agent.name.to_string());
            let inbox = Admin::new(&config).messages_of(&agent)?;
            match format {
                TextOrJson::Json => print_json(&inbox)?,
                TextOrJson::Text if inbox.events.is_empty() => {
                    progress::say(format_args!("{agent} has no messages."))
                }
                TextOrJson::Text => print_text(&String::from_iter(inbox.events.iter().map(line)))?,
            }
        }
    }
    Ok(Exit::Ok)
}

fn line(event: &Event) -> String {
    let state = if event.read { "read" } else { "unread" };
    text::one_line(&format!(
        "{:.0} {state:<6} {}: {}",
        event.time, event.from, event.body
    )) + "\n"
}
