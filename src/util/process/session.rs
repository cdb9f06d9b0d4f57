//! Talks to a running program that answers each line of input with one line of output.

use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Duration;

use super::piped_child::PipedChild;
use super::{Cmd, Error};

/// Dropping a session ends its program. Drop the session after any error, because a late answer
/// could be taken for the answer to the next request.
pub struct Session(PipedChild);

impl Session {
    pub fn start(mut cmd: Cmd) -> Result<Self, Error> {
        cmd.command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        PipedChild::new(cmd.spawn()?, &cmd.name()).map(Self)
    }

    pub fn ask(&mut self, line: &str, deadline: Duration) -> Result<String, Error> {
        let mut answer = Vec::new();
        let ended = self
            .0
            .exchange(format!("{line}\n").as_bytes(), deadline, |piped, _| {
                let end = piped.out.iter().position(|&byte| byte == b'\n');
                end.map(|end| answer = piped.out.drain(..=end).take(end).collect())
                    .is_some()
            })?;
        match ended {
            None => Ok(String::from_utf8_lossy(&answer).into_owned()),
            Some(output) => Err(Error::Failed {
                program: self.0.program(),
                code: output.code,
                message: output.stderr_tail(),
            }),
        }
    }
}
