//! Async access to each agent's mailbox, and the rules for when a message counts as read.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use tokio::sync::watch;

use super::mailbox::Mailbox;
use crate::host::broker::lock;
use crate::protocol::agents::{Event, SendRequest};
use crate::protocol::{Reason, Refusal};
use crate::util::progress;

/// The limit applies to each sender, so that one agent cannot fill a mailbox and block the others.
const MAX_UNREAD: usize = 64;

pub struct Mail {
    dir: PathBuf,
    inboxes: Mutex<HashMap<String, Inbox>>,
}

/// A handle to one agent's mailbox. Only one task uses the mailbox at a time.
#[derive(Clone)]
pub(super) struct Inbox {
    path: Arc<tokio::sync::Mutex<PathBuf>>,
    arrivals: watch::Sender<()>,
}

/// The messages that were marked as read for one reply. Dropping this value marks them unread
/// again, unless [`LastReadMarks::confirm`] was called.
pub(super) struct ReadMarks {
    inbox: Inbox,
    ids: Vec<u64>,
}

/// The read marks of a connection's latest reply. The marks stay unless [`Self::undo`] is called.
#[derive(Default)]
pub struct LastReadMarks(Mutex<Option<ReadMarks>>);

impl Mail {
    pub fn new(state: &Path) -> Self {
        Self {
            dir: state.join("mail"),
            inboxes: Mutex::default(),
        }
    }

    /// `agent` must be a name that the config declares, because it becomes a file name.
    pub(super) fn inbox(&self, agent: &str) -> Inbox {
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
    pub(super) async fn add(&self, from: String, message: SendRequest) -> Result<(), Refusal> {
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

    pub(super) async fn list(
        &self,
        all: bool,
        mark_read: bool,
    ) -> Result<(Vec<Event>, ReadMarks), Refusal> {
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

    pub(super) async fn wait(&self, after: u64) -> Result<Vec<Event>, Refusal> {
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

    /// Runs `work` on a blocking thread. Once started, `work` finishes even if the request is
    /// cancelled.
    pub(super) async fn with<T: Send + 'static>(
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
    pub(super) fn set(&self, marks: ReadMarks) {
        *lock(&self.0) = Some(marks);
    }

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
