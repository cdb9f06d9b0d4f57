//! The broker: a host process that holds the keys, and checks each request that an agent sends to a
//! tool or, in `api-key` mode, to the model API.
//!
//! A request arrives in `listen`, is checked in `auth`, is forwarded by `proxy`, and is recorded in
//! `audit`. `serve` starts the process, and `client` is how other commands talk to the process.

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
pub use tools::shim::run as run_tool_shim;
use tools::supervisor;
pub use workers::Dispatch;

/// The state that the jail port and the admin port share.
struct Broker {
    rules: Mutex<Arc<AccessRules>>,
    /// Extra names and addresses for the broker's server certificate.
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

/// Locks a mutex, and ignores poisoning. Every critical section in the broker leaves its data
/// consistent, so a panic in one request need not fail the others.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
