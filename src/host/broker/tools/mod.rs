//! Runs the first-party tools, which are the tools that the broker starts itself.

pub mod shim;
pub mod supervisor;
