//! Prints progress and warnings to stderr, with a spinner when stderr is a terminal.

use std::fmt::{self, Display};
use std::io::{Seek, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressState, ProgressStyle};

use crate::util::{ci_log, text};

const REDRAW_INTERVAL: Duration = Duration::from_millis(125);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
const LABEL_CHARS: usize = 64;

static VERBOSE: AtomicBool = AtomicBool::new(false);
/// The spinner of the outermost step, while that step runs on a terminal.
static SPINNER: Mutex<Option<ProgressBar>> = Mutex::new(None);
/// Whether [`without_spinner`] is running.
static SUSPENDED: AtomicBool = AtomicBool::new(false);

pub fn set_verbose(verbose: bool) {
    VERBOSE.store(verbose, Ordering::Relaxed);
}

pub fn is_verbose() -> bool {
    VERBOSE.load(Ordering::Relaxed)
}

/// Prints a line, with its control characters and CI commands escaped. Write errors are ignored,
/// so that a closed stderr does not stop the command.
pub fn say(message: impl Display) {
    let line = ci_log::escape_commands(&text::lines(&message.to_string()), ci_log::TEXT) + "\n";
    let write = || drop(std::io::stderr().write_all(line.as_bytes()));
    match visible_spinner() {
        Some(spinner) => spinner.suspend(write),
        None => write(),
    }
}

pub fn warn(message: impl Display) {
    say(format_args!("warning: {message}"));
}

/// Prints a line only if `-v` was given.
pub fn detail(message: impl Display) {
    if is_verbose() {
        say(message);
    }
}

/// Prints `LABEL ...`, and then runs `work` as [`with_spinner`] does.
pub fn step<T>(label: &str, work: impl FnOnce() -> T) -> T {
    say(format_args!("{label} ..."));
    with_spinner(label, work)
}

/// Runs `work`, and meanwhile shows a spinner and the elapsed time if stderr is a terminal. A
/// nested call keeps the outer spinner.
///
/// The thread that draws the spinner is joined before this returns, because Linux lets only a
/// single-threaded process enter a user namespace.
pub fn with_spinner<T>(label: &str, work: impl FnOnce() -> T) -> T {
    let _guard = SpinnerGuard::start(label);
    work()
}

/// Like [`step`], for work that reads `file` through a clone of its descriptor. Reports each tenth
/// of the file as it is read.
pub fn reading<T>(label: &str, file: &std::fs::File, work: impl FnOnce() -> T) -> T {
    let size = file.metadata().map_or(0, |found| found.len());
    let (done, finished) = std::sync::mpsc::channel::<()>();
    let report = move || {
        let (mut file, mut reported) = (file, 0);
        while finished.recv_timeout(PROGRESS_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            let read = file.stream_position().unwrap_or(0);
            let tenths = read * 10 / size.max(1);
            if tenths > std::mem::replace(&mut reported, tenths) {
                say(format_args!("  {} of {} MiB", read >> 20, size >> 20));
            }
        }
    };
    step(label, || {
        std::thread::scope(|scope| {
            scope.spawn(report);
            let _done = done;
            work()
        })
    })
}

/// Erases the spinner and runs `work`, for a program that writes to the terminal itself. A spinner
/// would otherwise overwrite sudo's password prompt.
pub fn without_spinner<T>(work: impl FnOnce() -> T) -> T {
    let Some(spinner) = visible_spinner() else {
        return work();
    };
    // `suspend` holds the spinner's lock, so `say` would deadlock if `work` let it use the spinner.
    SUSPENDED.store(true, Ordering::SeqCst);
    let output = spinner.suspend(work);
    SUSPENDED.store(false, Ordering::SeqCst);
    output
}

/// Stops and erases its spinner when dropped.
struct SpinnerGuard(ProgressBar);

impl SpinnerGuard {
    /// Returns `None` if a spinner is already running, or if stderr cannot show one.
    fn start(label: &str) -> Option<Self> {
        let mut current = current_spinner();
        if current.is_some() {
            return None;
        }
        // indicatif hides the spinner if stderr is not a terminal, or `TERM` is unset or `dumb`.
        let spinner = ProgressBar::new_spinner();
        if spinner.is_hidden() {
            return None;
        }
        spinner.set_style(spinner_style());
        spinner.set_message(text::clip(&text::one_line(label), LABEL_CHARS));
        spinner.enable_steady_tick(REDRAW_INTERVAL);
        *current = Some(spinner.clone());
        Some(Self(spinner))
    }
}

impl Drop for SpinnerGuard {
    fn drop(&mut self) {
        // This call joins the drawing thread, which `finish_and_clear` does not do.
        self.0.disable_steady_tick();
        self.0.finish_and_clear();
        *current_spinner() = None;
    }
}

fn spinner_style() -> ProgressStyle {
    // indicatif's own `{elapsed}` shows only whole minutes once a step is long.
    let seconds = |state: &ProgressState, out: &mut dyn fmt::Write| {
        let _ = write!(out, "{}", state.elapsed().as_secs());
    };
    let style = ProgressStyle::with_template("{spinner} {msg} ({seconds} s)");
    style
        .expect("the template is valid")
        .with_key("seconds", seconds)
}

fn visible_spinner() -> Option<ProgressBar> {
    if SUSPENDED.load(Ordering::SeqCst) {
        return None;
    }
    current_spinner().clone()
}

fn current_spinner() -> MutexGuard<'static, Option<ProgressBar>> {
    SPINNER.lock().unwrap_or_else(PoisonError::into_inner)
}
