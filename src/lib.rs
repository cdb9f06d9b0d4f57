//! Lever jails AI coding agents in a VM, and measures that the jail holds.
//!
//! The product is its three programs. This library only holds their entry points.

// The guest side and the qemu backend are for Linux alone, and so is much of what they use.
#![cfg_attr(not(target_os = "linux"), allow(dead_code, unused_imports))]

mod cli;
mod config;
mod guest;
mod host;
mod measure;
mod policy;
mod protocol;
mod report;
mod results;
mod util;

#[doc(hidden)]
pub use cli::lever_agent::main as agent_main;
#[doc(hidden)]
pub use cli::main as lever_main;
#[doc(hidden)]
pub use host::tool_db::main as tool_db_main;
