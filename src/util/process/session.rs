//! A program that answers each line of input with a line of output.

use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Duration;

use super::pump::Pump;
use super::{Cmd, Error};

/// Dropping it ends the program. After an error its answers may be out of step, so drop it.
pub struct Session(Pump);

impl Session {
    pub fn start(mut cmd: Cmd) -> Result<Self, Error> {
        cmd.command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        Pump::new(cmd.spawn()?, &cmd.name()).map(Self)
    }

    pub fn ask(&mut self, line: &str, deadline: Duration) -> Result<String, Error> {
        let mut answer = Vec::new();
        let ended = self
            .0
            .drive(format!("{line}\n").as_bytes(), deadline, |pump, _| {
                let end = pump.out.iter().position(|&byte| byte == b'\n');
                end.map(|end| answer = pump.out.drain(..=end).take(end).collect())
                    .is_some()
            })?;
        match ended {
            None => Ok(String::from_utf8_lossy(&answer).into_owned()),
            Some(output) => Err(Error::Failed {
                program: self.0.program(),
                code: output.code,
                message: output.complaint(),
            }),
        }
    }
}
