//! `lever-manager`: the command with which an agent controls workers and exchanges messages.

use std::io::Write;

use anyhow::{Context, Result};
use clap::Subcommand;
use http_body_util::BodyExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::client::decode;
use super::enrol::IdentityStore;
use crate::protocol::agents::{
    AckRequest, Event, Events, ListRequest, SendRequest, WaitRequest, WorkerList, WorkerReply,
    WorkerRequest,
};
use crate::protocol::{Reason, Refusal, http};
use crate::util::text::JsonLayout;
use crate::util::{progress, text};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    home: IdentityStore,
    /// Print the broker's reply as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Control the workers that lever.yaml declares (manager only)
    #[command(subcommand)]
    Agent(AgentCommand),
    /// Send and read messages
    #[command(subcommand)]
    Msg(MsgCommand),
}

#[derive(Subcommand)]
enum AgentCommand {
    /// Start a worker. With --task, the worker must be stopped, and gets a new home directory and
    /// conversation
    Start {
        worker: String,
        /// The task to give the worker
        #[arg(long, allow_hyphen_values = true)]
        task: Option<String>,
    },
    /// Show each worker's phase
    List,
    /// Freeze a worker
    Suspend { worker: String },
    /// Resume a suspended or stopped worker
    Resume { worker: String },
    /// Stop a worker, and keep its directory and home directory
    Stop { worker: String },
}

#[derive(Subcommand)]
enum MsgCommand {
    /// Send a message to `manager` or to a worker
    Send {
        to: String,
        #[arg(allow_hyphen_values = true)]
        body: String,
        /// Interrupt what the recipient's Claude Code is doing
        #[arg(long)]
        interrupt: bool,
    },
    /// Print unread messages, one per line, and mark them as read
    List {
        /// Also print messages that were already read
        #[arg(long)]
        all: bool,
        /// Print a worker's messages without marking them as read
        #[arg(long, value_name = "NAME")]
        worker: Option<String>,
        /// Wait until there is an unread message
        #[arg(long, conflicts_with = "worker")]
        wait: bool,
    },
}

pub async fn run(
    Args {
        home,
        json,
        command,
    }: Args,
) -> Result<()> {
    let order = |verb, worker, task| {
        (
            format!("/worker/{verb}"),
            json!(WorkerRequest { worker, task }),
        )
    };
    let (path, body) = match command {
        Command::Agent(AgentCommand::Start { worker, task }) => order("start", worker, task),
        Command::Agent(AgentCommand::Suspend { worker }) => order("suspend", worker, None),
        Command::Agent(AgentCommand::Resume { worker }) => order("resume", worker, None),
        Command::Agent(AgentCommand::Stop { worker }) => order("stop", worker, None),
        Command::Agent(AgentCommand::List) => ("/worker/list".to_owned(), json!({})),
        Command::Msg(MsgCommand::Send {
            to,
            body,
            interrupt,
        }) => (
            "/msg/send".to_owned(),
            json!(SendRequest {
                to,
                body,
                interrupt
            }),
        ),
        Command::Msg(MsgCommand::List { all, worker, wait }) => {
            while wait
                && ask::<Events>(&home, "/msg/wait", &WaitRequest { after: 0 })
                    .await?
                    .events
                    .is_empty()
            {}
            return list_messages(&home, all, worker.unwrap_or_default(), json).await;
        }
    };
    let reply: Value = ask(&home, &path, &body).await?;
    let printed = match path.as_str() {
        _ if json => text::json(&reply, JsonLayout::Compact)? + "\n",
        "/msg/send" => String::new(),
        "/worker/list" => serde_json::from_value::<WorkerList>(reply)?.table(),
        _ => {
            let WorkerReply { worker, phase } = serde_json::from_value(reply)?;
            format!("{worker} is {phase}.\n")
        }
    };
    print(&printed)
}

/// Marks messages as read only after printing them, so that a failure cannot lose a message.
async fn list_messages(home: &IdentityStore, all: bool, worker: String, json: bool) -> Result<()> {
    let request = ListRequest {
        all,
        worker,
        peek: true,
    };
    let listed: Events = ask(home, "/msg/list", &request).await?;
    let line = |event: &Event| format!("{}: {}\n", event.from, text::one_line(&event.body));
    let printed = if json {
        text::json(&listed, JsonLayout::Compact)? + "\n"
    } else {
        listed.events.iter().map(line).collect()
    };
    print(&printed)?;

    let Some(last) = listed.events.iter().rfind(|event| !event.read) else {
        return Ok(());
    };
    if !request.worker.is_empty() && !is_named(home, &request.worker)? {
        return Ok(());
    }
    // An older broker has no `/msg/ack` and ignores `peek`, so it has already marked the messages.
    let is_older_broker = |error: &anyhow::Error| {
        matches!(
            error.downcast_ref(),
            Some(Refusal {
                reason: Reason::UnknownRoute,
                ..
            })
        )
    };
    if let Err(error) = ask::<Value>(home, "/msg/ack", &AckRequest { through: last.id }).await
        && !is_older_broker(&error)
    {
        progress::warn(format_args!(
            "these messages may be listed again: {error:#}"
        ));
    }
    Ok(())
}

fn is_named(home: &IdentityStore, name: &str) -> Result<bool> {
    let Some(identity) = home.saved_identity()? else {
        return Ok(false);
    };
    Ok(identity.certificate_info()?.name == name)
}

fn print(text: &str) -> Result<()> {
    let mut stdout = std::io::stdout();
    stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
        .context("cannot write to stdout")
}

/// Posts JSON to the broker without a timeout. The broker has its own timeouts for starting a
/// worker and for waiting for mail.
pub async fn ask<T: DeserializeOwned>(
    home: &IdentityStore,
    path: &str,
    body: &impl Serialize,
) -> Result<T> {
    let request = hyper::Request::post(path).body(http::full(serde_json::to_vec(body)?))?;
    let (head, body) = home
        .current_client()
        .await?
        .open(request)
        .await?
        .into_parts();
    let body = body
        .collect()
        .await
        .map_err(anyhow::Error::from_boxed)
        .context("the broker's reply broke off")?;
    decode(path, head.status.as_u16(), &body.to_bytes())
}
