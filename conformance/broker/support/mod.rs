//! Test support: an instance with a running broker, and the clients and mock servers around the
//! broker.

mod client;
mod http;
mod instance;
mod mock;
mod relay;
#[cfg(target_os = "linux")]
pub mod seal;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub use client::{Client, call_body, csr, new_key};
pub use http::{Connection, Reply, dial};
pub use instance::{API_KEY, Instance, free_port};
pub use mock::Mock;
pub use relay::Relay;

/// A generous timeout, which only a failing test reaches.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// A child that is killed when the test ends.
pub struct Running(pub Child);

impl Running {
    /// Starts a command with its stdin and stdout piped, and returns the lines of its stdout.
    pub fn piped(command: &mut Command) -> (Self, impl Iterator<Item = String> + use<>) {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            stdout
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        (
            Self(child),
            std::iter::from_fn(move || lines.recv_timeout(TIMEOUT).ok()),
        )
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Runs a command that must exit with `code`, and returns its stdout and stderr.
#[track_caller]
pub fn exits(code: i32, command: Command) -> String {
    let assert = assert_cmd::Command::from_std(command)
        .timeout(TIMEOUT)
        .assert()
        .code(code);
    let output = assert.get_output();
    String::from_utf8([&output.stdout[..], &output.stderr].concat()).unwrap()
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
