//! The jail's network, as the host manages it: the guest's firewall and its name servers.

pub mod addresses;
pub mod firewall;
pub mod macos_privacy;
mod name_servers;
