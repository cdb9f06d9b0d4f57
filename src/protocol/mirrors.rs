//! The package indexes that the host's own clients use, so that an agent's clients can use them too.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The name of the file among a container's start input.
pub const FILE: &str = "mirrors.json";

/// No URL here has a user or a password.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mirrors {
    /// For the clients that take their index from the environment.
    pub variables: BTreeMap<String, String>,
    /// The registry that replaces Cargo's own.
    pub cargo_registry: Option<String>,
    /// Maps `debian` and `debian-security` to the URL of that archive.
    pub debian: BTreeMap<String, String>,
}
