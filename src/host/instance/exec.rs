//! A user's command in the guest, which ends when the `lever` that started it is told to.

use anyhow::{Context, Result};

use super::{CALL_LIMIT, Jail};
use crate::host::instance::setup;
use crate::util::files;
use crate::util::process::{Cmd, Ending};
use crate::util::text::{shell_word, shell_words};

/// SSH has no exit code for a command that a signal killed, so a shell waits for the command and gives its
/// own. That shell outlives a Ctrl-C that the command handles, and its report of a death is discarded.
const WAIT_FOR_IT: &str =
    r#"trap : INT QUIT; exec 3>&2 2>/dev/null; (exec "$@" 2>&3 3>&-); exit $?"#;

/// Ends the process group of each process that has the mark in its environment.
const END_MARKED: &str = r#"
groups() {
    for file in $(grep -lszxF -e "$MARK" /proc/[0-9]*/environ); do
        read -r stat 2>/dev/null <"${file%/*}/stat" || continue
        set -- ${stat##*) }
        [ "$3" -le 1 ] || echo "-$3"
    done
}
found=$(groups)
[ -n "$found" ] || exit 0
kill -TERM $found 2>/dev/null
for _ in 1 2 3 4 5; do
    left=
    for group in $found; do ! kill -0 "$group" 2>/dev/null || left="$left $group"; done
    [ -n "$left" ] || exit 0
    sleep 1
done
kill -KILL $left 2>/dev/null || true"#;

pub struct Exec<'a> {
    jail: &'a Jail,
    command: Cmd,
    /// A variable in the environment of the command and of all that it starts.
    mark: String,
    has_terminal: bool,
}

impl Jail {
    /// `argv` as the run user, in the tree, once the firewall has been verified.
    pub fn exec(&self, argv: &[String], terminal: Option<&str>) -> Result<Exec<'_>> {
        let _lock = self.lock_running()?;
        self.verified_policy()?;
        let own_group = if terminal.is_some() {
            ""
        } else {
            "setsid --wait"
        };
        let (term, wait) = (
            shell_word(terminal.unwrap_or("dumb")),
            shell_word(WAIT_FOR_IT),
        );
        Exec::new(self, terminal, |mark| {
            let run = format!(
                "{} TERM={term} {mark} sh -c {wait} lever {}",
                setup::AS_USER,
                shell_words(argv)
            );
            self.root_shell(
                &format!("cd /lever && exec {own_group} {run}"),
                terminal.is_some(),
            )
        })
    }
}

impl<'a> Exec<'a> {
    pub(in crate::host) fn new(
        jail: &'a Jail,
        terminal: Option<&str>,
        build: impl FnOnce(&str) -> Result<Cmd>,
    ) -> Result<Self> {
        let mark = format!("LEVER_EXEC={}", files::random_hex::<8>());
        Ok(Self {
            jail,
            command: build(&mark)?,
            mark,
            has_terminal: terminal.is_some(),
        })
    }

    /// Returns the command's exit code, or 128 plus the signal that ended it or Lever.
    pub fn run(self) -> Result<u8> {
        // The guest hangs up on a terminal's processes by itself.
        if self.has_terminal {
            return Err(self.command.hand_over().into());
        }
        match self.command.run_attached()? {
            Ending::Exited(code) => Ok(code as u8),
            Ending::Signalled(signal) => {
                let end = self.jail.root_shell(
                    &setup::with_inputs(&[("MARK", &self.mark)], END_MARKED),
                    false,
                )?;
                end.run(CALL_LIMIT)
                    .context("the command may still be running in the jail")?;
                Ok(128 + signal as u8)
            }
        }
    }
}
