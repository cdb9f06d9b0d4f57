//! A container's first process. It checks the mounts, enrols, serves the gateway, and runs the
//! agent's command on a pseudo-terminal.

mod attach;
mod claude;
mod console;
mod mirrors;
mod mounts;
mod output_log;
pub mod screen;
mod settings;

use std::fs;
use std::io::{Write, stdout};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::{Map, json};
use tokio::signal::unix::{self, SignalKind, signal};

pub use self::attach::attach;
use self::console::Console;
use super::enrol::IdentityStore;
use super::gateway;
use crate::protocol::agents::{AGENT_PATH, Launch, ON_ATTACH_FILE, TREE_MOUNTINFO_FILE};
use crate::util::files;

/// Where the host puts this container's start input, such as `launch.json` and the task.
const START_INPUT_DIR: &str = "/run/lever";
const GATEWAY: &str = "127.0.0.1:8462";
const MCP_CONFIG: &str = "/run/lever-mcp.json";
/// How long the command has to exit after SIGTERM. This is shorter than podman's stop timeout.
const GRACE: Duration = Duration::from_secs(5);
const ATTACH_POLL: Duration = Duration::from_millis(200);

/// Runs the agent. Prints the line `ready` on stdout to tell the host that the command has started,
/// and prints the log tail when the command ends.
pub async fn boot(home: IdentityStore) -> Result<ExitCode> {
    let launch = launch()?;
    let mountinfo = fs::read_to_string("/proc/self/mountinfo").context("cannot read the mounts")?;
    mounts::check(
        &launch.mounts,
        &read_start_input(TREE_MOUNTINFO_FILE).unwrap_or_default(),
        &mountinfo,
    )?;
    let console = Console::open().context("cannot make a terminal")?;
    let mut terminate = signal(SignalKind::terminate())?;

    // Remove the old identity, so that each start uses its new ticket and depends on nothing from
    // the previous start.
    files::remove_dir(&home.dir()?)
        .or_else(|_| Ok::<_, anyhow::Error>(fs::remove_file(home.dir()?)?))?;
    let (_, renewal) = gateway::start(home.clone(), GATEWAY.parse()?, renew_interval()?).await?;
    tokio::spawn(renewal);
    fs::write(MCP_CONFIG, mcp_config(&launch))
        .with_context(|| format!("cannot write {MCP_CONFIG}"))?;

    mirrors::write_files(&mirrors::read()).context("cannot point Cargo and apt at the mirrors")?;

    settings::write_files(&launch)?;
    tokio::select! {
        done = settings::run_setup(&launch) => done?,
        _ = terminate.recv() => std::process::exit(0),
    }
    if launch.command.is_empty() {
        tokio::spawn(claude::announce_messages(home, console.clone()));
    }

    let mut ready_line = Some("ready\n");
    let mut say_ready = || {
        let line = ready_line.take().unwrap_or_default();
        stdout()
            .write_all(line.as_bytes())
            .context("cannot tell the host")
    };
    loop {
        while waits_for_terminal() && !console.has_viewer() {
            say_ready()?;
            if tokio::time::timeout(ATTACH_POLL, terminate.recv())
                .await
                .is_ok()
            {
                std::process::exit(0);
            }
        }
        let child = match start_command(&launch, &console) {
            Err(error) if waits_for_terminal() => {
                console.close(&format!("{error:#}"));
                continue;
            }
            started => started?,
        };
        say_ready()?;
        let code = wait_for(child, &mut terminate).await?;
        let ended = format!(
            "{} ended with exit code {}",
            launch.agent,
            code.unwrap_or(0)
        );
        let log_tail = console.close(&ended);
        if code.is_none() || !waits_for_terminal() {
            let _ = writeln!(stdout(), "{log_tail}");
            // Exit directly. Dropping the tokio runtime would wait for a command that ignores the signals.
            std::process::exit(code.unwrap_or(0))
        }
    }
}

fn waits_for_terminal() -> bool {
    read_start_input(ON_ATTACH_FILE).is_some()
}

fn start_command(launch: &Launch, console: &Console) -> Result<Child> {
    let argv = if launch.command.is_empty() {
        claude::prepare(launch, &read_start_input("task").unwrap_or_default())?
    } else {
        launch.command.clone()
    };
    let mut command = command(launch, &argv);
    command.env("TERM", "xterm-256color");
    console.spawn(command).with_context(|| {
        format!(
            "cannot run `{}`; install it in the image, or set `command` to an installed program",
            argv[0]
        )
    })
}

