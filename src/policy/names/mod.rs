//! Egress by host name: the entries of `allow_hosts` and `deny_hosts`, and what they decide.

mod entry;
mod host;
mod rules;
#[cfg(test)]
mod tests;

pub use entry::{AllowEntry, DenyEntry, HostEntry, Preset, Target};
pub use host::{Destination, Host, HostName, NamePattern};
pub use rules::{Decision, EgressRule, Index, NameRules, Opening};

pub const HTTP_PORT: u16 = 80;
pub const HTTPS_PORT: u16 = 443;

/// Stores a type as the text that its `Display` and `FromStr` agree on.
macro_rules! serialize_as_text {
    ($($name:ty),+) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )+};
}
serialize_as_text!(
    AllowEntry,
    DenyEntry,
    HostEntry,
    HostName,
    NamePattern,
    Preset
);
