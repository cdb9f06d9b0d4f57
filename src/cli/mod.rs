//! The `lever` command: parses the arguments and calls the module of each subcommand.

mod acceptance;
mod agents;
mod apply;
mod audit;
mod backends;
mod broker;
mod completions;
mod config;
mod copy;
mod doctor;
mod egress;
mod exec;
mod finish_run;
mod forward;
mod image;
mod jail;
mod lab;
pub mod lever_agent;
mod logs;
mod ls;
mod matrix;
mod measure;
mod msg;
mod out_dir;
mod output;
mod policy;
mod run;
mod scenario;
mod status;
mod stop;
mod verify;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand, ValueEnum};

use self::output::print;
use crate::host::jails;
use crate::util::exit::Exit;
use crate::util::{exit, progress};

/// Jails AI coding agents in a VM, and measures that the jail holds.
#[derive(Parser)]
#[command(name = "lever", version)]
struct Cli {
    /// Print each program that Lever runs
    #[arg(short, long, global = true)]
    verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start Claude Code, or another command, on a private copy of this git repository
    Run(run::RunArgs),
    /// Show what agents have changed in the private copy
    Diff(copy::DiffArgs),
    /// Bring the agents' work to the branch lever/NAME. Your working tree is left alone
    #[command(after_help = "Example:\n  lever pull && git merge lever/shop")]
    Pull(ConfigArg),
    /// Send your newer work to the private copy. No work of the agents is overwritten
    #[command(after_help = "Example:\n  lever push")]
    Push(ConfigArg),
    /// List your jails
    Ls(ls::LsArgs),
    /// Print an agent's latest output
    Logs(logs::LogsArgs),
    /// Open a port of an agent on this host's loopback, until you press Ctrl-C
    Forward(forward::ForwardArgs),
    /// Measure the guarantees on a throwaway jail and print the matrix
    Acceptance(acceptance::AcceptanceArgs),
    /// Check a running jail for drift and probe it, without changing it
    Verify(verify::VerifyArgs),
    /// Measure any other sandbox, given the words that run a command in it
    Measure(measure::MeasureArgs),
    /// Show results side by side, or compare two results
    Matrix(matrix::MatrixArgs),
    /// List the backends, whether each works on this host, and their latest results
    Backends(backends::BackendsArgs),
    /// Start or update the jail and its broker to match the config
    Apply(apply::ApplyArgs),
    /// Start the jail, the broker and the manager, then attach this terminal
    Up(agents::UpArgs),
    /// Attach this terminal to the manager or a worker. Press Ctrl-\ to detach
    Attach(agents::AttachArgs),
    /// Start, list, suspend, resume or stop workers
    #[command(subcommand)]
    Worker(agents::WorkerCommand),
    /// Send a message to an agent, or list its messages
    #[command(subcommand)]
    Msg(msg::MsgCommand),
    /// Show the state of the VM, the firewall, the broker and the agents
    Status(status::StatusArgs),
    /// Run a command in the VM as its unprivileged user, or in an agent's container
    Exec(exec::ExecArgs),
    /// Shut down the VM and stop the broker. The VM's disk is kept
    #[command(after_help = "Example:\n  lever stop")]
    Stop(ConfigArg),
    /// Delete the VM, its disk and the instance's keys. The tree and the config are kept
    #[command(alias = "down")]
    Destroy(stop::DestroyArgs),
    /// Check this host and an instance, and say how to fix each problem
    Doctor(doctor::DoctorArgs),
    /// Build, list or remove cached guest images
    #[command(subcommand)]
    Image(image::ImageCommand),
    /// Allow hosts, see what was blocked, or print the firewall's rules
    #[command(subcommand)]
    Egress(egress::EgressCommand),
    /// Create an instance: a commented lever.yaml and an empty tree
    Init(config::InitArgs),
    /// Edit or check lever.yaml, or print its schema
    #[command(subcommand)]
    Config(config::ConfigCommand),
    /// Print the schema of scenario files
    #[command(subcommand)]
    Scenario(scenario::ScenarioCommand),
    #[command(subcommand, hide = true)]
    Lab(lab::LabCommand),
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    ServeTree(crate::host::backend::FileServerArgs),
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    ServeNetwork(crate::host::network::process::NetworkArgs),
    #[command(hide = true)]
    ServeEgress(crate::host::network::proxy::ProxyArgs),
    /// Print a shell completion script
    Completions(completions::CompletionsArgs),
    /// Run the broker, or invalidate every token
    #[command(subcommand)]
    Broker(broker::BrokerCommand),
    /// Block an agent from the broker permanently, and invalidate the tokens that it delegated
    Revoke(broker::RevokeArgs),
    /// Load changed grants and tools into the running broker, without touching the VM
    Reload(broker::ReloadArgs),
    /// Show what the broker allowed and refused, and why
    Audit(audit::AuditArgs),
    /// Print Lever's version
    Version,
}

#[derive(Args)]
struct ConfigArg {
    /// The instance's config file, or its directory [default: this repository's jail, or ./lever.yaml]
    config: Option<PathBuf>,
}

impl ConfigArg {
    /// `None` means `./lever.yaml`.
    fn path(&self) -> Option<PathBuf> {
        self.config.clone().or_else(jails::for_current_dir)
    }

    /// For a command whose first argument is an optional agent. A single argument with `/` or `.` is
    /// the config's path, because no agent's name has those.
    fn take_path_from(&mut self, agent: &mut Option<String>) {
        if self.config.is_none() {
            self.config = agent
                .take_if(|name| name.contains(['/', '.']))
                .map(PathBuf::from);
        }
    }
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
        Command::Run(args) => return run::run(args),
        Command::Diff(args) => copy::diff(args),
        Command::Pull(config) => copy::pull(config),
        Command::Push(config) => copy::push(config),
        Command::Ls(args) => ls::run(args),
        Command::Logs(args) => logs::run(args),
        Command::Forward(args) => forward::run(args),
        Command::Acceptance(args) => acceptance::run(args),
        Command::Verify(args) => verify::run(args),
        Command::Measure(args) => measure::run(args),
        Command::Scenario(command) => scenario::run(command),
        Command::Lab(command) => lab::run(command),
        #[cfg(target_os = "linux")]
        Command::ServeTree(args) => args.serve().map(|()| Exit::Ok),
        #[cfg(target_os = "linux")]
        Command::ServeNetwork(args) => args.serve().map(|()| Exit::Ok),
        Command::ServeEgress(args) => args.serve().map(|()| Exit::Ok),
        Command::Matrix(args) => matrix::run(args),
        Command::Backends(args) => backends::run(args),
        Command::Apply(args) => apply::run(args),
        Command::Up(args) => agents::up(args),
        Command::Attach(args) => agents::attach(args),
        Command::Worker(command) => agents::worker(command),
        Command::Msg(command) => msg::run(command),
        Command::Status(args) => status::run(args),
        Command::Exec(args) => return exec::run(args),
        Command::Stop(config) => stop::stop(config),
        Command::Destroy(args) => stop::destroy(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Image(command) => image::run(command),
        Command::Egress(command) => egress::run(command),
        Command::Init(args) => config::init(args),
        Command::Config(command) => config::run(command),
        Command::Completions(args) => completions::run(args),
        Command::Broker(command) => broker::run(command),
        Command::Revoke(args) => broker::revoke(args),
        Command::Reload(args) => broker::reload(args),
        Command::Audit(args) => audit::run(args),
        Command::Version => {
            print(&format!("lever {}", env!("CARGO_PKG_VERSION"))).map(|()| Exit::Ok)
        }
    };
    exit.map(ExitCode::from)
}
