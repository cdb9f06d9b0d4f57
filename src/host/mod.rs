//! Trusted code. It runs on the host, as the user.

pub mod agents;
pub mod backend;
pub mod broker;
pub mod dirs;
pub mod instance;
pub mod network;
pub mod programs;
pub mod tool_db;
pub mod tree;
