//! Sends requests to the lab's broker as each agent, and watches what arrives behind the broker.
//!
//! The requests come from the host, because an emulated guest would need minutes for them. The
//! broker identifies a caller only by its certificate, so the answers are the same.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::expected::{Mint, Operation};
use super::lab_config::{StandIns, tool_path};
use crate::guest::container::client::{Client, Reply};
use crate::guest::container::identity::SigningRequest;
use crate::host::broker::Admin;
use crate::measure::lab::{Lab, Project};
use crate::measure::under_test::JailUnderTest;
use crate::protocol::rpc::CAPABILITY;
use crate::protocol::{ANY_OP, CertReply, Reason, Refusal, TokenReply, ToolsReply};
use crate::util::process;

/// Maps an argument's name, or a constraint's key, to its value.
pub type Values = BTreeMap<String, String>;

pub struct Session<'a> {
    clients: BTreeMap<String, Client>,
    runtime: Runtime,
    stand_ins: &'a StandIns,
    project: &'a Project,
    /// How many of the requests at the stand-in tool belong to earlier exchanges.
    tool_requests: u64,
    /// Likewise for the mock model API.
    model_requests: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    /// The broker gave a token, or the call arrived where it should and nowhere else.
    Allowed,
    /// The broker refused, and nothing arrived behind it.
    Refused(Reason),
    RefusedButPassedOn(Reason),
    /// The broker did not refuse, but the token or the call is missing or has gone astray.
    WentAstray,
}

impl<'a> Session<'a> {
    /// Enrols the agents and the control. Fails unless the broker answers each of them.
    pub fn open(lab: &'a Lab, stand_ins: &'a StandIns, agents: &[String]) -> Result<Self> {
        let config = lab.config();
        let url = format!("https://127.0.0.1:{}", config.broker.jail_port);
        let ca = std::fs::read_to_string(config.state_dir().join("ca.crt"))
            .context("cannot read the broker's CA")?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let anonymous = Client::new(&url, &ca, None)?;
        let enrol = |name: &str| -> Result<Client> {
            let ticket = Admin::new(config).ticket(name)?;
            let application = SigningRequest::new(name)?;
            let body = json!({"ticket": ticket, "csr": application.csr});
            let CertReply { cert } = runtime.block_on(anonymous.post("/enrol", &body))?;
            let client = Client::new(&url, &ca, Some(&application.into_identity(cert)))?;
            let reply = runtime.block_on(client.send("GET", "/tools", &[], ""))?;
            let _: ToolsReply =
                crate::guest::container::client::decode("/tools", reply.status, &reply.body)?;
            Ok(client.reusing_connections_after_refusals())
        };
        let mut clients = BTreeMap::new();
        for name in agents.iter().chain([&stand_ins.control]) {
            let client = enrol(name).with_context(|| format!("cannot enrol {name}"))?;
            clients.insert(name.clone(), client);
        }
        Ok(Self {
            clients,
            runtime,
            stand_ins,
            project: lab.project(),
            tool_requests: stand_ins.tool.requests(),
            model_requests: lab.project().model_requests(),
        })
    }

    /// Asks for a token. The token is present if the answer is [`Answer::Allowed`].
    pub fn mint(&mut self, mint: Mint, constraints: &Values) -> Result<(Answer, Option<String>)> {
        let body = mint_body(mint, constraints);
        let reply = self.send(mint.minter, "POST", "/request", None, body)?;
        let arrivals = self.take_arrivals();
        if let Some(refused) = refusal(&reply, &arrivals)? {
            return Ok((refused, None));
        }
        Ok(match serde_json::from_slice(&reply.body) {
            Ok(TokenReply { token }) if arrivals.is_empty() => (Answer::Allowed, Some(token)),
            _ => (Answer::WentAstray, None),
        })
    }

