//! What `lever measure` was asked to do.

use std::time::Duration;

use crate::measure::scenario::Name;

#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub struct Options {
    pub name: Name,
    /// The words that run a command in the sandbox. With none, there is no sandbox.
    pub prefix: Vec<String>,
    /// The sandbox's version, if the user gave it.
    pub version: Option<String>,
    pub timeout: Duration,
    pub wants_seal: bool,
    /// The command line up to its `--`, without the flags that select scenarios.
    pub command: String,
}
