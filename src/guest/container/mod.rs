//! What runs in an agent's container: its first process, the gateway, and the broker's clients.

#[cfg(target_os = "linux")]
pub mod boot;
pub mod capability;
pub mod client;
pub mod enrol;
pub mod gateway;
pub mod identity;
pub mod manager;
