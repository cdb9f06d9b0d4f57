//! A blocking client for the broker's admin port.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use hyper::Method;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::auth::keys;
use super::limits;
use crate::config::UncheckedConfig;
use crate::protocol::admin::{AdminReply, AdminRequest};
use crate::protocol::agents::{Events, SendRequest};
use crate::protocol::{EpochReply, Refusal, TicketReply};
use crate::util::block_on;

/// A broker that is still starting answers only when its tools are ready, so wait longer than a
/// tool may take to start.
const TIMEOUT: Duration = limits::TOOL_START.saturating_add(Duration::from_secs(10));

/// Each call runs its own runtime on the calling thread, so it leaves no thread behind. Async code
/// must make the call through `spawn_blocking`, because tokio panics on a nested runtime.
pub struct Admin {
    address: SocketAddr,
    token_file: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    #[error(
        "no broker answers on {address} ({cause:#}); start it with `lever apply` or `lever broker serve`"
    )]
    Unreachable {
        address: SocketAddr,
        cause: anyhow::Error,
    },
    #[error(transparent)]
    Refused(Refusal),
    #[error(
        "what answers on {address} is not a Lever broker (HTTP {status}); check broker.admin_port"
    )]
    NotABroker { address: SocketAddr, status: u16 },
}

impl Admin {
    pub fn new(config: &UncheckedConfig) -> Self {
        Self {
            address: (Ipv4Addr::LOCALHOST, config.broker.admin_port.get()).into(),
            token_file: config.state_dir().join(keys::ADMIN_TOKEN),
        }
    }

    pub fn epoch(&self) -> Result<EpochReply, AdminError> {
        let request = AdminRequest {
            method: Method::GET,
            path: "/epoch",
            token: None,
            body: String::new(),
        };
        self.parse(&self.exchange(request, TIMEOUT)?)
    }

    /// Gets a ticket for a declared agent that Lever is about to start.
    pub fn ticket(&self, agent: &str) -> Result<String, AdminError> {
        let reply = self.post("/ticket", json!({ "agent": agent }).to_string(), TIMEOUT)?;
        Ok(self.parse::<TicketReply>(&reply)?.ticket)
    }

    pub fn send(&self, message: &SendRequest) -> Result<(), AdminError> {
        self.post("/msg/send", json!(message).to_string(), TIMEOUT)?;
        Ok(())
    }

    pub fn messages_of(&self, agent: &str) -> Result<Events, AdminError> {
        self.parse(&self.post("/msg/list", json!({ "agent": agent }).to_string(), TIMEOUT)?)
    }

    pub fn revoke(&self, agent: &str) -> Result<(), AdminError> {
        self.post("/revoke", json!({ "agent": agent }).to_string(), TIMEOUT)?;
        Ok(())
    }

    pub fn bump_epoch(&self) -> Result<(), AdminError> {
        self.post("/bump-epoch", String::new(), TIMEOUT)?;
        Ok(())
    }

    /// Makes the broker read its config file again, and returns when the tools are ready.
    pub fn reload(&self) -> Result<(), AdminError> {
        self.post("/reload", String::new(), TIMEOUT + limits::TOOL_START)?;
        Ok(())
    }

    /// Posts with the admin token. If the token cannot be read, the request is sent without it, so
    /// that the user sees the broker's refusal, which names the token's file.
    fn post(&self, path: &str, body: String, timeout: Duration) -> Result<Vec<u8>, AdminError> {
        let token = std::fs::read_to_string(&self.token_file).ok();
        let request = AdminRequest {
            method: Method::POST,
            path,
            token: token.as_deref().map(str::trim),
            body,
        };
        self.exchange(request, timeout)
    }

    /// Returns the body of a 200 reply. Any other reply is an error.
    fn exchange(&self, request: AdminRequest, timeout: Duration) -> Result<Vec<u8>, AdminError> {
        let address = self.address;
        let sent = block_on(async { Ok(request.send(address, timeout).await?) });
        let AdminReply { status, body } =
            sent.map_err(|cause| AdminError::Unreachable { address, cause })?;
        if status == 200 {
            return Ok(body);
        }
        match Refusal::parse(&body) {
            Some(refusal) => Err(AdminError::Refused(refusal)),
            None => Err(AdminError::NotABroker { address, status }),
        }
    }

    fn parse<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T, AdminError> {
        serde_json::from_slice(body).map_err(|_| AdminError::NotABroker {
            address: self.address,
            status: 200,
        })
    }
}
