//! The `lever` command against real VMs. Each is started in a sealed network namespace.
#![cfg(target_os = "linux")]

mod acceptance;
mod agents;
mod cache;
mod endings;
mod instance;
mod orbstack;
#[path = "../broker/support/seal.rs"]
mod seal;
mod support;
