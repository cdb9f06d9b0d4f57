//! Tests the `lever` command against real VMs. Each VM starts in a sealed network namespace.
#![cfg(target_os = "linux")]

mod acceptance;
mod agents;
mod cache;
mod daily;
mod endings;
mod instance;
mod network;
mod orbstack;
mod policy;
mod run;
mod runner;
#[path = "../broker/support/seal.rs"]
mod seal;
mod share;
mod support;
mod upgrade;
mod verify;
