//! Tests that run the broker, `lever-agent` and `lever-tool-db` as real processes on loopback.

mod admin;
mod agent;
mod audit;
mod enrolment;
mod limits;
mod llm;
#[cfg(target_os = "linux")]
mod load;
mod mcp;
mod messages;
mod operator;
mod peers;
mod proxy;
#[cfg(target_os = "linux")]
mod sealing;
#[cfg(target_os = "linux")]
mod soak;
mod support;
mod tokens;
mod tools;
