//! The broker's limits on size, count and time. Keep the table in docs/broker.md in step.

use std::time::Duration;

/// The size of a request body, on every route except `/mcp` and `/llm`.
pub const SMALL_BODY: usize = 16 << 10;
pub const MCP_BODY: usize = 4 << 20;
/// The total size of the MCP request bodies that one agent may have in memory at once.
pub const AGENT_BODY_BUDGET: usize = 16 << 20;
/// The size of a reply that the broker must buffer: a tool's listing, or an error from the model
/// API.
pub const BUFFERED_REPLY: usize = 4 << 20;
/// The size of a request's line and headers.
pub const HEAD: usize = 32 << 10;
/// Like [`HEAD`], for a client without a certificate. The limit is lower because anyone can fill
/// all of those connections. hyper accepts no smaller value.
pub const ANONYMOUS_HEAD: usize = 8 << 10;

/// The number of connections that are still in the TLS handshake.
pub const HANDSHAKES: usize = 512;
/// The number of connections that finished the handshake with no client certificate. Anyone can
/// make each of them hold about 60 KiB, and an agent needs only one, to enrol.
pub const ANONYMOUS_CONNECTIONS: usize = 128;
pub const AGENT_CONNECTIONS: usize = 128;

pub const HANDSHAKE: Duration = Duration::from_secs(10);
/// The time that a connection without a client certificate may stay open.
pub const ANONYMOUS_LIFE: Duration = Duration::from_secs(30);
/// The time from the end of one reply to the end of the next request's headers.
pub const IDLE: Duration = Duration::from_secs(300);
pub const CONNECT: Duration = Duration::from_secs(10);
/// The time that a tool or the model API may take to begin its reply. There is no timeout after the
/// reply has begun.
pub const REPLY: Duration = Duration::from_secs(15 * 60);
/// The time that a first-party tool may take to register and listen.
pub const TOOL_START: Duration = Duration::from_secs(20);
