//! The jail's firewall as pure functions: a policy gives rules, and a listing gives drift.

mod drift;
mod egress;
mod listing;
mod nft;
mod posture;

mod redirect;
mod rule;

pub use drift::{Drift, DriftKind, diff, drift};
pub use egress::{Aliases, Endpoint, Policy, guard};
pub use listing::{LISTING_SCRIPT, Listing};
pub use nft::Ruleset;
pub use posture::Posture;
pub use redirect::{REMOVAL_SCRIPT, removal_input};
pub use rule::{CHAIN, Family, Protocol, Rule, Target, restore_text};

#[cfg(all(test, target_os = "linux"))]
mod kernel_tests;
#[cfg(test)]
mod tests;
