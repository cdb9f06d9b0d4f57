//! Runs the first-party tools, which are the tools that the broker starts itself.

mod registration;
pub mod shim;
pub mod supervisor;
