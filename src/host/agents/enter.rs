//! Entering a running agent's container, for `lever attach` and `lever exec --agent`.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::config::Agent;
use crate::host::instance::{Exec, Instance, Jail};
use crate::protocol::agents::{AGENT_PATH, Phase};
use crate::protocol::control::{AS_USER, container_name};
use crate::util::process::Cmd;

impl Jail {
    /// Verifies the firewall, and prepares to run `argv` in the container, with the agent's environment.
    pub fn exec_in(
        &self,
        agent: &Agent,
        argv: &[String],
        terminal: Option<&str>,
    ) -> Result<Exec<'_>> {
        let _lock = self.lock_running()?;
        self.verified_policy()?;
        let phase = self.phase(agent)?;
        ensure!(
            phase == Phase::Running,
            "{}",
            self.not_running(agent, phase)
        );
        self.exec_in_started(agent, "".as_ref(), argv, terminal)
    }

    /// Like [`Self::exec_in`], directly after a start, which has verified the firewall. `dir` is
    /// relative to the agent's workspace.
    pub fn exec_in_started(
        &self,
        agent: &Agent,
        dir: &Path,
        argv: &[String],
        terminal: Option<&str>,
    ) -> Result<Exec<'_>> {
        let dir = format!("--dir={}", dir.display());
        let mut arguments = vec!["run"];
        // A container that an earlier release started has no such option.
        arguments.extend((dir != "--dir=").then_some(dir.as_str()));
        arguments.push("--");
        arguments.extend(argv.iter().map(String::as_str));
        Exec::new(self, terminal, |marker| {
            self.in_container(agent, &arguments, terminal, marker)
        })
    }
}

impl Instance {
    /// A command that joins a running agent's terminal. An earlier request must have installed the helper.
    pub fn attach(&self, agent: &Agent) -> Result<Cmd> {
        self.root_command("/", &[&self.helper_path()?, "attach", &agent.name], true)
    }

    /// A command that runs `lever-agent` in the container. `variable` is added to its environment.
    fn in_container(
        &self,
        agent: &Agent,
        arguments: &[&str],
        terminal: Option<&str>,
        variable: &str,
    ) -> Result<Cmd> {
        let exec = [AS_USER, "podman", "exec", "--interactive", "--detach-keys="];
        let mut argv = Vec::from(exec.map(str::to_owned));
        if let Some(term) = terminal {
            argv.extend(["--tty".to_owned(), format!("--env=TERM={term}")]);
        }
        argv.push(format!("--env={variable}"));
        argv.extend([container_name(&agent.name), AGENT_PATH.to_owned()]);
        argv.extend(arguments.iter().map(|&argument| argument.to_owned()));
        self.root_command("/", &argv, terminal.is_some())
    }
}
