//! Tests the network process, `lever serve-network`, with no VM.
//!
//! Each test runs in its own sealed network namespace, which plays the host. A second namespace
//! plays everything beyond the host. The guest is either a third namespace with a TAP device, so
//! that the real kernel is the peer, or frames that the test builds itself.
#![cfg(target_os = "linux")]

mod datagrams;
mod decisions;
mod dns;
mod hostile;
mod lifecycle;
mod link_services;
mod load;
mod rule_changes;
#[path = "../broker/support/seal.rs"]
mod seal;
mod support;
mod tcp;
