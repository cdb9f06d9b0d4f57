//! Starts the first-party tools, waits until they are ready, and restarts a tool that exits.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::sync::{Notify, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::registration::find_mismatch;
use super::shim;
use crate::config::{Config, NOT_STDIO, Tool, ToolBackend};
use crate::host::broker::auth::rules::address;
use crate::host::broker::{limits, lock};
use crate::host::programs;
use crate::protocol::{Reason, Refusal, Registration, quoted};
use crate::util::progress;

const POLL: Duration = Duration::from_millis(5);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How long to wait for the previous broker's tool to release its port.
const PORT_WAIT: Duration = Duration::from_secs(3);

pub struct Supervisor {
    /// The path of the `lever` binary. It is looked up once, because an upgrade may replace the
    /// file.
    lever: PathBuf,
    running: Mutex<BTreeMap<String, Running>>,
    ready_tools: Arc<ReadyTools>,
}

/// The first-party tools that have registered and are still running. The broker forwards only to
/// these, because another program could listen on a stopped tool's port.
#[derive(Default)]
pub struct ReadyTools(Mutex<Vec<(String, ToolBackend)>>);

struct Running {
    runner: Arc<ToolRunner>,
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
    /// The result of the latest attempt to start the tool.
    started: watch::Receiver<Option<Result<(), String>>>,
}

/// Keeps one tool running.
struct ToolRunner {
    tool: Tool,
    lever: PathBuf,
    root: PathBuf,
    admin_port: u16,
    registered: Notify,
    ready_tools: Arc<ReadyTools>,
}

impl ReadyTools {
    pub fn has(&self, tool: &Tool) -> bool {
        lock(&self.0)
            .iter()
            .any(|(name, backend)| *name == tool.name && *backend == tool.backend)
    }
}

impl Supervisor {
    pub fn new(ready_tools: Arc<ReadyTools>) -> Result<Self> {
        Ok(Self {
            lever: programs::current_exe()?,
            running: Mutex::default(),
            ready_tools,
        })
    }

    /// Starts and stops tools to match `config`, and waits until they are ready. A running tool
    /// whose config is unchanged is not restarted.
    pub async fn apply(&self, config: &Config) -> Result<()> {
        let wanted: Vec<_> = config
            .broker
            .tools
            .iter()
            .filter(|tool| !tool.external)
            .collect();
        self.stop_unless(|running| {
            wanted.contains(&&running.runner.tool) && *running.started.borrow() == Some(Ok(()))
        })
        .await;
        let mut waits = Vec::new();
        for tool in wanted {
            let mut running = lock(&self.running);
            let running = running
                .entry(tool.name.clone())
                .or_insert_with(|| self.launch(config, tool));
            waits.push((&tool.name, running.started.clone()));
        }
        for (name, mut started) in waits {
            if let Some(Err(error)) = &*started.wait_for(Option::is_some).await? {
                bail!("the tool {name} did not start: {error}");
            }
        }
        Ok(())
    }

    pub async fn stop_all(&self) {
        self.stop_unless(|_| false).await;
    }

    /// Accepts a tool's registration if it agrees with the config. A registration never changes the
    /// broker's rules.
    pub fn register(&self, registration: &Registration) -> Result<(), Refusal> {
        let mismatch = |problem: String| {
            Reason::RegistrationMismatch
                .because(format!("{problem}; make the tool and lever.yaml agree"))
        };
        let runner = lock(&self.running)
            .get(&registration.name)
            .map(|running| running.runner.clone());
        let runner = runner.ok_or_else(|| {
            mismatch(format!(
                "there is no first-party tool {}",
                quoted(&registration.name)
            ))
        })?;
        find_mismatch(&runner.tool, registration)
            .map_or(Ok(()), |problem| Err(mismatch(problem)))?;
        runner.registered.notify_waiters();
        Ok(())
    }

    fn launch(&self, config: &Config, tool: &Tool) -> Running {
        let runner = Arc::new(ToolRunner {
            tool: tool.clone(),
            lever: self.lever.clone(),
            root: config.root.clone(),
            admin_port: config.broker.admin_port.get(),
            registered: Notify::new(),
            ready_tools: self.ready_tools.clone(),
        });
        let (stop, stopped) = oneshot::channel();
        let (report, started) = watch::channel(None);
        Running {
            task: tokio::spawn(runner.clone().supervise(report, stopped)),
            runner,
            stop,
            started,
        }
    }

    async fn stop_unless(&self, keep: impl Fn(&Running) -> bool) {
        let stopping: Vec<_> = {
            let mut running = lock(&self.running);
            let (kept, gone): (BTreeMap<_, _>, _) = std::mem::take(&mut *running)
                .into_iter()
                .partition(|(_, running)| keep(running));
            *running = kept;
            gone.into_values()
                .map(|Running { stop, task, .. }| {
                    drop(stop);
                    task
                })
                .collect()
        };
        for task in stopping {
            let _ = task.await;
        }
    }
}

