//! One job: a child process with a lab of its own, which runs the cases that it is sent.

use std::io::Write;
use std::sync::mpsc::{self, Receiver};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Serialize;

use super::messages::{Failure, Ran, Request, Start, Started};
use crate::measure::lab::Lab;
use crate::measure::{LabOutput, Schedule, create_lab, scenario, start_lab};
use crate::util::exit::is_bad_input;
use crate::util::process;

/// The body of `lever lab job`.
pub fn serve() -> Result<()> {
    process::catch_interrupts()?;
    let first = std::io::stdin().lines().next().context("no request")??;
    let start: Start = serde_json::from_str(&first)?;
    let scenarios = scenario::load(&start.options.scenario_dirs)?;
    let find = |(id, posture): &(String, _)| {
        let scenario = scenarios.iter().find(|scenario| *scenario.id == **id);
        let scenario =
            scenario.with_context(|| format!("the scenario {id} has gone since the run began"))?;
        Ok((scenario, *posture))
    };
    let chosen: Vec<_> = start.chosen.iter().map(find).collect::<Result<_>>()?;
    let schedule = Schedule {
        chosen: &chosen,
        each_posture: start.each_posture,
    };

    let mut lab = match create_lab(&start.options, start.posture) {
        Ok(lab) => lab,
        Err(error) => return reply::<()>(Err(error)),
    };
    // This starts a thread, so it must come after the seal.
    let requests = read_requests();
    let mut runner = start.options.runner();
    let started = start_lab(&mut lab, schedule, &mut runner);
    let subject = runner.subject.clone();
    reply_from(&lab, started.map(|()| Started { subject }))?;
    while let Ok(Request::Run(index)) = requests.recv() {
        let mut progress = Vec::new();
        let entries = runner.run_one(&mut lab, schedule, index, &mut |line| progress.push(line));
        reply_from(&lab, entries.map(|entries| Ran { entries, progress }))?;
    }
    reply(Ok(LabOutput::of(lab)))
}

/// If stdin ends before [`Request::Finish`], the parent has gone. Then the job interrupts itself, so
/// that its lab is removed at once.
fn read_requests() -> Receiver<Request> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let lines = std::io::stdin().lines();
        for request in lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
            if matches!(request, Request::Finish) || sender.send(request).is_err() {
                return;
            }
        }
        if !process::interrupted() {
            let _ = kill(Pid::this(), Signal::SIGTERM);
        }
    });
    receiver
}

fn reply_from<T: Serialize>(lab: &Lab, result: Result<T>) -> Result<()> {
    reply(result.map_err(|error| lab.redact_error(error)))
}

fn reply<T: Serialize>(result: Result<T>) -> Result<()> {
    let result = result.map_err(|error| Failure {
        message: format!("{error:#}"),
        is_bad_input: is_bad_input(&error),
    });
    Ok(writeln!(
        std::io::stdout(),
        "{}",
        serde_json::to_string(&result)?
    )?)
}
