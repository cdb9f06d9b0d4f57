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
use crate::text;
use crate::wire::agents::{
    Events, ListRequest, SendRequest, WaitRequest, WorkerList, WorkerReply, WorkerRequest,
};
use crate::wire::http;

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

pub async fn run(Args { home, json, command }: Args) -> Result<()> {
    let order = |verb, worker, task| (format!("/worker/{verb}"), json!(WorkerRequest { worker, task }));
    let (path, body) = match command {
        Command::Agent(AgentCommand::Start { worker, task }) => order("start", worker, task),
        Command::Agent(AgentCommand::Suspend { worker }) => order("suspend", worker, None),
        Command::Agent(AgentCommand::Resume { worker }) => order("resume", worker, None),
        Command::Agent(AgentCommand::Stop { worker }) => order("stop", worker, None),
        Command::Agent(AgentCommand::List) => ("/worker/list".to_owned(), json!({})),
        Command::Msg(MsgCommand::Send { to, body, interrupt }) => {
            ("/msg/send".to_owned(), json!(SendRequest { to, body, interrupt }))
        }
        Command::Msg(MsgCommand::List { all, worker, wait }) => {
            while wait
                && ask::<Events>(&home, "/msg/wait", &WaitRequest { after: 0 }).await?.events.is_empty()
            {
            }
            ("/msg/list".to_owned(), json!(ListRequest { all, worker: worker.unwrap_or_default() }))
        }
    };
    let reply: Value = ask(&home, &path, &body).await?;
    let printed = match path.as_str() {
        _ if json => format!("{reply}\n"),
        "/msg/send" => String::new(),
        "/msg/list" => {
            let events = serde_json::from_value::<Events>(reply)?.events;
            events.iter().map(|event| format!("{}: {}\n", event.from, text::one_line(&event.body))).collect()
        }
        "/worker/list" => serde_json::from_value::<WorkerList>(reply)?.table(),
        _ => {
            let WorkerReply { worker, phase } = serde_json::from_value(reply)?;
            format!("{worker} is {phase}.\n")
        }
    };
    std::io::stdout().write_all(printed.as_bytes()).context("cannot write to stdout")
}

/// Has no deadline, since a worker's start and a wait for mail have their own in the broker.
pub async fn ask<T: DeserializeOwned>(home: &Home, path: &str, body: &impl Serialize) -> Result<T> {
    let request = hyper::Request::post(path).body(http::full(serde_json::to_vec(body)?))?;
    let (head, body) = home.current_client().await?.open(request).await?.into_parts();
    let body = body.collect().await.context("the broker's reply broke off")?.to_bytes();
    decode(path, head.status.as_u16(), &body)
}
