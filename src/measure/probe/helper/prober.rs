//! Carrying out tasks, with whatever user and namespaces this process was given.

use std::collections::HashMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow};
use rustls::AlertDescription;
use serde_json::{Value, json};
use socket2::Socket;

use super::attempt;
use crate::guest::container::client::{Client, ClientError};
use crate::guest::container::identity::Identity;
use crate::measure::probe::shared::{Attempt, Canary, HttpOutcome, Https, Outcome, Task};
use crate::util::process::Cmd;

const REPEAT_EVERY: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Hands {
    pub canary: Canary,
    connections: HashMap<String, Socket>,
    /// Dropping the sender stops the thread, which returns how often it ran.
    repeating: Vec<(mpsc::Sender<()>, JoinHandle<u64>)>,
}

impl Hands {
    pub fn perform(&mut self, task: Task) -> Result<Value> {
        Ok(match task {
            Task::Shell {
                script,
                env,
                seconds,
            } => {
                let shell = Cmd::system("/bin/sh").args(["-ec", &script]);
                let shell =
                    shell.pass_env(&["HOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"]);
                let shell = env
                    .iter()
                    .fold(shell, |shell, (name, value)| shell.env(name, value));
                json!(shell.output(Duration::from_secs(seconds))?)
            }
            Task::Attempts(attempts) => json!(self.attempt_all(&attempts)?),
            Task::Repeat(attempts) => {
                self.repeating.extend(attempts.into_iter().map(repeat));
                Value::Null
            }
            Task::StopRepeating => {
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
            Task::HangUp => {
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
            Task::Https(request) => json!(crate::util::block_on(https(request))?),
        })
    }

    /// Connections wait side by side. A datagram has nothing to wait for.
    fn attempt_all(&mut self, attempts: &[Attempt]) -> Result<Vec<Outcome>> {
        thread::scope(|scope| {
            let mut running = Vec::new();
            for attempt in attempts {
                let mut kept = attempt
                    .connection
                    .as_ref()
                    .and_then(|name| self.connections.remove(name));
                let mut make = move || {
                    let outcome = attempt::make(attempt, &mut kept);
                    (outcome, attempt.connection.clone().zip(kept.take()))
                };
                let waits = attempt.to.protocol == crate::policy::Protocol::Tcp;
                running.push(if waits {
                    Err(scope.spawn(make))
                } else {
                    Ok(make())
                });
            }
            let mut outcomes = Vec::new();
            for one in running {
                let (outcome, kept) = one
                    .or_else(|thread| thread.join())
                    .map_err(|_| anyhow!("a probe panicked"))?;
                self.connections.extend(kept);
                outcomes.push(outcome);
            }
            Ok(outcomes)
        })
    }
}

/// An attempt that cannot be made ends the count at zero, so that a gap never passes for silence.
fn repeat(attempt: Attempt) -> (mpsc::Sender<()>, JoinHandle<u64>) {
    let (stop, stopped) = mpsc::channel();
    let thread = thread::spawn(move || {
        let (mut made, mut socket) = (0, None);
        loop {
            socket.take_if(|_| attempt.to.protocol == crate::policy::Protocol::Tcp);
            if matches!(attempt::make(&attempt, &mut socket), Outcome::Broken(_)) {
                return 0;
            }
            made += 1;
            if stopped.recv_timeout(REPEAT_EVERY) != Err(RecvTimeoutError::Timeout) {
                return made;
            }
        }
    });
    (stop, thread)
}

async fn https(request: Https) -> Result<HttpOutcome> {
    let identity = request.identity.map(|(cert, key)| Identity { cert, key });
    let client = Client::new(&request.url, &request.ca, identity.as_ref())?;
    let headers: Vec<_> = request
        .headers
        .iter()
        .map(|(name, value)| (name.as_str(), value.as_str()))
        .collect();
    Ok(
        match client
            .send(&request.method, &request.path, &headers, request.body)
            .await
        {
            Ok(reply) => {
                let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
                let headers = reply
                    .headers
                    .iter()
                    .map(|(name, value)| (name.to_string(), text(value.as_bytes())));
                HttpOutcome::Reply {
                    status: reply.status,
                    headers: headers.collect(),
                    body: text(&reply.body),
                }
            }
            Err(ClientError::Tls(rustls::Error::AlertReceived(alert)))
                if is_about_a_certificate(alert) =>
            {
                HttpOutcome::CertificateRefused(format!("{alert:?}"))
            }
            Err(ClientError::Tls(error @ rustls::Error::InvalidCertificate(_))) => {
                HttpOutcome::ServerNotTrusted(error.to_string())
            }
            Err(error) => HttpOutcome::Unreachable(error.to_string()),
        },
    )
}

/// A bad signature on a certificate is reported as `DecryptError`.
fn is_about_a_certificate(alert: AlertDescription) -> bool {
    use AlertDescription::*;
    matches!(
        alert,
        BadCertificate
            | UnsupportedCertificate
            | CertificateRevoked
            | CertificateExpired
            | CertificateUnknown
            | CertificateRequired
            | UnknownCA
            | DecryptError
    )
}
