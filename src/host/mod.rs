//! Trusted code. It runs on the host, as the user.

pub mod agents;
pub mod backend;
pub mod broker;
#[cfg(target_os = "linux")]
pub mod confinement;
pub mod copy;
pub mod dirs;
pub mod instance;
pub mod jails;
pub mod network;
pub mod programs;
pub mod tool_db;
pub mod tree;
