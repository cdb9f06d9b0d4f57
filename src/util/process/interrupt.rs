//! Turns Ctrl-C into an ordinary error, so that cleanup code runs, and provides waits that notice
//! it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::Error;

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// After this call, the first SIGINT, SIGTERM or SIGHUP makes every subprocess and wait fail with
/// [`Error::Interrupted`]. A second signal ends Lever at once. Under nohup, SIGHUP stays ignored.
pub fn catch_interrupts() -> std::io::Result<()> {
    for signal in [SIGINT, SIGTERM]
        .into_iter()
        .chain((!is_under_nohup()).then_some(SIGHUP))
    {
        signal_hook::flag::register_conditional_default(signal, Arc::clone(&INTERRUPTED))?;
        signal_hook::flag::register(signal, Arc::clone(&INTERRUPTED))?;
    }
    Ok(())
}

pub fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

/// Sleeps for `length`, unless Lever is interrupted.
pub fn pause(length: Duration) -> Result<(), Error> {
    wait_until(length, || Ok(false)).map(drop)
}

/// Polls `ready` until it returns true or `limit` has passed, and returns its last answer.
pub fn wait_until<E: From<Error>>(
    limit: Duration,
    mut ready: impl FnMut() -> Result<bool, E>,
) -> Result<bool, E> {
    let started = Instant::now();
    loop {
        if ready()? {
            return Ok(true);
        }
        if interrupted() {
            return Err(Error::Interrupted.into());
        }
        if started.elapsed() >= limit {
            return Ok(false);
        }
        std::thread::sleep(
            (started.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(100)),
        );
    }
}

pub(super) fn is_under_nohup() -> bool {
    // SAFETY: all zeroes is a valid `sigaction`. The new action is null, so the call only reads the
    // current one.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}
