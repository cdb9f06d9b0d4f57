//! The limits of size, number and time. docs/broker.md states them too.

use std::time::Duration;

/// The body of any route but `/mcp` and `/llm`.
pub const SMALL_BODY: usize = 16 << 10;
pub const MCP_BODY: usize = 4 << 20;
/// The MCP request bodies that one agent may have in memory at once.
pub const AGENT_BODY_BUDGET: usize = 16 << 20;
/// A reply that has to be read whole: a tool's listing, or an error from the model API.
pub const BUFFERED_REPLY: usize = 4 << 20;
/// A request's line and headers.
pub const HEAD: usize = 32 << 10;
/// The same with no certificate, since anyone can fill every such place. hyper takes no less.
pub const ANONYMOUS_HEAD: usize = 8 << 10;

/// Connections that are in their handshake, or have no certificate.
pub const ANONYMOUS_CONNECTIONS: usize = 512;
pub const AGENT_CONNECTIONS: usize = 128;

pub const HANDSHAKE: Duration = Duration::from_secs(10);
pub const ANONYMOUS_LIFE: Duration = Duration::from_secs(30);
/// Between one reply and the end of the next request's headers.
pub const IDLE: Duration = Duration::from_secs(300);
pub const CONNECT: Duration = Duration::from_secs(10);
/// Until a tool or the model API begins its reply. A reply that has begun has no deadline.
pub const REPLY: Duration = Duration::from_secs(15 * 60);
/// For a first-party tool to register and listen.
pub const TOOL_START: Duration = Duration::from_secs(20);
