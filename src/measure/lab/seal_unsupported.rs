//! Stands in for `seal.rs` on hosts that have no network namespaces.

use anyhow::{Result, bail};

pub fn test_in_child() -> Result<()> {
    bail!("only Linux has network namespaces")
}

pub fn enter() -> Result<()> {
    test_in_child()
}

pub fn is_sealed() -> bool {
    false
}
