//! Messages between agents, and from the operator to an agent.

mod inbox;
mod mailbox;
mod routes;

pub use inbox::{LastReadMarks, Mail};
pub use routes::{list_for_operator, route, send};
