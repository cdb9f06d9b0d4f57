//! The options of the verbs that inspect the host.

use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum HostFact {
    /// The guest runs under a hardware hypervisor.
    Hypervisor,
    /// The broker is running with `llm_auth: api-key`, so it holds the model's credential.
    ApiKeyMode,
    /// The backend's global settings do not forward the guest's ports to the host.
    NoPortForwarding,
    /// The VM exists but is not running, and the broker's ports are closed.
    Stopped,
    /// The VM, the state directory and the broker are gone.
    Destroyed,
}