/// Returns the command's exit code, or `None` if the container was told to stop.
async fn wait_for(mut child: Child, terminate: &mut unix::Signal) -> Result<Option<i32>> {
    let group = Pid::from_raw(child.id().cast_signed());
    let mut ended = tokio::task::spawn_blocking(move || child.wait());
    tokio::select! {
        status = &mut ended => {
            let status = status??;
            Ok(Some(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))))
        }
        _ = terminate.recv() => {
            // Also send SIGHUP, because an interactive shell ignores SIGTERM.
            let _ = (killpg(group, Signal::SIGTERM), killpg(group, Signal::SIGHUP));
            let _ = tokio::time::timeout(GRACE, ended).await;
            Ok(None)
        }
    }
}

/// Replaces this process with `argv`, in the agent's environment.
pub fn run(dir: Option<&Path>, argv: &[String]) -> Result<ExitCode> {
    if let Some(dir) = dir {
        std::env::set_current_dir(dir).with_context(|| {
            format!(
                "the jail has no directory {}; it may be ignored, or not pushed yet",
                dir.display()
            )
        })?;
    }
    let error = command(&launch()?, argv).exec();
    crate::util::progress::say(format_args!(
        "lever-agent: cannot run `{}`: {error}",
        argv[0]
    ));
    Ok(ExitCode::from(
        if error.kind() == std::io::ErrorKind::NotFound {
            127
        } else {
            126
        },
    ))
}

fn renew_interval() -> Result<Option<Duration>> {
    let Ok(text) = std::env::var("LEVER_RENEW_EVERY") else {
        return Ok(None);
    };
    let interval =
        gateway::parse_interval(&text).map_err(|fix| anyhow!("LEVER_RENEW_EVERY: {fix}"))?;
    Ok(Some(interval))
}

fn launch() -> Result<Launch> {
    let launch: Launch = serde_json::from_str(&read_start_input("launch.json").unwrap_or_default())
        .context(
            "/run/lever/launch.json is missing or damaged; start this container with `lever up`",
        )?;
    ensure!(
        launch.version == Launch::VERSION,
        "another version of Lever started this container; run `lever up`"
    );
    Ok(launch)
}

/// Builds a command with the agent's environment added to the image's own variables.
fn command(launch: &Launch, argv: &[String]) -> Command {
    let mut command = Command::new(&argv[0]);
    command.args(&argv[1..]).envs([
        ("LEVER_AGENT", launch.agent.clone()),
        ("LEVER_TASK", read_start_input("task").unwrap_or_default()),
        ("LEVER_GATEWAY", format!("http://{GATEWAY}")),
        ("LEVER_MCP_CONFIG", MCP_CONFIG.to_owned()),
    ]);
    command
        .envs(read_start_input("resumed").map(|_| ("LEVER_RESUMED", "1")))
        .envs(claude::ENVIRONMENT)
        .envs(mirrors::read().variables)
        .envs(settings::read().time_zone.map(|zone| ("TZ", zone)))
        .envs(&launch.env);
    command.envs(read_start_input("oauth-token").map(|token| ("CLAUDE_CODE_OAUTH_TOKEN", token)));
    if launch.proxied {
        // Clients refuse to run without a credential. The gateway replaces this placeholder.
        command
            .env("ANTHROPIC_BASE_URL", format!("http://{GATEWAY}/llm"))
            .env("ANTHROPIC_AUTH_TOKEN", "lever");
    }
    command
}

fn mcp_config(launch: &Launch) -> String {
    let server = |tool: &String| {
        (
            tool.clone(),
            json!({"type": "http", "url": format!("http://{GATEWAY}/mcp/{tool}/")}),
        )
    };
    let mut servers: Map<_, _> = launch.tools.iter().map(server).collect();
    let capability = json!({"command": AGENT_PATH, "args": ["serve-capability"]});
    if let Some(tool) = servers.insert("lever-capability".to_owned(), capability) {
        // A configured tool has the same name, so rename that tool. The new name is free, because a
        // tool's name cannot start with `_`.
        servers.insert("_lever-capability".to_owned(), tool);
    }
    json!({"mcpServers": servers}).to_string()
}

fn read_start_input(name: &str) -> Option<String> {
    fs::read_to_string(Path::new(START_INPUT_DIR).join(name)).ok()
}

fn home_dir() -> Result<PathBuf> {
    std::env::home_dir().context("there is no home directory")
}
