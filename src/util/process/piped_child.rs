//! Writes a child process's stdin and reads its output, on one thread and without deadlock.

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

/// The most bytes kept from stdout or stderr. A hostile guest could otherwise fill the memory.
pub const OUTPUT_LIMIT: usize = 16 << 20;

/// A child that leads its own process group, with its output piped.
pub struct PipedChild {
    child: Child,
    program: String,
    pub stdin: Option<File>,
    stdout: Option<File>,
    stderr: Option<File>,
    pub out: Vec<u8>,
    pub err: Vec<u8>,
}

pub fn run_to_end(
    child: Child,
    input: &[u8],
    deadline: Duration,
    program: &str,
) -> Result<Output, Error> {
    let mut piped = PipedChild::new(child, program)?;
    let ended = piped.exchange(input, deadline, |piped, sent| {
        if sent {
            piped.stdin = None;
        }
        false
    })?;
    Ok(ended.expect("only the child's end finishes this wait"))
}

/// Like [`run_to_end`], but passes stdout to `sink` as it arrives, up to `limit` bytes.
pub fn run_into(
    child: Child,
    input: &[u8],
    (sink, limit): (&mut dyn Write, u64),
    deadline: Duration,
    program: &str,
) -> Result<Output, Error> {
    let (mut written, mut failure) = (0, None);
    let mut piped = PipedChild::new(child, program)?;
    let ended = piped.exchange(input, deadline, |piped, sent| {
        if sent {
            piped.stdin = None;
        }
        written += piped.out.len() as u64;
        let program = piped.program();
        failure = if written > limit {
            Some(Error::TooMuchOutput { program, limit })
        } else {
            let failed = sink.write_all(&piped.out).err();
            failed.map(|cause| Error::Io { program, cause })
        };
        piped.out.clear();
        failure.is_some()
    })?;
    ended.ok_or_else(|| failure.expect("only a failure ends the wait early"))
}

impl PipedChild {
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

    /// Sends `input` and collects output. Returns `None` once `done` returns true, or the output
    /// once the child exits. `done`'s second argument says whether all input has been sent.
    pub fn exchange(
        &mut self,
        mut input: &[u8],
        deadline: Duration,
        mut done: impl FnMut(&mut Self, bool) -> bool,
    ) -> Result<Option<Output>, Error> {
        let started = Instant::now();
        loop {
            // Check for exit before reading the pipes, so that the child's last output is not
            // missed.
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
            if done(self, input.is_empty()) {
                return Ok(None);
            }
            if self.out.len().max(self.err.len()) > OUTPUT_LIMIT {
                return Err(Error::TooMuchOutput {
                    program: self.program(),
                    limit: OUTPUT_LIMIT as u64,
                });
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

impl Drop for PipedChild {
    /// If the child is still running, sends its process group SIGTERM, and SIGKILL after ten
    /// seconds.
    fn drop(&mut self) {
        self.stdin = None;
        let group = Pid::from_raw(self.child.id().cast_signed());
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            let asked = Instant::now();
            // Signal only an unreaped child, because its process id cannot have been reused.
            if matches!(self.child.try_wait(), Ok(None)) {
                let _ = killpg(group, signal);
            }
            while matches!(self.child.try_wait(), Ok(None))
                && asked.elapsed() < Duration::from_secs(10)
            {
                // Keep reading, or the child could block on a full pipe during its cleanup.
                drain(&mut self.stdout, &mut Vec::new());
                drain(&mut self.stderr, &mut Vec::new());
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
        // A full buffer is not the end: `run_into` empties it and reads on.
        Ok(read) if read == room => {}
        Err(error) if error.kind() == ErrorKind::WouldBlock => {}
        _ => *pipe = None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_writer_that_keeps_up_with_the_reader_is_not_cut_off() {
        let mut pipe = Some(File::open("/dev/zero").unwrap());
        drain(&mut pipe, &mut Vec::new());
        assert!(pipe.is_some());
    }
}
