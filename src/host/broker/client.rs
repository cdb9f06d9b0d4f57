//! A blocking client for the admin port.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::auth::keys;
use super::limits;
use crate::config::Config;
use crate::protocol::agents::SendRequest;
use crate::protocol::http::ask_admin;
use crate::protocol::{EpochReply, Refusal, TicketReply};

/// A broker that is still starting answers once its tools are up.
const TIMEOUT: Duration = limits::TOOL_START.saturating_add(Duration::from_secs(10));

pub struct Admin {
    address: SocketAddr,
    token_file: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    #[error(
        "no broker answers on {address} ({cause}); start it with `lever apply` or `lever broker serve`"
    )]
    Unreachable {
        address: SocketAddr,
        cause: io::Error,
    },
    #[error(transparent)]
    Refused(Refusal),
    #[error(
        "what answers on {address} is not a Lever broker (HTTP {status}); check broker.admin_port"
    )]
    NotABroker { address: SocketAddr, status: u16 },
}

impl Admin {
    pub fn new(config: &Config) -> Self {
        Self {
            address: (Ipv4Addr::LOCALHOST, config.broker.admin_port).into(),
            token_file: config.state_dir().join(keys::ADMIN_TOKEN),
        }
    }

    pub fn epoch(&self) -> Result<EpochReply, AdminError> {
        self.parse(&self.ask("GET /epoch", None, "", TIMEOUT)?)
    }

    /// The manager's ticket, which each broker process gives out once.
    pub fn bootstrap(&self) -> Result<String, AdminError> {
        Ok(self
            .parse::<TicketReply>(&self.command("POST /bootstrap", "", TIMEOUT)?)?
            .ticket)
    }

    /// A ticket for any declared agent, which Lever is about to start.
    pub fn ticket(&self, agent: &str) -> Result<String, AdminError> {
        let body = serde_json::json!({ "agent": agent }).to_string();
        Ok(self
            .parse::<TicketReply>(&self.command("POST /ticket", &body, TIMEOUT)?)?
            .ticket)
    }

    pub fn send(&self, message: &SendRequest) -> Result<(), AdminError> {
        self.command(
            "POST /msg/send",
            &serde_json::json!(message).to_string(),
            TIMEOUT,
        )
        .map(drop)
    }

    pub fn revoke(&self, agent: &str) -> Result<(), AdminError> {
        self.command(
            "POST /revoke",
            &serde_json::json!({ "agent": agent }).to_string(),
            TIMEOUT,
        )
        .map(drop)
    }

    pub fn bump_epoch(&self) -> Result<(), AdminError> {
        self.command("POST /bump-epoch", "", TIMEOUT).map(drop)
    }

    /// Makes the broker read its config file again, and returns when the tools are up.
    pub fn reload(&self) -> Result<(), AdminError> {
        self.command("POST /reload", "", TIMEOUT + limits::TOOL_START)
            .map(drop)
    }

    /// Without a readable token the request still goes, and the broker's refusal names the file.
    fn command(&self, route: &str, body: &str, timeout: Duration) -> Result<Vec<u8>, AdminError> {
        let token = std::fs::read_to_string(&self.token_file).ok();
        self.ask(route, token.as_deref().map(str::trim), body, timeout)
    }

    fn ask(
        &self,
        route: &str,
        token: Option<&str>,
        body: &str,
        timeout: Duration,
    ) -> Result<Vec<u8>, AdminError> {
        let address = self.address;
        match ask_admin(address, route, token, body, timeout) {
            Err(cause) => Err(AdminError::Unreachable { address, cause }),
            Ok((200, body)) => Ok(body),
            Ok((status, body)) => Err(Refusal::parse(&body).map_or(
                AdminError::NotABroker { address, status },
                AdminError::Refused,
            )),
        }
    }

    fn parse<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T, AdminError> {
        serde_json::from_slice(body).map_err(|_| AdminError::NotABroker {
            address: self.address,
            status: 200,
        })
    }
}
