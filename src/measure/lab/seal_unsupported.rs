//! Stands in for `seal.rs` on hosts that have no network namespaces.

use anyhow::{Result, bail};

pub fn test_in_child() -> Result<()> {
    bail!("only Linux has network namespaces")
}

pub fn enter() -> Result<()> {
    test_in_child()
}

pub(super) fn run_ip(_commands: &str) -> anyhow::Result<()> {
    anyhow::bail!("there is no seal on this system")
}

pub fn is_sealed() -> bool {
    false
}
