//! Runs the cases of one run in several labs at once.
//!
//! Each lab is a child process, a *job*, because a seal belongs to a whole process. This process
//! stays outside every seal. It hands out the cases, and collects their results.

mod capacity;
mod job;
mod messages;

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::capacity::{default_jobs, lab_cpus};
pub use self::job::serve;
use self::messages::{Failure, Ran, Request, Start, Started};
use super::runner::{Runner, print_progress};
use super::{Acceptance, LabOutput};
use crate::host::programs;
use crate::results::Subject;
use crate::util::exit::BadInput;
use crate::util::process::Session;
use crate::util::progress;

pub const MAX_JOBS: u8 = 16;
/// Each step has its own timeout, so this one expires only if the job itself hangs.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(6 * 3600);

/// The state that the threads share. Each thread talks to one job.
struct Shared<'a, 'r> {
    runner: &'a mut Runner<'r>,
    output: &'a mut LabOutput,
    /// The cases that no job has taken.
    waiting: Vec<usize>,
    finished: usize,
    total: usize,
    /// What the first lab to start ran on. Every other lab must match it.
    subject: Option<Subject>,
    /// The job that first printed each message. Every job prints the same ones while it starts.
    messages: BTreeMap<String, usize>,
    /// The first error of any job.
    error: Option<anyhow::Error>,
}

struct JobClient<'s, 'a, 'r> {
    number: usize,
    session: Session,
    shared: &'s Mutex<Shared<'a, 'r>>,
}

/// After an error in one job, the others finish their current case and take no more.
pub(super) fn run(plan: &Acceptance, runner: &mut Runner, output: &mut LabOutput) -> Result<()> {
    let mut waiting = plan.schedule.cases_to_run(plan.options.self_test);
    let total = waiting.len();
    let first_cases = (0..plan.jobs).map_while(|job| plan.schedule.take_next(&mut waiting, job));
    let first_cases = Vec::from_iter(first_cases);
    let shared = Mutex::new(Shared {
        runner,
        output,
        waiting,
        finished: 0,
        total,
        subject: None,
        messages: BTreeMap::new(),
        error: None,
    });
    let label = format!("Measuring in {} labs", first_cases.len());
    progress::step(&label, || {
        std::thread::scope(|scope| {
            for (number, &first) in first_cases.iter().enumerate() {
                let shared = &shared;
                scope.spawn(move || run_job(plan, number, first, shared));
            }
        });
    });
    lock(&shared).error.take().map_or(Ok(()), Err)
}

fn run_job(plan: &Acceptance, number: usize, first_case: usize, shared: &Mutex<Shared>) {
    let fail = |error| {
        let mut shared = lock(shared);
        shared.waiting.clear();
        shared.error.get_or_insert(error);
    };
    let mut job = match JobClient::spawn(number, shared) {
        Ok(job) => job,
        Err(error) => return fail(error),
    };
    job.run_cases(plan, first_case).unwrap_or_else(fail);
    // The job's cleanup process removes the lab even if this fails, and the results still count.
    if let Err(error) = job.finish()
        && lock(shared).error.is_none()
    {
        progress::warn(format_args!("a lab's logs are lost: {error:#}"));
    }
}

impl<'s, 'a, 'r> JobClient<'s, 'a, 'r> {
    /// The job gets this process's environment, so that its lab is the one that a single job has.
    fn spawn(number: usize, shared: &'s Mutex<Shared<'a, 'r>>) -> Result<Self> {
        let mut command = programs::command(programs::current_exe()?)
            .args(progress::is_verbose().then_some("-v"))
            .args(["lab", "job"]);
        for (name, value) in std::env::vars_os() {
            if let Some(name) = name.to_str().filter(|&name| name != "PATH") {
                command = command.env(name, value);
            }
        }
        Ok(Self {
            number,
            session: Session::start(command)?,
            shared,
        })
    }

    fn run_cases(&mut self, plan: &Acceptance, first_case: usize) -> Result<()> {
        let schedule = plan.schedule;
        let ids = schedule
            .chosen
            .iter()
            .map(|(scenario, posture)| (scenario.id.to_string(), *posture));
        let started = self.ask(&Start {
            options: plan.options.clone(),
            chosen: ids.collect(),
            each_posture: schedule.each_posture,
            posture: schedule.chosen[first_case].1,
        })?;
        lock(self.shared).describe(started)?;

        let mut next = Some(first_case);
        while let Some(index) = next {
            let ran: Ran = self.ask(&Request::Run(index))?;
            let mut shared = lock(self.shared);
            shared.finished += 1;
            for line in ran.progress {
                print_progress(shared.finished, shared.total, &line);
            }
            shared.runner.record(schedule, index, ran.entries);
            next = schedule.take_next(&mut shared.waiting, self.number);
        }
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        let LabOutput { guest_calls, logs } = self.ask(&Request::Finish)?;
        let mut shared = lock(self.shared);
        shared.output.guest_calls += guest_calls;
        for (name, text) in logs {
            *shared.output.logs.entry(name).or_default() += &text;
        }
        Ok(())
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &impl Serialize) -> Result<T> {
        let print = |line| lock(self.shared).print(self.number, line);
        let reply =
            self.session
                .ask_with_log(&serde_json::to_string(request)?, REQUEST_TIMEOUT, print)?;
        let reply: Result<T, Failure> =
            serde_json::from_str(&reply).context("a job's reply cannot be read")?;
        reply.map_err(|failure| {
            if failure.is_bad_input {
                return BadInput::new(failure.message).into();
            }
            anyhow!(failure.message)
        })
    }
}

impl Shared<'_, '_> {
    fn describe(&mut self, started: Started) -> Result<()> {
        let subject = Subject {
            backend_version: self.runner.subject.backend_version.clone(),
            ..started.subject
        };
        let first = self.subject.get_or_insert_with(|| subject.clone());
        ensure!(
            *first == subject,
            "the labs of this run differ, so their results cannot be combined; use `--jobs 1`\n{first:?}\n{subject:?}"
        );
        self.runner.subject = subject;
        Ok(())
    }

    fn print(&mut self, job: usize, line: String) {
        if progress::is_verbose() {
            progress::say(format_args!("job {}: {line}", job + 1));
        } else if *self.messages.entry(line.clone()).or_insert(job) == job {
            progress::say(line);
        }
    }
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().expect("no thread panics with this lock")
}
