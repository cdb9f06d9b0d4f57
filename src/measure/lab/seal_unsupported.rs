//! Stands in for `seal.rs` on hosts that have no network namespaces.

use anyhow::{Result, bail};

pub fn try_out() -> Result<()> {
    bail!("only Linux has network namespaces")
}

pub fn enter() -> Result<()> {
    try_out()
}

pub fn is_sealed() -> bool {
    false
}
