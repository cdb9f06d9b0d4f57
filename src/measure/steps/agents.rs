//! The step that starts an agent, as `lever up` and `lever worker start` do.

use anyhow::Result;

use crate::host::agents::Past;
use crate::measure::finding::compared;
use crate::measure::scenario::Start;
use crate::measure::stage::Stage;
use crate::protocol::agents::WorkerOrder;
use crate::results::Evidence;
use crate::util::process::interrupted;

pub fn start(stage: &mut Stage, start: &Start) -> Result<Vec<Evidence>> {
    expect_agents(stage)?;
    let mut evidence = Vec::new();
    for agent in start.agents.iter() {
        let started = match &**agent {
            "manager" => stage.jail.start_manager(Past::Keep).map(drop),
            worker => stage
                .jail
                .order_worker(worker, WorkerOrder::Start(None))
                .map(drop),
        };
        let expected = start
            .error
            .as_ref()
            .map_or("started".to_owned(), |text| format!("an error: {text}"));
        let observed = match (started, &start.error) {
            (Err(error), Some(text)) if format!("{error:#}").contains(text) && !interrupted() => {
                expected.clone()
            }
            (started, _) => started.map(|()| "started".to_owned())?,
        };
        evidence.push(compared(format!("start the {agent}"), expected, observed));
    }
    Ok(evidence)
}

/// Call it before anything that may start an agent.
pub fn expect_agents(stage: &mut Stage) -> Result<()> {
    stage.lab()?;
    stage.require_broker()?;
    stage.wear.agents = true;
    stage.guest()?.need_image()
}
