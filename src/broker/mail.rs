//! `/msg/...`: a mailbox for each agent, kept in the state directory.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::{Request, Response};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::{Mutex, watch};

use super::Broker;
use super::audit::Entry;
use super::gate::Caller;
use super::request::posted;
use crate::wire::agents::{Event, Events, ListRequest, OPERATOR, SendRequest, WaitRequest};
use crate::wire::http::{self, Body};
use crate::wire::{Reason, Refusal};
use crate::{progress, store};

const VERSION: u32 = 1;
/// From one sender, so that no agent can crowd out another.
const UNREAD: usize = 64;
const READ_KEPT: usize = 64;
const WAIT: Duration = Duration::from_secs(600);

pub struct Mail {
    dir: Arc<Mutex<PathBuf>>,
    arrivals: watch::Sender<()>,
}

#[derive(Default, Serialize, Deserialize)]
struct Mailbox {
    version: u32,
    last_id: u64,
    events: Vec<Event>,
}

pub async fn route(
    caller: &Caller<'_>,
    verb: &str,
    request: Request<Incoming>,
    entry: &mut Entry,
) -> Result<Response<Body>, Refusal> {
    let (mail, me) = (&caller.broker.mail, &caller.agent.name);
    let events = match verb {
        "send" => return send(caller.broker, me, posted(request).await?, entry).await,
        "list" => {
            let ListRequest { all, worker } = posted(request).await?;
            let own = worker.is_empty() || worker == *me;
            entry.subject = (!own).then(|| worker.clone());
            if !own && *me != caller.policy.config.manager.agent.name {
                return Err(Reason::NotManager.because("only the manager can see another agent's messages"));
            }
            let owner = if own { me } else { &caller.policy.agent(&worker)?.name };
            mail.with(owner, move |mailbox| Ok(mailbox.list(all, own))).await?
        }
        "wait" => {
            let WaitRequest { after } = posted(request).await?;
            tokio::time::timeout(WAIT, mail.wait(me, after)).await.unwrap_or(Ok(Vec::new()))?
        }
        _ => return Err(Reason::UnknownRoute.because("use /msg/send, list or wait")),
    };
    Ok(http::json(&Events { events }))
}

pub async fn send(
    broker: &Broker,
    from: &str,
    message: SendRequest,
    entry: &mut Entry,
) -> Result<Response<Body>, Refusal> {
    let policy = broker.policy();
    let manager = &policy.config.manager.agent.name;
    let to = match message.to.strip_prefix("agent:").unwrap_or(&message.to) {
        "manager" | "user:manager" => manager,
        name => name,
    };
    entry.subject = Some(to.to_owned());
    let to = &policy.agent(to)?.name;
    broker.ledger.refuse_revoked(to)?;
    let between_workers = from != OPERATOR && from != manager && to != manager && to != from;
    if between_workers && !policy.config.broker.worker_to_worker {
        return Err(Reason::MessagingDisabled.because("workers may not message each other; tell the manager"));
    }
    let from = from.to_owned();
    broker.mail.with(to, move |mailbox| mailbox.add(from, message)).await?;
    Ok(http::json(&json!({"ok": true})))
}

impl Mail {
    pub fn new(state: &Path) -> Self {
        Self { dir: Arc::new(Mutex::new(state.join("mail"))), arrivals: watch::Sender::new(()) }
    }

    async fn wait(&self, agent: &str, after: u64) -> Result<Vec<Event>, Refusal> {
        let mut arrivals = self.arrivals.subscribe();
        loop {
            let mut unread = self.with(agent, |mailbox| Ok(mailbox.list(false, false))).await?;
            unread.retain(|event| event.id > after);
            if !unread.is_empty() || arrivals.changed().await.is_err() {
                return Ok(unread);
            }
        }
    }

    /// A change is on disk before it is reported. `agent` must be a declared name.
    async fn with<T: Send + 'static>(
        &self,
        agent: &str,
        work: impl FnOnce(&mut Mailbox) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let (dir, arrivals) = (self.dir.clone().lock_owned().await, self.arrivals.clone());
        let path = dir.join(format!("{agent}.json"));
        let done = tokio::task::spawn_blocking(move || -> anyhow::Result<_> {
            let mut mailbox = store::read_versioned::<Mailbox>(&path, VERSION.into())?.unwrap_or_default();
            let before = (mailbox.last_id, mailbox.unread().count());
            let outcome = work(&mut mailbox);
            if before != (mailbox.last_id, mailbox.unread().count()) {
                mailbox.version = VERSION;
                store::private_dir(&dir)?;
                store::write_synced(&path, &serde_json::to_vec(&mailbox)?)?;
                arrivals.send_replace(());
            }
            Ok(outcome)
        });
        done.await.map_err(anyhow::Error::from).flatten().unwrap_or_else(|error| {
            progress::warn(format_args!("{error:#}"));
            Err(Reason::Internal.because("the mailbox cannot be used; the broker's log says why"))
        })
    }
}

impl Mailbox {
    fn unread(&self) -> impl Iterator<Item = &Event> {
        self.events.iter().filter(|event| !event.read)
    }

    fn add(&mut self, from: String, SendRequest { body, interrupt, .. }: SendRequest) -> Result<(), Refusal> {
        if self.unread().filter(|event| event.from == from).count() >= UNREAD {
            return Err(Reason::MailboxFull
                .because(format!("{UNREAD} of your messages are unread; wait until they are read")));
        }
        self.last_id += 1;
        let (id, time) = (self.last_id, jiff::Timestamp::now());
        self.events.push(Event { id, time, from, body, interrupt, read: false });
        Ok(())
    }

    fn list(&mut self, all: bool, mark_read: bool) -> Vec<Event> {
        let listed = self.events.iter().filter(|event| all || !event.read).cloned().collect();
        if mark_read {
            self.events.iter_mut().for_each(|event| event.read = true);
            self.events.drain(..self.events.len().saturating_sub(READ_KEPT));
        }
        listed
    }
}
