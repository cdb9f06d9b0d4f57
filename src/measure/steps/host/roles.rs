//! Finds the host processes that belong to one jail, and to no other jail on the same host.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::config::BackendKind;
use crate::host::broker;
use crate::measure::procfs::Process;
use crate::measure::scenario::Role;
use crate::measure::under_test::JailUnderTest;
use crate::util::process::Daemon;

/// The running processes of this host, each with its parent.
struct ProcessTree(Vec<(Process, Process)>);

/// The directory of the VM's files, where the backend also logs the console. OrbStack has none.
pub fn machine_dir(jail: &dyn JailUnderTest) -> Option<PathBuf> {
    Some(jail.view().profile().console?.parent()?.to_owned())
}

/// The processes of one role. The list is empty if this jail has no use for the role, and a process
/// that should be running but is not is an error.
pub fn find(jail: &dyn JailUnderTest, role: Role) -> Result<Vec<Process>> {
    let (backend, dir) = (jail.config().backend, machine_dir(jail).unwrap_or_default());
    let found = match (role, backend) {
        (Role::Broker, _) => broker_of(jail),
        (Role::Tools, _) => return Ok(ProcessTree::read()?.with_descendants(tool_shims(jail)?)),
        (_, BackendKind::Orbstack) => return Ok(Vec::new()),
        (Role::Ssh, _) => return ssh_connections(&dir),
        (Role::Qemu, BackendKind::Qemu) => lock_holder(Daemon::new(&dir, "qemu")),
        (Role::Qemu, BackendKind::Lima) => from_pid_file(&dir, "qemu.pid"),
        (Role::LimaAgent, BackendKind::Lima) => from_pid_file(&dir, "ha.pid"),
        (Role::FileServer, BackendKind::Qemu)
            if jail.config().live_tree().is_some() && !shares_by_9p(jail)? =>
        {
            lock_holder(Daemon::new(&dir, "file-server"))
        }
        (Role::Network, BackendKind::Qemu) if !has_user_network(jail)? => {
            lock_holder(Daemon::new(&dir, "network"))
        }
        (Role::FileServer | Role::Network | Role::LimaAgent, _) => return Ok(Vec::new()),
    };
    let found = found.with_context(|| format!("{role} is not running; run `lever apply`"))?;
    if role == Role::Network {
        return Ok(ProcessTree::read()?.with_descendants(vec![found]));
    }
    Ok(vec![found])
}

/// Whether QEMU itself is the guest's network, as with Lima and in a VM of an earlier release.
pub fn has_user_network(jail: &dyn JailUnderTest) -> Result<bool> {
    if jail.config().backend != BackendKind::Qemu {
        return Ok(jail.config().backend == BackendKind::Lima);
    }
    let arguments = find(jail, Role::Qemu)?[0].arguments()?;
    let is_user = |pair: &[String]| pair[0] == "-netdev" && pair[1].starts_with("user,");
    Ok(arguments.windows(2).any(is_user))
}

/// The processes that the broker starts for its tools. Each tool inherits its shim's environment.
pub fn tool_shims(jail: &dyn JailUnderTest) -> Result<Vec<Process>> {
    let tools = &jail.config().broker.tools;
    let wanted = tools.iter().filter(|tool| !tool.external).count();
    let broker = broker_of(jail).context("the broker is not running; run `lever apply`")?;
    let is_shim = |process: &Process| {
        let arguments = process.arguments().unwrap_or_default();
        arguments.get(2).is_some_and(|word| word == "keep-tool")
    };
    let shims = Vec::from_iter(ProcessTree::read()?.children(broker).filter(is_shim));
    ensure!(
        shims.len() >= wanted,
        "only {} of the config's {wanted} tools are running; run `lever apply`",
        shims.len()
    );
    Ok(shims)
}

fn broker_of(jail: &dyn JailUnderTest) -> Option<Process> {
    lock_holder(broker::process::daemon(&jail.config().state_dir()))
}

/// The kernel says which process holds a daemon's lock.
fn lock_holder(daemon: Daemon) -> Option<Process> {
    daemon.pid().map(|pid| Process(pid.as_raw()))
}

/// Lima names the pid file on the process's command line. That rules out a reused process id.
fn from_pid_file(dir: &Path, name: &str) -> Option<Process> {
    let path = dir.join(name).canonicalize().ok()?;
    let process = Process(std::fs::read_to_string(&path).ok()?.trim().parse().ok()?);
    let is_the_file = |word: &String| Path::new(word).canonicalize().is_ok_and(|own| own == path);
    let arguments = process.arguments().ok()?;
    arguments.iter().any(is_the_file).then_some(process)
}

/// A VM that the first release started has no file server.
fn shares_by_9p(jail: &dyn JailUnderTest) -> Result<bool> {
    let arguments = find(jail, Role::Qemu)?[0].arguments()?;
    Ok(arguments.iter().any(|word| word == "-fsdev"))
}

/// The background process that keeps a shared SSH connection has no parent in the jail. It names
/// its socket in its title, and the socket's path may be relative.
fn ssh_connections(dir: &Path) -> Result<Vec<Process>> {
    let dir = dir.canonicalize()?;
    let socket_dir = |process: &Process| {
        let title = process.arguments().ok()?.into_iter().next()?;
        let socket = title.strip_prefix("ssh: ")?.trim_end();
        let socket = process.path("cwd").join(socket.strip_suffix(" [mux]")?);
        socket.parent()?.canonicalize().ok()
    };
    let mut processes = Process::all()?;
    processes.retain(|process| socket_dir(process).as_ref() == Some(&dir));
    Ok(processes)
}

impl ProcessTree {
    fn read() -> Result<Self> {
        let with_parent = |process: Process| {
            let status = process.status().ok()?;
            let parent = Process(status.field("PPid").ok()?.parse().ok()?);
            let is_zombie = status.field("State").ok()?.starts_with('Z');
            (!is_zombie).then_some((process, parent))
        };
        let processes = Process::all()?.into_iter();
        Ok(Self(processes.filter_map(with_parent).collect()))
    }

    fn children(&self, parent: Process) -> impl Iterator<Item = Process> {
        let own = self.0.iter().filter(move |entry| entry.1 == parent);
        own.map(|entry| entry.0)
    }

    fn with_descendants(&self, mut found: Vec<Process>) -> Vec<Process> {
        let mut next = 0;
        while let Some(&parent) = found.get(next) {
            let new = Vec::from_iter(self.children(parent).filter(|new| !found.contains(new)));
            found.extend(new);
            next += 1;
        }
        found
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Qemu => "QEMU",
            Self::FileServer => "the file server",
            Self::Network => "the network process",
            Self::LimaAgent => "Lima's host agent",
            Self::Ssh => "the SSH connection",
            Self::Broker => "the broker",
            Self::Tools => "the tools",
        })
    }
}