impl ToolRunner {
    async fn supervise(
        self: Arc<Self>,
        report: watch::Sender<Option<Result<(), String>>>,
        mut stop: oneshot::Receiver<()>,
    ) {
        let mut pause = FIRST_PAUSE;
        loop {
            let began = Instant::now();
            let mut shim = None;
            let ended = tokio::select! {
                Err(error) = self.run(&mut shim, &report) => Some(error),
                _ = &mut stop => None,
            };
            lock(&self.ready_tools.0).retain(|(name, _)| *name != self.tool.name);
            if let Some(shim) = shim {
                shim.end().await;
            }
            let Some(error) = ended else { return };
            if report
                .send_replace(Some(Err(format!("{error:#}"))))
                .is_some()
            {
                progress::warn(format_args!(
                    "restarting the tool {}: {error:#}",
                    self.tool.name
                ));
            }
            pause = if began.elapsed() > LONGEST_PAUSE {
                FIRST_PAUSE
            } else {
                pause
            };
            if timeout(pause, &mut stop).await.is_ok() {
                return;
            }
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    async fn run(
        &self,
        shim: &mut Option<Shim>,
        report: &watch::Sender<Option<Result<(), String>>>,
    ) -> Result<std::convert::Infallible> {
        let backend = address(&self.tool.backend);
        // Wait until the port is free. Otherwise the broker would mistake another listener for the
        // tool, and send it the tool's tokens.
        timeout(PORT_WAIT, self.until_listening(false))
            .await
            .map_err(|_| {
                anyhow!(
                    "another program listens on {backend}; stop it, or change the tool's backend"
                )
            })?;
        let registered = self.registered.notified();
        let shim = shim.insert(self.spawn(&backend)?);
        let ready = async {
            registered.await;
            self.until_listening(true).await;
        };
        tokio::select! {
            _ = shim.child.wait() => bail!("it ended before it was ready; see its output in the broker's log. {NOT_STDIO}"),
            ready = timeout(limits::TOOL_START, ready) => if ready.is_err() {
                bail!("it did not post /register and listen on {backend} in {} s. {NOT_STDIO}", limits::TOOL_START.as_secs());
            },
        }
        lock(&self.ready_tools.0).push((self.tool.name.clone(), self.tool.backend.clone()));
        report.send_replace(Some(Ok(())));
        shim.child.wait().await?;
        bail!("it ended")
    }

    async fn until_listening(&self, wanted: bool) {
        let backend = (
            self.tool.backend.host.as_str(),
            self.tool.backend.port.get(),
        );
        while TcpStream::connect(backend).await.is_ok() != wanted {
            sleep(POLL).await;
        }
    }

    fn spawn(&self, backend: &str) -> Result<Shim> {
        let (program, arguments) = self
            .tool
            .command
            .split_first()
            .context("it has no command")?;
        let mut child = Command::new(&self.lever)
            .args(["broker", "keep-tool", "--"])
            .arg(self.locate(program)?)
            .args(arguments)
            .args([
                "-backend",
                backend,
                "-admin",
                &format!("http://127.0.0.1:{}", self.admin_port),
            ])
            .current_dir(&self.root)
            .env_clear()
            .env("PATH", "/usr/local/bin:/usr/bin:/bin")
            .stdin(Stdio::piped())
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot run {}", self.lever.display()))?;
        let group = Pid::from_raw(child.id().context("it ended at once")? as i32);
        // Take the pipe out of `child`, because waiting for a child closes its stdin.
        Ok(Shim {
            stdin_pipe: child.stdin.take(),
            child,
            group,
        })
    }

    fn locate(&self, program: &str) -> Result<PathBuf> {
        if program.contains('/') {
            return Ok(self.root.join(program));
        }
        programs::find_tool(program).with_context(|| {
            format!("{program} is neither beside lever nor on PATH, outside the tree; install it, or give its path")
        })
    }
}

/// A running tool shim. Closing `stdin_pipe` makes the shim kill the tool.
struct Shim {
    child: Child,
    stdin_pipe: Option<tokio::process::ChildStdin>,
    group: Pid,
}

impl Shim {
    async fn end(mut self) {
        drop(self.stdin_pipe.take());
        let _ = timeout(shim::GRACE * 2, self.child.wait()).await;
        // Kill the group here too, in case the shim was killed. This cannot hit another group while
        // the tool runs, because a group id is not reused while the group has members.
        let _ = killpg(self.group, Signal::SIGKILL);
        let _ = self.child.wait().await;
    }
}
