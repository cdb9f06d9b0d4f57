//! The jail's network, as the host manages it: the guest's firewall, and the host's firewall.

pub mod addresses;
pub mod firewall;
pub mod host_firewall;
pub mod macos_privacy;
pub mod messages;
#[cfg(target_os = "linux")]
pub mod process;
