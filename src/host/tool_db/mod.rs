//! `lever-tool-db`, the reference first-party tool.

mod server;
mod tables;

use std::fs::OpenOptions;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};

use crate::util::{block_on, exit};

/// A reference tool for Lever's broker: reads rows from SQLite, over MCP.
#[derive(Parser)]
#[command(
    name = "lever-tool-db",
    version,
    after_help = "Flags take one dash or two. The broker adds -backend and -admin itself.\n\n\
                  Example, in lever.yaml:\n  command: [lever-tool-db, -dsn, \"file:ref.db\"]"
)]
struct Cli {
    /// The database, as file:PATH. Missing tables are created, with sample rows
    #[arg(long, default_value = "file:ref.db")]
    dsn: String,
    /// Append a line to this file for each HTTP request, before checking the request
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// The tool's name in lever.yaml
    #[arg(long, default_value = "db")]
    name: String,
    /// The address to listen on
    #[arg(long, value_name = "HOST:PORT")]
    backend: String,
    /// The URL of the broker's admin port
    #[arg(long, value_name = "URL", value_parser = admin_address)]
    admin: SocketAddr,
}

/// Accepts Go-style flags with one dash, such as `-dsn`, by rewriting them for clap.
pub fn main() -> ExitCode {
    let command = Cli::command();
    let flags: Vec<_> = command
        .get_arguments()
        .filter_map(|flag| flag.get_long())
        .chain(["help", "version"])
        .collect();
    let arguments = std::env::args_os().map(|word| {
        let flag = word.to_str().and_then(|word| word.strip_prefix('-'));
        match flag.filter(|flag| {
            flag.split('=')
                .next()
                .is_some_and(|name| flags.contains(&name))
        }) {
            Some(flag) => format!("--{flag}").into(),
            None => word,
        }
    });
    exit::finish("lever-tool-db", run(Cli::parse_from(arguments)))
}

fn run(cli: Cli) -> Result<ExitCode> {
    let tables = tables::Tables::open(&cli.dsn)
        .with_context(|| format!("cannot open the database {}", cli.dsn))?;
    let log = cli.log.map(|path| {
        let opened = OpenOptions::new().append(true).create(true).open(&path);
        opened.with_context(|| format!("cannot open {}", path.display()))
    });
    let log = log.transpose()?;
    block_on(async {
        let server =
            server::Server::register(cli.name, &cli.backend, cli.admin, tables, log).await?;
        server.listen(&cli.backend).await
    })?;
    Ok(ExitCode::SUCCESS)
}

fn admin_address(url: &str) -> Result<SocketAddr, &'static str> {
    let address = url
        .strip_prefix("http://")
        .and_then(|rest| rest.trim_end_matches('/').parse().ok());
    address.ok_or("write it as http://127.0.0.1:8444")
}
