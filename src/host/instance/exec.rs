//! Running a user's command in the guest. A signal that ends `lever exec` ends the command too.

use anyhow::{Context, Result};

use super::Jail;
use crate::protocol::control::{AS_USER, EndCommand, ROOT_PATH, TREE_MOUNT};
use crate::util::crypto;
use crate::util::process::{AttachedExit, Cmd};

/// SSH has no exit code for a command that a signal killed. So a shell waits for the command, and
/// exits with 128 plus the signal. The shell survives a Ctrl-C, which the command may handle, and
/// its own "Killed" message is discarded.
const WAIT_FOR_COMMAND: &str =
    r#"trap : INT QUIT; exec 3>&2 2>/dev/null; (exec "$@" 2>&3 3>&-); exit $?"#;

#[derive(Clone, Copy)]
pub enum GuestUser {
    RunUser,
    Root,
}

pub struct Exec<'a> {
    jail: &'a Jail,
    command: Cmd,
    /// A variable in the environment of the command and its children, by which they can be found.
    marker: String,
    has_terminal: bool,
}

impl Jail {
    /// Verifies the firewall, and prepares to run `argv` in the tree.
    /// `terminal` is the value of `TERM`, if the command is to have a terminal.
    pub fn exec(
        &self,
        user: GuestUser,
        argv: &[String],
        terminal: Option<&str>,
    ) -> Result<Exec<'_>> {
        let _lock = self.lock_running()?;
        self.verified_policy()?;
        let term = format!("TERM={}", terminal.unwrap_or("dumb"));
        let path = format!("PATH={ROOT_PATH}");
        let as_user = match user {
            GuestUser::RunUser => vec![AS_USER],
            GuestUser::Root => vec![
                "env",
                "-i",
                "HOME=/root",
                "USER=root",
                "LANG=C.UTF-8",
                &path,
            ],
        };
        Exec::new(self, terminal, |marker| {
            // With no terminal, the command needs a process group of its own for `EndCommand`.
            let mut words = if terminal.is_none() {
                vec!["setsid", "--wait"]
            } else {
                Vec::new()
            };
            words.extend(as_user);
            words.extend([&term, marker, "sh", "-c", WAIT_FOR_COMMAND, "lever"]);
            words.extend(argv.iter().map(String::as_str));
            self.root_command(TREE_MOUNT, &words, terminal.is_some())
        })
    }
}

impl<'a> Exec<'a> {
    /// `build` must put the marker that it is given in the command's environment.
    pub(in crate::host) fn new(
        jail: &'a Jail,
        terminal: Option<&str>,
        build: impl FnOnce(&str) -> Result<Cmd>,
    ) -> Result<Self> {
        let marker = format!("LEVER_EXEC={}", crypto::random_hex::<8>());
        Ok(Self {
            jail,
            command: build(&marker)?,
            marker,
            has_terminal: terminal.is_some(),
        })
    }

    /// Returns the command's exit code, or 128 plus the signal that ended the command or Lever.
    pub fn run(self) -> Result<u8> {
        // When a terminal closes, the guest sends SIGHUP to its processes, so Lever need not stay.
        if self.has_terminal {
            return Err(self.command.exec().into());
        }
        match self.command.run_attached()? {
            AttachedExit::Exited(code) => Ok(code as u8),
            AttachedExit::Signalled(signal) => {
                let ended = self.jail.ask(EndCommand {
                    marker: self.marker,
                });
                ended.context("the command may still be running in the jail")?;
                Ok(128 + signal as u8)
            }
        }
    }
}
