//! The host-side broker: it holds the keys, and judges every request that leaves the jail.

pub mod audit;
mod auth;
mod client;
mod limits;
mod listen;
mod mail;
pub mod process;
mod proxy;
mod revocation;
mod serve;
mod tools;
mod watchdog;
mod workers;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use auth::ledger::LEDGER_FILE;
use auth::rules::AccessRules;
pub use auth::rules::config_hash;
use auth::{ca, enrolment, keys, ledger};
pub use client::Admin;
use listen::connections;
use proxy::mcp;
pub use revocation::{bump_epoch, revoke};
pub use serve::serve;
use tools::supervisor;
pub use workers::Dispatch;

/// The entry point of `lever broker keep-tool`, which runs the tool shim.
pub mod keeper {
    pub use super::tools::shim::run as keep;
}

/// What both listeners share.
struct Broker {
    rules: Mutex<Arc<AccessRules>>,
    /// The further names in the serving certificate.
    aliases: Vec<String>,
    authority: Arc<ca::Authority>,
    signer: keys::Signer,
    ledger: ledger::Ledger,
    tickets: enrolment::Tickets,
    connections: connections::Connections,
    sessions: mcp::McpSessions,
    ready_tools: Arc<supervisor::ReadyTools>,
    workers: workers::Workers,
    mail: mail::Mail,
    audit: audit::Log,
}

impl Broker {
    fn rules(&self) -> Arc<AccessRules> {
        lock(&self.rules).clone()
    }
}

/// Every critical section here leaves its data whole, so a panic elsewhere need not spread.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
