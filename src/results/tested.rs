//! What a run tested: the host, the hashes of its inputs, and the user's own scenarios.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Guarantee;

/// What identifies one run to a reader who did not make it. Runs are never matched by these fields.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Tested {
    /// The host's name.
    pub host: Option<String>,
    /// The `name` in the config that the run was given.
    pub instance: Option<String>,
    /// The hash of that config's text. Null if a lab was given no config.
    pub config_sha256: Option<String>,
    /// The hash of the guest's disk image. Null if it is unknown.
    pub image_sha256: Option<String>,
    /// The hash of the `lever` program.
    pub lever_sha256: Option<String>,
    /// One hash of all the scenarios that the run could choose from, with the user's own.
    pub scenarios_sha256: Option<String>,
    /// The scenarios that `--scenarios` added, whether or not they ran.
    pub own_scenarios: Vec<OwnScenario>,
    /// The entries of that config's `allow_hosts` that may reach the user's own network.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub private_hosts: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct OwnScenario {
    pub id: String,
    pub title: String,
    pub guarantee: Guarantee,
}