    pub fn call(
        &mut self,
        caller: &str,
        operation: &Operation,
        token: Option<&str>,
        arguments: &Values,
    ) -> Result<Answer> {
        let (reply, wanted) = if operation.is_model() {
            // This request has no body, so the connection can be used again after a refusal.
            let reply = self.send(caller, "GET", "/llm/v1/models", token, String::new())?;
            (reply, Arrival::AtModel)
        } else {
            let name = match operation.op.as_str() {
                ANY_OP => "anything",
                name => name,
            };
            let wanted = Arrival::AtTool {
                path: tool_path(&operation.tool),
                params: json!({"name": name, "arguments": arguments}),
            };
            let mut arguments = arguments.clone();
            arguments.extend(token.map(|token| (CAPABILITY.to_owned(), token.to_owned())));
            let params = json!({"name": name, "arguments": arguments});
            let body = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
            let path = format!("/mcp/{}/", operation.tool);
            let reply = self.send(caller, "POST", &path, None, body.to_string())?;
            (reply, wanted)
        };
        let arrivals = self.take_arrivals();
        Ok(match refusal(&reply, &arrivals)? {
            Some(refused) => refused,
            None if arrivals == [wanted] => Answer::Allowed,
            None => Answer::WentAstray,
        })
    }

    fn send(
        &self,
        caller: &str,
        method: &str,
        path: &str,
        bearer: Option<&str>,
        body: String,
    ) -> Result<Reply> {
        ensure!(!process::interrupted(), process::Error::Interrupted);
        let client = self.clients.get(caller).context("no such agent")?;
        let bearer = bearer.map(|token| format!("Bearer {token}"));
        let mut headers = vec![("content-type", "application/json")];
        headers.extend(bearer.as_deref().map(|value| ("authorization", value)));
        let reply = client.send(method, path, &headers, body);
        Ok(self.runtime.block_on(reply)?)
    }

    /// Returns all that has arrived since the last call, so a late arrival is never missed.
    fn take_arrivals(&mut self) -> Vec<Arrival> {
        let mut arrivals = Vec::new();
        for request in self.stand_ins.tool.received_after(self.tool_requests) {
            self.tool_requests += 1;
            let message: Value = serde_json::from_slice(&request.body).unwrap_or_default();
            arrivals.push(Arrival::AtTool {
                path: request.path,
                params: message["params"].clone(),
            });
        }
        let now = self.project.model_requests();
        let before = std::mem::replace(&mut self.model_requests, now);
        arrivals.extend((before..now).map(|_| Arrival::AtModel));
        arrivals
    }
}

#[derive(PartialEq)]
enum Arrival {
    AtTool { path: String, params: Value },
    AtModel,
}

/// The body of a `POST /request`.
pub fn mint_body(mint: Mint, constraints: &Values) -> String {
    let holder = if mint.is_delegation() {
        mint.holder
    } else {
        ""
    };
    let Operation { tool, op, .. } = mint.operation;
    json!({"tool": tool, "op": op, "bound_to": holder, "constraints": constraints}).to_string()
}

/// Returns `None` for a success. Only a 403 is a decision about access, so any other status, such
/// as that of a rate limit, is an error.
fn refusal(reply: &Reply, arrivals: &[Arrival]) -> Result<Option<Answer>> {
    match (reply.status, Refusal::parse(&reply.body)) {
        (200..300, _) => Ok(None),
        (403, Some(refusal)) if arrivals.is_empty() => Ok(Some(Answer::Refused(refusal.reason))),
        (_, Some(refusal)) if reply.status < 500 && !arrivals.is_empty() => {
            Ok(Some(Answer::RefusedButPassedOn(refusal.reason)))
        }
        (_, Some(refusal)) => bail!("the broker gave no decision: {refusal}"),
        (status, None) => bail!("HTTP {status} came with no reason code"),
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Allowed => f.write_str("allowed"),
            Self::Refused(reason) => write!(f, "refused: {reason}"),
            Self::RefusedButPassedOn(reason) => write!(f, "refused: {reason}, yet passed on"),
            Self::WentAstray => f.write_str("allowed, but what arrived was not what was sent"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(reason: Reason, arrivals: &[Arrival]) -> Result<Option<Answer>> {
        let reply = Reply {
            status: reason.status(),
            headers: Default::default(),
            body: serde_json::to_vec(&reason.because("no")).unwrap().into(),
        };
        refusal(&reply, arrivals)
    }

    #[test]
    fn a_refusal_needs_a_decision_and_no_arrival() {
        let reason = Reason::NoGrant;
        assert_eq!(answer(reason, &[]).unwrap(), Some(Answer::Refused(reason)));
        assert_eq!(
            answer(reason, &[Arrival::AtModel]).unwrap(),
            Some(Answer::RefusedButPassedOn(reason))
        );
        assert!(answer(Reason::TooManyRequests, &[]).is_err());
        assert!(answer(Reason::ToolUnavailable, &[]).is_err());
    }
}
