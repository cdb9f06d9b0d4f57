//! Code that runs in the VM, as `lever-agent`. The host trusts nothing that it reports.
//!
//! The provisioning scripts are in `setup/`. The host embeds them and sends them to the guest.

pub mod container;
#[cfg(target_os = "linux")]
pub mod control;
pub mod copy;
#[cfg(target_os = "linux")]
pub mod resolver;
