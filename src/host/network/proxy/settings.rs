//! The files through which Lever gives rules to the egress proxy, and learns that they are in force.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::policy::names::{DenyEntry, NameRules, Opening};
use crate::util::{crypto, files};

pub const FILE: &str = "egress-proxy.json";
/// The proxy writes the digest of its settings here, once it has cut what they forbid.
pub const IN_FORCE_FILE: &str = "egress-proxy.in-force";

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub version: u32,
    /// The proxy's port on the host's 127.0.0.1.
    pub port: u16,
    /// Identifies the `lever` that started the proxy.
    pub build: String,
    pub rules: ProxyRules,
    /// `HTTPS_PROXY` and its like, as the last bring-up had them.
    pub variables: BTreeMap<String, String>,
}

/// The part of the settings that comes from the config.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProxyRules {
    pub openings: Vec<Opening>,
    pub denials: Vec<DenyEntry>,
    /// The ports of the broker's admin side and of the tools.
    pub closed_ports: Vec<u16>,
}

impl Settings {
    pub fn read(state: &Path) -> Result<Option<Self>> {
        files::read_versioned(&state.join(FILE), 1)
    }

    pub fn write(&self, state: &Path) -> Result<()> {
        files::write_synced(&state.join(FILE), &serde_json::to_vec(self)?)
    }

    pub fn digest(&self) -> String {
        crypto::digest(&serde_json::to_vec(self).expect("the keys are strings"))
    }

    pub fn is_in_force(&self, state: &Path) -> bool {
        std::fs::read_to_string(state.join(IN_FORCE_FILE)).is_ok_and(|own| own == self.digest())
    }
}

impl ProxyRules {
    pub fn compile(&self) -> NameRules {
        NameRules::new(&self.openings, &self.denials, &self.closed_ports)
    }
}
