//! `lever revoke` and `lever broker bump-epoch`, which must work whether the broker is running,
//! starting, hung or down.

use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::StatusCode;

use super::auth::ledger::Ledger;
use super::client::{Admin, AdminError};
use super::{audit, process};
use crate::config::UncheckedConfig;
use crate::protocol::{Reason, http};
use crate::util::process::wait_until;
use crate::util::progress;

/// How long to keep retrying, because a broker takes its lock shortly before it listens.
const START_WAIT: Duration = Duration::from_secs(10);

pub fn revoke(config: &UncheckedConfig, agent: &str) -> Result<()> {
    change_ledger(
        config,
        ("/revoke", Some(agent)),
        |admin| admin.revoke(agent),
        |ledger| Ok(ledger.revoke(config, agent)?),
    )
}

/// Invalidates every token minted so far, and returns the new epoch.
pub fn bump_epoch(config: &UncheckedConfig) -> Result<u64> {
    change_ledger(config, ("/bump-epoch", None), Admin::bump_epoch, |ledger| {
        ledger.bump_epoch();
        Ok(())
    })?;
    Ok(Ledger::open(&config.state_dir())?.epoch())
}

/// Asks the running broker to make the change. If no broker runs, edits the ledger file that the
/// next broker will read.
fn change_ledger(
    config: &UncheckedConfig,
    (route, subject): (&str, Option<&str>),
    ask: impl Fn(&Admin) -> Result<(), AdminError>,
    edit: impl FnOnce(&Ledger) -> Result<()>,
) -> Result<()> {
    let Some(_lock) = ask_or_lock(config, ask)? else {
        return Ok(());
    };
    let ledger = Ledger::open(&config.state_dir())?;
    edit(&ledger)?;
    ledger.save()?;
    let log = audit::Log::open(&config.state_dir())?;
    let mut pending = log.begin(route, None);
    pending.entry.subject = subject.map(str::to_owned);
    pending.finish(Ok(http::empty(StatusCode::OK)));
    Ok(())
}

/// Returns `None` if the running broker made the change. Otherwise returns the broker's lock, after
/// stopping a broker that cannot be reached.
fn ask_or_lock(
    config: &UncheckedConfig,
    ask: impl Fn(&Admin) -> Result<(), AdminError>,
) -> Result<Option<File>> {
    let (state, admin) = (config.state_dir(), Admin::new(config));
    let (mut lock, mut failure) = (None, None);
    let settled = wait_until(START_WAIT, || -> Result<bool> {
        lock = process::try_lock(&state, Duration::ZERO)?;
        if lock.is_some() {
            return Ok(true);
        }
        match ask(&admin) {
            Ok(()) => return Ok(true),
            Err(AdminError::Refused(refusal)) if refusal.reason != Reason::BadAdminToken => {
                return Err(refusal.into());
            }
            Err(error) => failure = Some(error),
        }
        Ok(false)
    })?;
    let daemon = process::daemon(&state);
    if settled && (lock.is_none() || daemon.orphan().is_none()) {
        return Ok(lock);
    }
    let why = failure.map_or("its state has been deleted".to_owned(), |error| {
        error.to_string()
    });
    progress::warn(format_args!(
        "the broker is ended, because it cannot be asked: {why}"
    ));
    daemon.stop(Duration::ZERO)?;
    match lock {
        Some(lock) => Ok(Some(lock)),
        None => process::try_lock(&state, START_WAIT)?
            .context("the broker is still serving; end it, and repeat this")
            .map(Some),
    }
}
