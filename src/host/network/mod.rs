//! The jail's network, as the host manages it: the two firewalls, and egress by host name.

pub mod addresses;
pub mod egress_log;
pub mod firewall;
pub mod host_firewall;
pub mod http_client;
pub mod macos_privacy;
pub mod messages;
pub mod named_egress;
pub mod presets;
#[cfg(target_os = "linux")]
pub mod process;
pub mod proxy;
pub mod proxy_process;
