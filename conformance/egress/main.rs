//! Tests egress by host name with no VM: the proxy as a process, the presets, and `lever egress`.
//!
//! A test that opens a socket runs in its own sealed network namespace.
#![cfg(target_os = "linux")]

mod commands;
#[allow(dead_code, reason = "other tests use the rest")]
#[path = "../network/support/namespace.rs"]
mod namespace;
mod presets;
mod proxy;
#[path = "../broker/support/seal.rs"]
mod seal;
mod support;
