//! The runner's hands in the guest.

mod attempt;
mod conductor;
mod decoy;
mod source;

use std::io::{BufRead, Write};

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub fn conduct() -> Result<()> {
    let mut conductor = conductor::Conductor::default();
    answer_lines(|order| conductor.obey(order))
}

pub fn source() -> Result<()> {
    let mut hands = source::Hands::default();
    answer_lines(|task| hands.perform(task))
}

/// Each answer is a `Result<Value, String>`. The end of stdin is the end of the program.
fn answer_lines<T: DeserializeOwned>(mut answer: impl FnMut(T) -> Result<Value>) -> Result<()> {
    for line in std::io::stdin().lock().lines() {
        let answered = answer(serde_json::from_str(&line?)?).map_err(|error| format!("{error:#}"));
        std::io::stdout()
            .write_all(format!("{}\n", serde_json::to_string(&answered)?).as_bytes())?;
    }
    Ok(())
}
