//! Tests `lever measure` on real sandboxes, which bubblewrap makes. Each test's sealed network
//! namespace plays the real host.
#![cfg(target_os = "linux")]

mod guard;
mod reports;
#[path = "../broker/support/seal.rs"]
mod seal;
mod support;
mod verdicts;
