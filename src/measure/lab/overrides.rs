//! Gives a running lab another config than the usual one.

use anyhow::Result;
use serde_json::{Map, Value};

use super::Lab;

impl Lab {
    /// Replaces these top-level keys of the lab's config, and brings the jail up again.
    pub fn apply_overrides(&mut self, overrides: Map<String, Value>) -> Result<()> {
        self.project.overrides = overrides;
        self.apply(self.settings()).map(drop)
    }
}
