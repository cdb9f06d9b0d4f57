//! Tracks the jail port's open connections. Each agent has its own limit, so that one agent cannot
//! lock out another.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokio::sync::{Notify, Semaphore};

use crate::host::broker::auth::ca::Peer;
use crate::host::broker::{limits, lock};

#[derive(Default)]
pub struct Connections(Mutex<HashMap<GroupName, Group>>);

/// Each group has its own limit.
#[derive(Clone, PartialEq, Eq, Hash)]
enum GroupName {
    Handshakes,
    Anonymous,
    Agent(String),
}

pub struct Connection {
    pub peer: Option<Peer>,
    /// How many more bytes of MCP request bodies the agent may hold in memory. All of the agent's
    /// connections share this budget.
    pub budget: Arc<Semaphore>,
    activity: Mutex<Activity>,
    close: Notify,
}

/// A connection's place in its group. Dropping the slot frees the place.
pub struct Slot<'a> {
    pub connection: Arc<Connection>,
    group: GroupName,
    connections: &'a Connections,
}

/// Marks a connection as busy, from a request's headers to the end of the reply.
pub struct ActiveRequest(Arc<Connection>);

struct Group {
    connections: Vec<Arc<Connection>>,
    budget: Arc<Semaphore>,
}

struct Activity {
    requests: usize,
    since: Instant,
    /// The agent that delegated the current request's token.
    delegator: Option<String>,
}

impl Connections {
    /// Admits a connection that has yet to do its TLS handshake.
    pub fn admit_handshake(&self) -> Option<Slot<'_>> {
        self.add(GroupName::Handshakes, None)
    }

    /// Admits a connection after its handshake. Returns `None` if all of an agent's connections are
    /// busy.
    pub fn admit(&self, peer: Option<Peer>) -> Option<Slot<'_>> {
        let name = match &peer {
            Some(peer) => GroupName::Agent(peer.name.clone()),
            None => GroupName::Anonymous,
        };
        self.add(name, peer)
    }

    /// If the group is full, evicts the connection that has been idle longest.
    fn add(&self, name: GroupName, peer: Option<Peer>) -> Option<Slot<'_>> {
        let mut groups = lock(&self.0);
        let group = groups.entry(name.clone()).or_insert_with(|| Group {
            connections: Vec::new(),
            budget: Arc::new(Semaphore::new(limits::AGENT_BODY_BUDGET)),
        });
        let limit = match name {
            GroupName::Handshakes => limits::HANDSHAKES,
            GroupName::Anonymous => limits::ANONYMOUS_CONNECTIONS,
            GroupName::Agent(_) => limits::AGENT_CONNECTIONS,
        };
        if group.connections.len() >= limit {
            // Anonymous connections can be evicted even while busy. Otherwise anyone could hold
            // every slot by starting requests.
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
            group: name,
            connections: self,
        })
    }

    /// Closes each connection whose request in flight comes from `agent`, or uses a token that
    /// `agent` delegated.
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

    /// Returns when the connection must close, because of an eviction or a revocation.
    pub async fn until_closed(&self) {
        self.close.notified().await;
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        if let Some(group) = lock(&self.connections.0).get_mut(&self.group) {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn is_open(slot: &Slot) -> bool {
        let groups = lock(&slot.connections.0);
        let mut open = groups[&slot.group].connections.iter();
        open.any(|connection| Arc::ptr_eq(connection, &slot.connection))
    }

    #[test]
    fn clients_without_a_certificate_evict_each_other_and_no_handshake() {
        let connections = Connections::default();
        let handshake = connections.admit_handshake().unwrap();
        let flood = Vec::from_iter((0..1000).map(|_| connections.admit(None).unwrap()));
        assert!(is_open(&handshake) && is_open(&flood[999]));
        assert_eq!(
            flood.iter().filter(|slot| is_open(slot)).count(),
            limits::ANONYMOUS_CONNECTIONS
        );
    }
}
