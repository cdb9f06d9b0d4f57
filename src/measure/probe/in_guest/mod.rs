//! The half of the probe code that runs in the guest, inside `lever-agent`.

mod attempt;
mod decoy;
mod https;
mod prober;
mod raw;
mod search;
mod server;

use std::io::BufRead;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::guest::control::write_reply;

/// Runs the probe server until stdin ends.
pub fn run_server() -> Result<()> {
    let mut server = server::ProbeServer::default();
    serve_lines(|request| server.handle(request))
}

/// Runs a prober until stdin ends.
pub fn run_prober() -> Result<()> {
    let mut prober = prober::Prober::default();
    serve_lines(|task| prober.run(task))
}

/// Reads a JSON request from each line of stdin, and prints a `Result<Value, String>` for each.
fn serve_lines<T: DeserializeOwned>(mut handle: impl FnMut(T) -> Result<Value>) -> Result<()> {
    for line in std::io::stdin().lock().lines() {
        let request = serde_json::from_str(&line?)?;
        write_reply(handle(request))?;
    }
    Ok(())
}
