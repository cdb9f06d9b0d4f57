//! Messages between agents, and from the operator to an agent.

mod mailbox;
mod routes;

pub use routes::{LastReadMarks, Mail, route, send};
