//! Progress and warnings, on stderr.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use crate::util::{ci_log, text};

const CLEAR_LINE: &str = "\r\x1b[K";

static VERBOSE: AtomicBool = AtomicBool::new(false);
static TICKING: AtomicBool = AtomicBool::new(false);

pub fn set_verbose(verbose: bool) {
    VERBOSE.store(verbose, Ordering::Relaxed);
}

/// Prints a line. A closed stderr is no reason to stop.
pub fn say(message: impl Display) {
    let clear = if TICKING.load(Ordering::Relaxed) {
        CLEAR_LINE
    } else {
        ""
    };
    let message = ci_log::escape_commands(&text::lines(&message.to_string()), ci_log::TEXT);
    let line = format!("{clear}{message}\n");
    let _ = std::io::stderr().write_all(line.as_bytes());
}

pub fn warn(message: impl Display) {
    say(format_args!("warning: {message}"));
}

/// Prints a line under `-v`.
pub fn detail(message: impl Display) {
    if VERBOSE.load(Ordering::Relaxed) {
        say(message);
    }
}

/// Announces a long step, and does it.
pub fn step<T>(label: &str, work: impl FnOnce() -> T) -> T {
    say(format_args!("{label} ..."));
    ticking(label, work)
}

/// Shows the time that `work` has taken so far, on a terminal only.
pub fn ticking<T>(label: &str, work: impl FnOnce() -> T) -> T {
    let dumb = std::env::var_os("TERM").is_none_or(|term| term == "dumb");
    if dumb || !std::io::stderr().is_terminal() || TICKING.swap(true, Ordering::Relaxed) {
        return work();
    }
    let label = text::clip(&text::one_line(label), 64);
    let started = Instant::now();
    let outcome = std::thread::scope(|scope| {
        let (_working, done) = mpsc::channel::<()>();
        scope.spawn(move || {
            while done.recv_timeout(Duration::from_millis(500)) == Err(RecvTimeoutError::Timeout) {
                let _ = write!(
                    std::io::stderr(),
                    "{CLEAR_LINE}  {label} ({} s)",
                    started.elapsed().as_secs()
                );
            }
        });
        work()
    });
    let _ = write!(std::io::stderr(), "{CLEAR_LINE}");
    TICKING.store(false, Ordering::Relaxed);
    outcome
}
