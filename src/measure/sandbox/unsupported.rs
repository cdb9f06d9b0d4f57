//! Stands in for `mod.rs` on hosts that cannot run the probe program as its own control.

mod options;

use anyhow::Result;

pub use self::options::Options;
use super::scenario::Scenario;
use crate::results::Run;
use crate::util::exit::BadInput;

pub fn measure(_: &Options, _all: &[Scenario], _chosen: &[&Scenario]) -> Result<Run> {
    let message = "`lever measure` needs a Linux host; run it in a Linux VM that has the sandbox";
    Err(BadInput::new(message).into())
}
