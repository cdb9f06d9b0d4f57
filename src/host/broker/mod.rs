//! The host-side broker: it holds the keys, and judges every request that leaves the jail.

mod admin;
pub mod audit;
mod ca;
mod client;
mod enrolment;
mod gate;
mod gunzip;
mod jail;
pub mod keeper;
mod keys;
mod ledger;
mod limits;
mod links;
mod listing;
mod llm;
mod mail;
mod mailbox;
mod mcp;
mod operator;
mod policy;
pub mod process;
mod proxy;
mod redact;
mod request;
mod serve;
mod sse;
mod supervisor;
mod upkeep;
mod upstream;
mod workers;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use client::Admin;
pub use operator::{bump_epoch, revoke};
pub use policy::config_hash;
pub use serve::serve;
pub use workers::Dispatch;

pub use self::ledger::LEDGER_FILE;

/// What both listeners share.
struct Broker {
    policy: Mutex<Arc<policy::Policy>>,
    /// The further names in the serving certificate.
    aliases: Vec<String>,
    authority: Arc<ca::Authority>,
    signer: keys::Signer,
    ledger: ledger::Ledger,
    tickets: enrolment::Tickets,
    links: links::Links,
    sessions: mcp::Sessions,
    serving: Arc<supervisor::Serving>,
    workers: workers::Workers,
    mail: mail::Mail,
    audit: audit::Log,
}

impl Broker {
    fn policy(&self) -> Arc<policy::Policy> {
        lock(&self.policy).clone()
    }
}

/// Every critical section here leaves its data whole, so a panic elsewhere need not spread.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
