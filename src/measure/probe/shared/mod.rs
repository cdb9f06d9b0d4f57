//! The types that both the runner on the host and its helper in the guest use.

mod canary;
mod messages;

pub use canary::{Canary, DNS_ANSWER, Nonce};
pub use messages::*;
