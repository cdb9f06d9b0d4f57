//! The `lever` command: arguments and printing.

mod agents;
mod broker;
mod config;
mod doctor;
mod host;
mod instance;
pub mod lever_agent;
mod matrix;
mod measure;
mod out_dir;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::util::exit::Exit;
use crate::util::{exit, progress};

/// Jails AI coding agents in a VM, and measures that the jail holds.
#[derive(Parser)]
#[command(name = "lever", version)]
struct Cli {
    /// Show each command that Lever runs
    #[arg(short, long, global = true)]
    verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Measure each guarantee on a throwaway jail, and print the matrix
    Acceptance(measure::AcceptanceArgs),
    /// Check a live jail for drift and probe it, changing nothing
    Verify(measure::VerifyArgs),
    /// Show results side by side, or what changed between two
    Matrix(matrix::MatrixArgs),
    /// List the backends, whether each is usable here, and the latest measurements
    Backends(host::BackendsArgs),
    /// Bring the jail and its broker to what the config says
    Apply(instance::ApplyArgs),
    /// Bring up the jail, the broker and the manager, and attach this terminal
    Up(agents::UpArgs),
    /// Attach this terminal to the manager or a worker. Ctrl-\ detaches
    Attach(agents::AttachArgs),
    /// Start, list, suspend, resume or stop workers
    #[command(subcommand)]
    Worker(agents::WorkerCommand),
    /// Send an agent a message
    #[command(subcommand)]
    Msg(agents::MsgCommand),
    /// Show the state of the machine, its firewall, its broker and its agents
    Status(instance::StatusArgs),
    /// Run a command in the jail, as the run user or in an agent's container
    Exec(instance::ExecArgs),
    /// Power the jail off and stop its broker. The disk is kept
    #[command(after_help = "Example:\n  lever stop")]
    Stop(ConfigArg),
    /// Remove the jail, its disk and its keys. The tree and the config stay
    #[command(alias = "down", after_help = "Example:\n  lever destroy")]
    Destroy(ConfigArg),
    /// Check this host and an instance, and say how to fix each fault
    Doctor(host::DoctorArgs),
    /// Build, list or remove cached guest images
    #[command(subcommand)]
    Image(host::ImageCommand),
    /// Print the firewall's rules for a config
    #[command(subcommand)]
    Egress(instance::EgressCommand),
    /// Write a new instance: a commented lever.yaml and its tree
    Init(config::InitArgs),
    /// Check lever.yaml, or print its schema
    #[command(subcommand)]
    Config(config::ConfigCommand),
    /// Print the schema of scenario files
    #[command(subcommand)]
    Scenario(measure::ScenarioCommand),
    #[command(subcommand, hide = true)]
    Lab(measure::LabCommand),
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    ServeTree(crate::host::backend::FileServerArgs),
    /// Print a shell's completion script
    Completions(config::CompletionsArgs),
    /// Run the broker, or end every token
    #[command(subcommand)]
    Broker(broker::BrokerCommand),
    /// Bar an agent from the broker for good, and end the tokens that it delegated
    Revoke(broker::RevokeArgs),
    /// Apply changed grants and tools to the running broker, without touching the VM
    Reload(broker::ReloadArgs),
    /// Show what the broker allowed and refused, and why
    Audit(broker::AuditArgs),
    /// Print Lever's version
    Version,
}

#[derive(Args)]
struct ConfigArg {
    /// The instance's config [default: ./lever.yaml]
    config: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum TextOrJson {
    #[value(alias = "table")]
    Text,
    Json,
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    progress::set_verbose(cli.verbose);
    exit::finish("lever", run(cli.command))
}

fn run(command: Command) -> Result<ExitCode> {
    let exit = match command {
        Command::Acceptance(args) => measure::acceptance(args),
        Command::Verify(args) => measure::verify(args),
        Command::Scenario(command) => measure::scenario(command),
        Command::Lab(command) => measure::lab(command),
        #[cfg(target_os = "linux")]
        Command::ServeTree(args) => args.serve().map(|()| Exit::Ok),
        Command::Matrix(args) => matrix::run(args),
        Command::Backends(args) => host::backends(args),
        Command::Apply(args) => instance::apply(args),
        Command::Up(args) => agents::up(args),
        Command::Attach(args) => agents::attach(args),
        Command::Worker(command) => agents::worker(command),
        Command::Msg(command) => agents::msg(command),
        Command::Status(args) => instance::status(args),
        Command::Exec(args) => return instance::exec(args),
        Command::Stop(config) => instance::stop(config),
        Command::Destroy(config) => instance::destroy(config),
        Command::Doctor(args) => host::doctor(args),
        Command::Image(command) => host::image(command),
        Command::Egress(command) => instance::egress(command),
        Command::Init(args) => config::init(args),
        Command::Config(command) => config::run(command),
        Command::Completions(args) => config::completions(args),
        Command::Broker(command) => broker::run(command),
        Command::Revoke(args) => broker::revoke(args),
        Command::Reload(args) => broker::reload(args),
        Command::Audit(args) => broker::audit(args),
        Command::Version => {
            print(&format!("lever {}", env!("CARGO_PKG_VERSION"))).map(|()| Exit::Ok)
        }
    };
    exit.map(ExitCode::from)
}

/// Writes a result to stdout, ending in a line break. A reader that has left is not an error.
fn print(text: &str) -> Result<()> {
    print_if_read(text).map(drop)
}

/// As [`print`], and says whether the reader is still there.
fn print_if_read(text: &str) -> Result<bool> {
    match writeln!(std::io::stdout(), "{}", text.trim_end_matches('\n')) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write to stdout"),
    }
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&crate::util::text::json(
        value,
        crate::util::text::JsonLayout::Pretty,
    )?)
}
