//! What the broker, the agent and the tools say to each other.

pub mod admin;
pub mod agents;
pub mod control;
pub mod http;
pub mod json;
mod messages;
pub mod pool;
mod reason;
pub mod relayed;
pub mod rpc;
pub mod token;

pub use messages::*;
pub use reason::{Reason, Refusal, quoted};

crate::util::text::display_as_serialized!(Reason);

/// The pseudo-tool whose tokens open `/llm`, and its one operation.
pub const LLM_TOOL: &str = "llm";
pub const LLM_OP: &str = "generate";

/// The operation that covers the whole of a coarse tool.
pub const ANY_OP: &str = "*";

/// Tells a first-party tool who is calling.
pub const CALLER_HEADER: &str = "x-lever-caller";

/// The largest body that `/llm` takes, in bytes.
pub const LLM_BODY_LIMIT: usize = 32 << 20;
