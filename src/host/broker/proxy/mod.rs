//! Forwards permitted requests to tools and to the model API, and filters their replies.

mod gunzip;
mod listing;
pub mod llm;
pub mod mcp;
mod redact;
mod sse;
pub mod upstream;
pub mod usage;
