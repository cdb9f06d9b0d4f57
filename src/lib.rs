//! Lever jails AI coding agents in a VM, and measures that the jail holds.
//!
//! The product is its three programs. This library only holds their entry points.

// The guest side and the qemu backend are for Linux alone, and so is much of what they use.
#![cfg_attr(not(target_os = "linux"), allow(dead_code, unused_imports))]

mod address_kind;
mod agent;
mod apparmor;
mod backend;
mod broker;
mod ci_log;
mod cli;
mod config;
mod doctor;
mod egress;
mod exit;
mod guest;
mod jail;
mod local_network;
mod packages;
mod probing;
mod process;
mod programs;
mod progress;
mod redact;
mod report;
mod results;
mod runner;
mod scenario;
mod store;
mod text;
mod tool_db;
mod tree;
mod wire;
mod yaml;

#[doc(hidden)]
pub use agent::main as agent_main;
#[doc(hidden)]
pub use cli::main as lever_main;
#[doc(hidden)]
pub use tool_db::main as tool_db_main;
