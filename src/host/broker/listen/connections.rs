//! The open connections of the jail port, counted for each agent so that none can crowd out another.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokio::sync::{Notify, Semaphore};

use crate::host::broker::auth::ca::Peer;
use crate::host::broker::{limits, lock};

/// The key is an agent's name, or `None` for all connections that have shown no certificate.
#[derive(Default)]
pub struct Links(Mutex<HashMap<Option<String>, Group>>);

pub struct Link {
    pub peer: Option<Peer>,
    /// Bytes of request bodies, shared by all of the agent's links.
    pub budget: Arc<Semaphore>,
    activity: Mutex<Activity>,
    cut: Notify,
}

/// Keeps a link counted.
pub struct Seat<'a> {
    pub link: Arc<Link>,
    links: &'a Links,
}

/// Lasts from a request's headers to the end of its reply.
pub struct Busy(Arc<Link>);

struct Group {
    links: Vec<Arc<Link>>,
    budget: Arc<Semaphore>,
}

struct Activity {
    requests: usize,
    since: Instant,
    delegator: Option<String>,
}

impl Links {
    /// Admits a connection. A full group loses the link that has idled longest; if all are at work, `None`.
    pub fn admit(&self, peer: Option<Peer>) -> Option<Seat<'_>> {
        let mut groups = lock(&self.0);
        let group = groups
            .entry(peer.as_ref().map(|peer| peer.name.clone()))
            .or_insert_with(|| Group {
                links: Vec::new(),
                budget: Arc::new(Semaphore::new(limits::AGENT_BODY_BUDGET)),
            });
        let limit = if peer.is_some() {
            limits::AGENT_CONNECTIONS
        } else {
            limits::ANONYMOUS_CONNECTIONS
        };
        if group.links.len() >= limit {
            // Anyone can start a request without a certificate, so doing so must not hold a place.
            let spare = group.links.iter().enumerate().filter_map(|(index, link)| {
                let activity = lock(&link.activity);
                (peer.is_none() || activity.requests == 0).then_some((activity.since, index))
            });
            let (_, index) = spare.min()?;
            group.links.swap_remove(index).cut.notify_one();
        }
        let activity = Mutex::new(Activity {
            requests: 0,
            since: Instant::now(),
            delegator: None,
        });
        let link = Arc::new(Link {
            peer,
            budget: group.budget.clone(),
            activity,
            cut: Notify::new(),
        });
        group.links.push(link.clone());
        Some(Seat { link, links: self })
    }

    /// Ends every request in flight that is an agent's own, or rests on a token that it delegated.
    pub fn cut(&self, agent: &str) {
        for link in lock(&self.0).values().flat_map(|group| &group.links) {
            let activity = lock(&link.activity);
            let own = link.peer.as_ref().is_some_and(|peer| peer.name == agent);
            if activity.requests > 0 && (own || activity.delegator.as_deref() == Some(agent)) {
                link.cut.notify_one();
            }
        }
    }
}

impl Link {
    pub fn begin(self: &Arc<Self>) -> Busy {
        let mut activity = lock(&self.activity);
        activity.requests += 1;
        activity.delegator = None;
        Busy(self.clone())
    }

    pub fn relies_on(&self, delegator: &str) {
        lock(&self.activity).delegator = Some(delegator.to_owned());
    }

    pub async fn until_cut(&self) {
        self.cut.notified().await;
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        if let Some(group) =
            lock(&self.links.0).get_mut(&self.link.peer.as_ref().map(|peer| peer.name.clone()))
        {
            group.links.retain(|link| !Arc::ptr_eq(link, &self.link));
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut activity = lock(&self.0.activity);
        activity.requests -= 1;
        activity.since = Instant::now();
    }
}
