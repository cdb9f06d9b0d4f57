//! The broker's two listeners: the jail port for agents, and the admin port for the host.

pub mod admin;
pub mod connections;
pub mod jail;
mod jail_routes;
pub mod request;
