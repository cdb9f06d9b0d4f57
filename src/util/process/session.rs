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
        self.exchange(line, deadline, |_| {})
    }

    /// Like [`Self::ask`], but passes each line of the program's stderr to `log` as it arrives.
    pub fn ask_with_log(
        &mut self,
        line: &str,
        deadline: Duration,
        mut log: impl FnMut(String),
    ) -> Result<String, Error> {
        self.exchange(line, deadline, |stderr| {
            while let Some(line) = take_line(stderr) {
                log(line);
            }
        })
    }

    fn exchange(
        &mut self,
        line: &str,
        deadline: Duration,
        mut read_stderr: impl FnMut(&mut Vec<u8>),
    ) -> Result<String, Error> {
        let mut answer = None;
        let ended = self
            .0
            .exchange(format!("{line}\n").as_bytes(), deadline, |piped, _| {
                read_stderr(&mut piped.err);
                answer = take_line(&mut piped.out);
                answer.is_some()
            })?;
        match ended {
            None => Ok(answer.unwrap_or_default()),
            Some(output) => Err(Error::Failed {
                program: self.0.program(),
                code: output.code,
                message: output.stderr_tail(),
            }),
        }
    }
}

/// Removes the first complete line from `buffer`, and returns it without its newline.
fn take_line(buffer: &mut Vec<u8>) -> Option<String> {
    let end = buffer.iter().position(|&byte| byte == b'\n')?;
    let line = Vec::from_iter(buffer.drain(..=end).take(end));
    Some(String::from_utf8_lossy(&line).into_owned())
}
