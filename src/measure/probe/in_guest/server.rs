//! The probe server, which runs as guest root, owns the decoy, and passes tasks to the probers.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use super::decoy;
use super::decoy::Decoy;
use super::prober::Prober;
use crate::guest::control::answer_as_root;
use crate::measure::probe::shared::{ServerRequest, Source, Task};
use crate::protocol::control::parse_reply;
use crate::util::process::{Cmd, Session};

/// Only a backstop, because the runner's own timeouts are shorter.
const TIMEOUT: Duration = Duration::from_secs(3600);
/// Longer than a search may take, and shorter than the runner waits for a reply.
const ONCE_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct ProbeServer {
    /// The prober of the source `root`, which runs in this process.
    root: Prober,
    /// The probers of all other sources, which are child processes.
    probers: BTreeMap<Source, Session>,
    decoy: Option<Decoy>,
}

impl ProbeServer {
    pub fn handle(&mut self, request: ServerRequest) -> Result<Value> {
        match request {
            ServerRequest::Start(source, argv) => {
                let (program, args) = argv.split_first().context("no program")?;
                self.probers.insert(
                    source,
                    Session::start(Cmd::system(program).args(args).dir("/".as_ref()))?,
                );
            }
            ServerRequest::Decoys(endpoints) => match &mut self.decoy {
                Some(decoy) => decoy.listen_on(&endpoints)?,
                None => self
                    .decoy
                    .insert(Decoy::new(self.root.canary.clone())?)
                    .listen_on(&endpoints)?,
            },
            ServerRequest::RemoveDecoys(addresses) => {
                decoy::remove_routes(self.decoy.as_mut(), &addresses)?;
            }
            ServerRequest::Once(argv, task) => {
                let (program, args) = argv.split_first().context("no program")?;
                let prober = Cmd::system(program).args(args).dir("/".as_ref());
                let line = serde_json::to_string(&task)? + "\n";
                return parse_reply(prober.input(line.as_str()).run(ONCE_TIMEOUT)?.trim_end());
            }
            ServerRequest::Root(request) => return answer_as_root(request),
            ServerRequest::Tasks(tasks) => return self.run_concurrently(tasks),
        }
        Ok(Value::Null)
    }

    fn run_concurrently(&mut self, tasks: Vec<(Source, Task)>) -> Result<Value> {
        let attempts = tasks.iter().flat_map(|(_, task)| match task {
            Task::Attempts(attempts) | Task::Repeat(attempts) => &attempts[..],
            _ => &[],
        });
        // A probe that is meant for the decoy must never leave the guest.
        decoy::check_routes(
            attempts
                .filter(|attempt| attempt.decoy)
                .map(|attempt| attempt.to.address.to_canonical()),
        )?;

        let mut idle: BTreeMap<_, _> = self.probers.iter_mut().collect();
        let mut root = Some(&mut self.root);
        std::thread::scope(|scope| {
            let mut running = Vec::new();
            for (source, task) in tasks {
                let absent = || format!("the source `{source}` is not running");
                running.push(if source == Source::Root {
                    let root = root.take().with_context(absent)?;
                    scope.spawn(move || root.run(task))
                } else {
                    let session = idle.remove(&source).with_context(absent)?;
                    scope.spawn(move || {
                        ask_prober(session, &task)
                            .with_context(|| format!("in the source `{source}`"))
                    })
                });
            }
            running
                .into_iter()
                .map(|task| task.join().map_err(|_| anyhow!("a task panicked"))?)
                .collect()
        })
    }
}

fn ask_prober(session: &mut Session, task: &Task) -> Result<Value> {
    let answer = session.ask(&serde_json::to_string(task)?, TIMEOUT)?;
    parse_reply(&answer)
}
