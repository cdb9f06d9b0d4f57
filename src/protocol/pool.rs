//! A pool of keep-alive connections to one HTTP server.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use hyper::Response;
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;

use super::http::Body;
use super::relayed::Relayed;

const MAX_IDLE: usize = 64;

/// A connection, and when it was last used.
type Idle = (SendRequest<Body>, Instant);

/// Clones share their connections.
#[derive(Clone)]
pub struct Pool {
    idle: Arc<Mutex<Vec<Idle>>>,
    idle_limit: Duration,
}

/// Returns a connection to the pool when the reply's body has been read or dropped.
struct Lease(Option<SendRequest<Body>>, Pool);

impl Pool {
    /// `idle_limit` must be shorter than the server's idle timeout. A request that is sent as the
    /// server closes the connection cannot be retried.
    pub fn new(idle_limit: Duration) -> Self {
        Self {
            idle: Arc::default(),
            idle_limit,
        }
    }

    /// Takes the most recently used connection that is ready for a request.
    pub fn take(&self) -> Option<SendRequest<Body>> {
        let mut idle = self.idle();
        let now = Instant::now();
        idle.retain(|(sender, since)| !sender.is_closed() && now - *since < self.idle_limit);
        let ready = idle.iter().rposition(|(sender, _)| sender.is_ready())?;
        Some(idle.remove(ready).0)
    }

    /// Wraps the reply, so that its connection returns to the pool when the body is dropped.
    pub fn reuse_after(
        &self,
        response: Response<Incoming>,
        sender: SendRequest<Body>,
    ) -> Response<Body> {
        let lease = Lease(Some(sender), self.clone());
        response.map(|body| Relayed::new(body, lease).boxed_unsync())
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Idle>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut idle = self.1.idle();
        if idle.len() < MAX_IDLE {
            idle.extend(self.0.take().map(|sender| (sender, Instant::now())));
        }
    }
}
