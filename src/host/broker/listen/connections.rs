//! The open connections of the jail port, counted for each agent so that none can crowd out another.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokio::sync::{Notify, Semaphore};

use crate::host::broker::auth::ca::Peer;
use crate::host::broker::{limits, lock};

/// The key is an agent's name, or `None` for all connections that have shown no certificate.
#[derive(Default)]
pub struct Connections(Mutex<HashMap<Option<String>, Group>>);

pub struct Connection {
    pub peer: Option<Peer>,
    /// Bytes of request bodies, shared by all of the agent's links.
    pub budget: Arc<Semaphore>,
    activity: Mutex<Activity>,
    close: Notify,
}

/// Keeps a link counted.
pub struct Slot<'a> {
    pub connection: Arc<Connection>,
    connections: &'a Connections,
}

/// Lasts from a request's headers to the end of its reply.
pub struct ActiveRequest(Arc<Connection>);

struct Group {
    connections: Vec<Arc<Connection>>,
    budget: Arc<Semaphore>,
}

struct Activity {
    requests: usize,
    since: Instant,
    delegator: Option<String>,
}

impl Connections {
    /// Admits a connection. A full group loses the link that has idled longest; if all are at work, `None`.
    pub fn admit(&self, peer: Option<Peer>) -> Option<Slot<'_>> {
        let mut groups = lock(&self.0);
        let group = groups
            .entry(peer.as_ref().map(|peer| peer.name.clone()))
            .or_insert_with(|| Group {
                connections: Vec::new(),
                budget: Arc::new(Semaphore::new(limits::AGENT_BODY_BUDGET)),
            });
        let limit = if peer.is_some() {
            limits::AGENT_CONNECTIONS
        } else {
            limits::ANONYMOUS_CONNECTIONS
        };
        if group.connections.len() >= limit {
            // Anyone can start a request without a certificate, so doing so must not hold a place.
            let evictable =
                group
                    .connections
                    .iter()
                    .enumerate()
                    .filter_map(|(index, connection)| {
                        let activity = lock(&connection.activity);
                        (peer.is_none() || activity.requests == 0)
                            .then_some((activity.since, index))
                    });
            let (_, index) = evictable.min()?;
            group.connections.swap_remove(index).close.notify_one();
        }
        let activity = Mutex::new(Activity {
            requests: 0,
            since: Instant::now(),
            delegator: None,
        });
        let connection = Arc::new(Connection {
            peer,
            budget: group.budget.clone(),
            activity,
            close: Notify::new(),
        });
        group.connections.push(connection.clone());
        Some(Slot {
            connection,
            connections: self,
        })
    }

    /// Ends every request in flight that is an agent's own, or rests on a token that it delegated.
    pub fn close_in_flight_for(&self, agent: &str) {
        for connection in lock(&self.0).values().flat_map(|group| &group.connections) {
            let activity = lock(&connection.activity);
            let own = connection
                .peer
                .as_ref()
                .is_some_and(|peer| peer.name == agent);
            if activity.requests > 0 && (own || activity.delegator.as_deref() == Some(agent)) {
                connection.close.notify_one();
            }
        }
    }
}

impl Connection {
    pub fn begin(self: &Arc<Self>) -> ActiveRequest {
        let mut activity = lock(&self.activity);
        activity.requests += 1;
        activity.delegator = None;
        ActiveRequest(self.clone())
    }

    pub fn set_delegator(&self, delegator: &str) {
        lock(&self.activity).delegator = Some(delegator.to_owned());
    }

    pub async fn until_closed(&self) {
        self.close.notified().await;
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        if let Some(group) = lock(&self.connections.0)
            .get_mut(&self.connection.peer.as_ref().map(|peer| peer.name.clone()))
        {
            group
                .connections
                .retain(|connection| !Arc::ptr_eq(connection, &self.connection));
        }
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        let mut activity = lock(&self.0.activity);
        activity.requests -= 1;
        activity.since = Instant::now();
    }
}
