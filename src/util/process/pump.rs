//! Feeding and draining a child's pipes from one thread.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Child;
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::{Error, Output, exit_code, interrupted};

/// A guest decides how much it prints.
pub const OUTPUT_LIMIT: usize = 16 << 20;

/// A child that leads its own process group, with its output piped.
pub struct Pump {
    child: Child,
    program: String,
    pub stdin: Option<File>,
    stdout: Option<File>,
    stderr: Option<File>,
    pub out: Vec<u8>,
    err: Vec<u8>,
}

pub fn run_to_end(
    child: Child,
    input: &[u8],
    deadline: Duration,
    program: &str,
) -> Result<Output, Error> {
    let mut pump = Pump::new(child, program)?;
    let ended = pump.drive(input, deadline, |pump, sent| {
        if sent {
            pump.stdin = None;
        }
        false
    })?;
    Ok(ended.expect("only the child's end finishes this wait"))
}

impl Pump {
    pub fn new(mut child: Child, program: &str) -> Result<Self, Error> {
        let stdin = child.stdin.take().map(nonblocking);
        let stdout = child.stdout.take().map(nonblocking);
        let stderr = child.stderr.take().map(nonblocking);
        let failed = |cause| Error::Io {
            program: program.to_owned(),
            cause,
        };
        Ok(Self {
            stdin: stdin.transpose().map_err(failed)?,
            stdout: stdout.transpose().map_err(failed)?,
            stderr: stderr.transpose().map_err(failed)?,
            child,
            program: program.to_owned(),
            out: Vec::new(),
            err: Vec::new(),
        })
    }

    pub fn program(&self) -> String {
        self.program.clone()
    }

    /// Moves bytes until `done`, which is told whether all input was sent, or until the child ends.
    pub fn drive(
        &mut self,
        mut input: &[u8],
        deadline: Duration,
        mut done: impl FnMut(&mut Self, bool) -> bool,
    ) -> Result<Option<Output>, Error> {
        let started = Instant::now();
        loop {
            // Asked before the pipes are drained, so that nothing written before the end is missed.
            let status = self.child.try_wait().map_err(|cause| Error::Io {
                program: self.program(),
                cause,
            })?;
            if let Some(stdin) = self.stdin.as_mut().filter(|_| !input.is_empty()) {
                match stdin.write(input) {
                    Ok(written) => input = &input[written..],
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    Err(_) => input = &[],
                }
            }
            drain(&mut self.stdout, &mut self.out);
            drain(&mut self.stderr, &mut self.err);
            if self.out.len().max(self.err.len()) > OUTPUT_LIMIT {
                return Err(Error::TooMuchOutput {
                    program: self.program(),
                });
            }
            if done(self, input.is_empty()) {
                return Ok(None);
            }
            if let Some(status) = status {
                let [stdout, stderr] =
                    [&self.out, &self.err].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
                return Ok(Some(Output {
                    code: exit_code(status),
                    stdout,
                    stderr,
                }));
            }
            if interrupted() {
                return Err(Error::Interrupted);
            }
            if started.elapsed() > deadline {
                return Err(Error::TimedOut {
                    program: self.program(),
                    deadline,
                });
            }
            self.wait_for_pipes(!input.is_empty());
        }
    }

    fn wait_for_pipes(&self, writing: bool) {
        let readers = [&self.stdout, &self.stderr]
            .into_iter()
            .flatten()
            .map(|pipe| (pipe, PollFlags::POLLIN));
        let writer = self
            .stdin
            .iter()
            .filter(|_| writing)
            .map(|pipe| (pipe, PollFlags::POLLOUT));
        let mut pipes: Vec<_> = readers
            .chain(writer)
            .map(|(pipe, flags)| PollFd::new(pipe.as_fd(), flags))
            .collect();
        let milliseconds: u8 = if self.stdout.is_none() { 2 } else { 50 };
        let _ = poll(&mut pipes, milliseconds);
    }
}

impl Drop for Pump {
    /// Ends a child that is still running, with whatever it started, after a chance to tidy up.
    fn drop(&mut self) {
        self.stdin = None;
        let group = Pid::from_raw(self.child.id().cast_signed());
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            let asked = Instant::now();
            // Until the child is reaped, its id cannot be another process's.
            if matches!(self.child.try_wait(), Ok(None)) {
                let _ = killpg(group, signal);
            }
            while matches!(self.child.try_wait(), Ok(None))
                && asked.elapsed() < Duration::from_secs(10)
            {
                // A closed pipe would end it in the middle of its tidying.
                drain(&mut self.stdout, &mut self.out);
                drain(&mut self.stderr, &mut self.err);
                std::thread::sleep(Duration::from_millis(5));
            }
        }
    }
}

fn nonblocking(pipe: impl Into<OwnedFd>) -> io::Result<File> {
    let pipe = pipe.into();
    fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(pipe.into())
}

fn drain(pipe: &mut Option<File>, into: &mut Vec<u8>) {
    let Some(file) = pipe else { return };
    let room = (OUTPUT_LIMIT + 1).saturating_sub(into.len());
    match file.take(room as u64).read_to_end(into) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {}
        _ => *pipe = None,
    }
}
