//! A prober, which runs the tasks of one source, as the user and in the namespaces of its process.

use std::collections::HashMap;
use std::net::ToSocketAddrs;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde_json::{Value, json};
use socket2::Socket;

use super::{attempt, https, raw, search};
use crate::measure::probe::shared::{Attempt, Canary, ProbeOutcome, Task};
use crate::policy::Protocol;
use crate::util::process::Cmd;

const REPEAT_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Prober {
    pub canary: Canary,
    connections: HashMap<String, Socket>,
    /// A thread for each repeated probe. Dropping the sender stops the thread, which then returns
    /// how many times it sent the probe.
    repeating: Vec<(mpsc::Sender<()>, JoinHandle<u64>)>,
}

enum Sending<'scope, T> {
    Done(T),
    OnThread(ScopedJoinHandle<'scope, T>),
}

impl Prober {
    pub fn run(&mut self, task: Task) -> Result<Value> {
        Ok(match task {
            Task::Shell {
                script,
                env,
                seconds,
            } => {
                let mut shell = Cmd::system("/bin/sh").args(["-ec", &script]);
                let inherited = ["HOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"].into_iter();
                let inherited =
                    inherited.filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?)));
                for (name, value) in inherited.chain(env) {
                    shell = shell.env(&name, value);
                }
                json!(shell.output(Duration::from_secs(seconds))?)
            }
            Task::Attempts(attempts) => json!(self.send_all(&attempts)?),
            Task::LookUp(names) => {
                let first = |name: String| Some((name, 0).to_socket_addrs().ok()?.next()?.ip());
                json!(Vec::from_iter(names.into_iter().map(first)))
            }
            Task::Frames(frames) => json!(raw::send_frames(&frames)?),
            Task::Repeat(attempts) => {
                self.repeating.extend(attempts.into_iter().map(repeat));
                Value::Null
            }
            Task::StopRepeating => {
                // Drop all of the senders before joining any thread.
                let threads: Vec<_> = self
                    .repeating
                    .drain(..)
                    .map(|(_stop, thread)| thread)
                    .collect();
                json!(
                    threads
                        .into_iter()
                        .map(|thread| thread.join().unwrap_or(0))
                        .collect::<Vec<_>>()
                )
            }
            Task::CloseConnections => {
                self.connections.clear();
                Value::Null
            }
            Task::Listen(address, protocol) => json!(self.canary.listen(address, protocol)?),
            Task::Seen(nonces) => {
                json!(
                    nonces
                        .iter()
                        .filter(|nonce| self.canary.has_seen(nonce))
                        .collect::<Vec<_>>()
                )
            }
            Task::FindReadable(patterns) => json!(search::find_readable(&patterns)?),
            Task::Https(request) => json!(crate::util::block_on(https::send(request))?),
        })
    }

    /// Each TCP probe gets a thread, so that their timeouts overlap. A datagram does not wait, so
    /// this thread sends it.
    fn send_all(&mut self, attempts: &[Attempt]) -> Result<Vec<ProbeOutcome>> {
        thread::scope(|scope| {
            let mut running = Vec::new();
            for attempt in attempts {
                let mut kept = attempt
                    .connection
                    .as_ref()
                    .and_then(|name| self.connections.remove(name));
                let mut send = move || {
                    let outcome = attempt::send(attempt, &mut kept);
                    (outcome, attempt.connection.clone().zip(kept.take()))
                };
                running.push(match attempt.to.protocol {
                    Protocol::Tcp => Sending::OnThread(scope.spawn(send)),
                    Protocol::Udp | Protocol::Icmp => Sending::Done(send()),
                });
            }
            let mut outcomes = Vec::new();
            for sending in running {
                let (outcome, kept) = match sending {
                    Sending::Done(sent) => sent,
                    Sending::OnThread(thread) => {
                        thread.join().map_err(|_| anyhow!("a probe panicked"))?
                    }
                };
                self.connections.extend(kept);
                outcomes.push(outcome);
            }
            Ok(outcomes)
        })
    }
}

/// Starts a thread that repeats the probe. If one send fails, the thread returns a count of zero.
/// The step is then inconclusive, because a leak could have gone unseen while nothing was sent.
fn repeat(attempt: Attempt) -> (mpsc::Sender<()>, JoinHandle<u64>) {
    let (stop, stopped) = mpsc::channel();
    let thread = thread::spawn(move || {
        let mut times_sent = 0;
        let mut socket = None;
        loop {
            // TCP makes a new connection each time. A datagram socket is reused.
            socket.take_if(|_| attempt.to.protocol == Protocol::Tcp);
            if matches!(
                attempt::send(&attempt, &mut socket),
                ProbeOutcome::NotSent(_)
            ) {
                return 0;
            }
            times_sent += 1;
            if stopped.recv_timeout(REPEAT_INTERVAL) != Err(RecvTimeoutError::Timeout) {
                return times_sent;
            }
        }
    });
    (stop, thread)
}
