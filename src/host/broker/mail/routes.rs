//! `/msg/...`: who may send and read which messages, and when a message counts as read.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::body::Incoming;
use hyper::{Request, Response};
use serde_json::json;
use tokio::sync::watch;

use super::mailbox::Mailbox;
use crate::host::broker::audit::AuditEntry;
use crate::host::broker::auth::caller::Caller;
use crate::host::broker::listen::request::read_json_body;
use crate::host::broker::{Broker, lock};
use crate::protocol::agents::{
    AckRequest, Event, Events, ListRequest, OPERATOR, SendRequest, WaitRequest,
};
use crate::protocol::http::Body;
use crate::protocol::{Reason, Refusal, http};
use crate::util::progress;

/// From one sender, so that no agent can crowd out another.
const MAX_UNREAD: usize = 64;
const MAX_WAIT: Duration = Duration::from_secs(600);

pub struct Mail {
    dir: PathBuf,
    inboxes: Mutex<HashMap<String, Inbox>>,
}

/// Access to one agent's mailbox, by one task at a time.
#[derive(Clone)]
struct Inbox {
    path: Arc<tokio::sync::Mutex<PathBuf>>,
    arrivals: watch::Sender<()>,
}

/// Messages that were marked read for a reply. They become unread again if this is dropped unconfirmed.
struct ReadMarks {
    inbox: Inbox,
    ids: Vec<u64>,
}

/// The delivery in a connection's latest reply. It stands unless it is undone.
#[derive(Default)]
pub struct LastReadMarks(Mutex<Option<ReadMarks>>);

pub async fn route(
    caller: &Caller<'_>,
    verb: &str,
    request: Request<Incoming>,
    entry: &mut AuditEntry,
    last_marks: &LastReadMarks,
) -> Result<Response<Body>, Refusal> {
    let (mail, me) = (&caller.broker.mail, &caller.agent.name);
    let events = match verb {
        "send" => return send(caller.broker, me, read_json_body(request).await?, entry).await,
        "list" => {
            let ListRequest { all, worker, peek } = read_json_body(request).await?;
            let own = worker.is_empty() || worker == *me;
            entry.subject = (!own).then(|| worker.clone());
            if !own && *me != caller.rules.config.manager.agent.name {
                return Err(
                    Reason::NotManager.because("only the manager can see another agent's messages")
                );
            }
            let owner = if own {
                me
            } else {
                &caller.rules.agent(&worker)?.name
            };
            let (events, marks) = mail.inbox(owner).list(all, own && !peek).await?;
            *lock(&last_marks.0) = Some(marks);
            events
        }
        "ack" => {
            let AckRequest { through } = read_json_body(request).await?;
            mail.inbox(me)
                .with(move |mailbox| mailbox.mark_read(through))
                .await?;
            return Ok(http::json(&json!({"ok": true})));
        }
        "wait" => {
            let WaitRequest { after } = read_json_body(request).await?;
            tokio::time::timeout(MAX_WAIT, mail.inbox(me).wait(after))
                .await
                .unwrap_or(Ok(Vec::new()))?
        }
        _ => return Err(Reason::UnknownRoute.because("use /msg/send, list, ack or wait")),
    };
    Ok(http::json(&Events { events }))
}

pub async fn send(
    broker: &Broker,
    from: &str,
    message: SendRequest,
    entry: &mut AuditEntry,
) -> Result<Response<Body>, Refusal> {
    let rules = broker.rules();
    let manager = &rules.config.manager.agent.name;
    let to = match message.to.strip_prefix("agent:").unwrap_or(&message.to) {
        "manager" | "user:manager" => manager,
        name => name,
    };
    entry.subject = Some(to.to_owned());
    let to = &rules.agent(to)?.name;
    broker.ledger.refuse_revoked(to)?;
    let between_workers = from != OPERATOR && from != manager && to != manager && to != from;
    if between_workers && !rules.config.broker.worker_to_worker {
        return Err(Reason::MessagingDisabled
            .because("workers may not message each other; tell the manager"));
    }
    broker.mail.inbox(to).add(from.to_owned(), message).await?;
    Ok(http::json(&json!({"ok": true})))
}

impl Mail {
    pub fn new(state: &Path) -> Self {
        Self {
            dir: state.join("mail"),
            inboxes: Mutex::default(),
        }
    }

    /// `agent` must be a declared name.
    fn inbox(&self, agent: &str) -> Inbox {
        let new = || Inbox {
            path: Arc::new(self.dir.join(format!("{agent}.db")).into()),
            arrivals: watch::Sender::new(()),
        };
        lock(&self.inboxes)
            .entry(agent.to_owned())
            .or_insert_with(new)
            .clone()
    }
}

impl Inbox {
    async fn add(&self, from: String, message: SendRequest) -> Result<(), Refusal> {
        let arrivals = self.arrivals.clone();
        let add = move |mailbox: &mut Mailbox| {
            if mailbox.count_unread_from(&from)? >= MAX_UNREAD {
                let message =
                    format!("{MAX_UNREAD} of your messages are unread; wait until they are read");
                return Ok(Err(Reason::MailboxFull.because(message)));
            }
            mailbox.add(&from, &message)?;
            arrivals.send_replace(());
            Ok(Ok(()))
        };
        self.with(add).await?
    }

    async fn list(&self, all: bool, mark_read: bool) -> Result<(Vec<Event>, ReadMarks), Refusal> {
        let inbox = self.clone();
        self.with(move |mailbox| {
            let events = if all {
                mailbox.all()?
            } else {
                mailbox.unread_after(0)?
            };
            let last = events.iter().rfind(|event| mark_read && !event.read);
            let ids = last
                .map(|last| mailbox.mark_read(last.id))
                .transpose()?
                .unwrap_or_default();
            Ok((events, ReadMarks { inbox, ids }))
        })
        .await
    }

    async fn wait(&self, after: u64) -> Result<Vec<Event>, Refusal> {
        let mut arrivals = self.arrivals.subscribe();
        loop {
            let unread = self
                .with(move |mailbox| mailbox.unread_after(after))
                .await?;
            if !unread.is_empty() || arrivals.changed().await.is_err() {
                return Ok(unread);
            }
        }
    }

    /// Once `work` has started, it runs to its end even if the caller is dropped.
    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Mailbox) -> Result<T> + Send + 'static,
    ) -> Result<T, Refusal> {
        let path = self.path.clone().lock_owned().await;
        let done = tokio::task::spawn_blocking(move || {
            let outcome = Mailbox::open(&path).and_then(|mut mailbox| work(&mut mailbox));
            outcome.with_context(|| format!("cannot use the mailbox {}", path.display()))
        });
        done.await
            .map_err(anyhow::Error::from)
            .flatten()
            .map_err(|error| {
                progress::warn(format_args!("{error:#}"));
                Reason::Internal.because("the mailbox cannot be used; the broker's log says why")
            })
    }
}

impl Drop for ReadMarks {
    fn drop(&mut self) {
        let (inbox, ids) = (self.inbox.clone(), std::mem::take(&mut self.ids));
        if !ids.is_empty()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async move {
                if inbox
                    .with(move |mailbox| mailbox.mark_unread(&ids))
                    .await
                    .is_ok()
                {
                    inbox.arrivals.send_replace(());
                }
            });
        }
    }
}

impl LastReadMarks {
    pub fn confirm(&self) {
        if let Some(mut marks) = lock(&self.0).take() {
            marks.ids.clear();
        }
    }

    pub fn undo(&self) {
        *lock(&self.0) = None;
    }
}

impl Drop for LastReadMarks {
    fn drop(&mut self) {
        self.confirm();
    }
}
