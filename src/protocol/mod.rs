//! The messages that cross between the host and the guest, and the HTTP code that both sides use.

pub mod admin;
pub mod agents;
pub mod control;
pub mod copy;
pub mod egress;
pub mod http;
pub mod json;
mod messages;
pub mod mirrors;
pub mod pool;
mod reason;
pub mod relayed;
pub mod rpc;
pub mod token;

pub use messages::*;
pub use reason::{Reason, Refusal, quoted};

crate::util::text::display_as_serialized!(Reason);

/// The tool name and the operation of the tokens that `/llm` accepts.
pub const LLM_TOOL: &str = "llm";
pub const LLM_OP: &str = "generate";

/// The operation name that covers every operation of a tool whose `gate` setting is `coarse`.
pub const ANY_OP: &str = "*";

/// The header that tells a first-party tool which agent is calling.
pub const CALLER_HEADER: &str = "x-lever-caller";

/// The largest body that `/llm` takes, in bytes.
pub const LLM_BODY_LIMIT: usize = 32 << 20;
