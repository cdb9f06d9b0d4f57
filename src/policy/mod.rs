//! The jail's firewall, as pure functions. Nothing here does I/O.
//!
//! A [`Policy`] says what a jail may reach, and renders that as iptables rules. [`drift`] compares
//! a policy with a [`Listing`] of the rules that a guest really has.

mod address_class;
mod drift;
mod egress;
pub mod guest_tables;
mod listing;
pub mod names;
mod nft;
mod posture;
mod redirect;
mod rule;

pub use address_class::AddressClass;
pub use drift::{Drift, DriftKind, diff, drift};
pub use egress::{Aliases, Endpoint, Policy, boot_guard, is_link_scoped};
pub use listing::{Listing, RawListing};
pub use nft::Ruleset;
pub use posture::Posture;
pub use redirect::RuleHandle;
pub use rule::{CHAIN, Family, Protocol, Rule, RuleAction, restore_text};

#[cfg(all(test, target_os = "linux"))]
mod kernel_tests;
#[cfg(test)]
mod tests;
