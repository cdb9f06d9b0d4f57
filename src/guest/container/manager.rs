//! `lever-manager`: workers and messages, from inside a container.

use std::io::Write;

use anyhow::{Context, Result};
use clap::Subcommand;
use http_body_util::BodyExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::client::decode;
use super::enrol::Home;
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
    home: Home,
    /// Print the broker's reply as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Direct the workers that lever.yaml declares. Only the manager may
    #[command(subcommand)]
    Agent(AgentCommand),
    /// Send and read messages
    #[command(subcommand)]
    Msg(MsgCommand),
}

#[derive(Subcommand)]
enum AgentCommand {
    /// Start a worker. A task gives it a new home and conversation, and needs it to have stopped
    Start {
        worker: String,
        #[arg(long, allow_hyphen_values = true)]
        task: Option<String>,
    },
    /// Show each worker's phase
    List,
    /// Freeze a worker
    Suspend { worker: String },
    /// Let a suspended or stopped worker go on
    Resume { worker: String },
    /// End a worker. Its directory and home stay
    Stop { worker: String },
}

#[derive(Subcommand)]
enum MsgCommand {
    /// Leave a message for `manager` or a worker
    Send {
        to: String,
        #[arg(allow_hyphen_values = true)]
        body: String,
        /// Have Claude Code break off what it is doing
        #[arg(long)]
        interrupt: bool,
    },
    /// Print unread messages, a line each, and mark them read
    List {
        /// Include those that have been read
        #[arg(long)]
        all: bool,
        /// Look at a worker's messages, and leave them unread
        #[arg(long, value_name = "NAME")]
        worker: Option<String>,
        /// First wait until there is one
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

/// Marks messages read only after printing them, so that a failure on the way loses none.
async fn list_messages(home: &Home, all: bool, worker: String, json: bool) -> Result<()> {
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
    // A broker without this route ignores `peek`, and so has marked the messages already.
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

fn is_named(home: &Home, name: &str) -> Result<bool> {
    let Some(identity) = home.saved_identity()? else {
        return Ok(false);
    };
    Ok(identity.particulars()?.name == name)
}

fn print(text: &str) -> Result<()> {
    let mut stdout = std::io::stdout();
    stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
        .context("cannot write to stdout")
}

/// Has no deadline, since a worker's start and a wait for mail have their own in the broker.
pub async fn ask<T: DeserializeOwned>(home: &Home, path: &str, body: &impl Serialize) -> Result<T> {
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
