//! Guest root's part: the sources and the decoy.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use super::decoy;
use super::decoy::Decoy;
use super::source::Hands;
use crate::measure::probe::shared::{Order, Source, Task};
use crate::util::process::{Cmd, Session};

/// The runner's own deadlines are shorter.
const LIMIT: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Conductor {
    root: Hands,
    sources: BTreeMap<Source, Session>,
    decoy: Option<Decoy>,
}

impl Conductor {
    pub fn obey(&mut self, order: Order) -> Result<Value> {
        match order {
            Order::Start(source, argv) => {
                let (program, args) = argv.split_first().context("no program")?;
                self.sources.insert(
                    source,
                    Session::start(Cmd::system(program).args(args).dir("/".as_ref()))?,
                );
            }
            Order::Decoys(endpoints) => match &mut self.decoy {
                Some(decoy) => decoy.answer_for(&endpoints)?,
                None => self
                    .decoy
                    .insert(Decoy::new(self.root.canary.clone())?)
                    .answer_for(&endpoints)?,
            },
            Order::Tasks(tasks) => return self.side_by_side(tasks),
        }
        Ok(Value::Null)
    }

    fn side_by_side(&mut self, tasks: Vec<(Source, Task)>) -> Result<Value> {
        let attempts = tasks.iter().flat_map(|(_, task)| match task {
            Task::Attempts(attempts) | Task::Repeat(attempts) => &attempts[..],
            _ => &[],
        });
        decoy::check_routes(
            attempts
                .filter(|attempt| attempt.decoy)
                .map(|attempt| attempt.to.address.to_canonical()),
        )?;

        let mut free: BTreeMap<_, _> = self.sources.iter_mut().collect();
        let mut root = Some(&mut self.root);
        std::thread::scope(|scope| {
            let mut running = Vec::new();
            for (source, task) in tasks {
                let absent = || format!("the source `{source}` is not running");
                running.push(if source == Source::Root {
                    let root = root.take().with_context(absent)?;
                    scope.spawn(move || root.perform(task))
                } else {
                    let session = free.remove(&source).with_context(absent)?;
                    scope.spawn(move || {
                        delegate(session, &task)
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

fn delegate(session: &mut Session, task: &Task) -> Result<Value> {
    let answer = session.ask(&serde_json::to_string(task)?, LIMIT)?;
    serde_json::from_str::<Result<Value, String>>(&answer)?.map_err(|error| anyhow!(error))
}
