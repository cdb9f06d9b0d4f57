//! What the runner and its helper in the guest share: canaries, nonces and their messages.

mod canary;
mod messages;

pub use canary::{Canary, Nonce};
pub use messages::*;
