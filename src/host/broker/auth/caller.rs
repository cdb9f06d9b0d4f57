//! The access decisions: who is calling, which tokens the caller may mint, and which calls a token
//! allows.

use std::time::Duration;

use super::rules::{AccessRules, argument_for};
use crate::config::{Agent, Operation, Tool, ToolGate};
use crate::host::broker::Broker;
use crate::host::broker::audit::AuditEntry;
use crate::host::broker::listen::connections::Connection;
use crate::protocol::rpc::{CAPABILITY, Call, Message};
use crate::protocol::token::{Claims, Constraint};
use crate::protocol::{
    ANY_OP, LLM_OP, LLM_TOOL, MintRequest, Reason, Refusal, TokenReply, quoted, token,
};
use crate::util::crypto;

/// Proof that a request passed its checks. Only this module can create a `Permit`, and
/// `Upstream::send` requires one.
pub struct Permit(());

/// An agent that has an unexpired certificate, is declared in the config, and is not revoked.
pub struct Caller<'a> {
    pub broker: &'a Broker,
    pub rules: &'a AccessRules,
    pub agent: &'a Agent,
    connection: &'a Connection,
}

impl<'a> Caller<'a> {
    pub fn identify(
        broker: &'a Broker,
        rules: &'a AccessRules,
        connection: &'a Connection,
    ) -> Result<Self, Refusal> {
        let peer = connection.peer.as_ref().ok_or_else(|| {
            Reason::NoCertificate
                .because("this route needs a client certificate; get one from /enrol")
        })?;
        broker.ledger.refuse_revoked(&peer.name)?;
        if peer.expires < token::now() / 1_000_000_000 {
            return Err(Reason::CertificateExpired.because(
                "this connection's certificate has expired; connect again with a renewed one",
            ));
        }
        Ok(Self {
            broker,
            rules,
            agent: rules.agent(&peer.name)?,
            connection,
        })
    }

    /// Handles `/request`: signs a token if one of the caller's grants allows it.
    pub fn mint(
        &self,
        request: MintRequest,
        entry: &mut AuditEntry,
    ) -> Result<TokenReply, Refusal> {
        let minter = &self.agent.name.to_string();
        let holder = if request.bound_to.is_empty() {
            minter
        } else {
            &request.bound_to
        };
        let constraints = request.constraints.unwrap_or_default();
        entry.tool = Some(request.tool.clone());
        entry.op = Some(request.op.clone());
        entry.subject = Some(holder.clone());
        entry.constraints = constraints.clone();

        let (tool, op, operation) = if request.tool == LLM_TOOL {
            self.rules.model_api()?;
            (None, request.op.as_str(), None)
        } else {
            let (tool, _) = self.rules.tool(&request.tool)?;
            let (op, operation) = operation(tool, &request.op)?;
            (Some(tool), op, operation)
        };
        if !self.rules.grants(self.agent, holder, &request.tool, op) {
            let what = quoted(&format!("{}.{op}", request.tool));
            return Err(Reason::NoGrant.because(if holder == minter {
                format!("{minter} has no obtain grant for {what}; ask an agent that can delegate it, or the operator")
            } else {
                format!("{minter} has no delegate grant for {what} to {}; ask the operator", quoted(holder))
            }));
        }
        self.broker.ledger.refuse_revoked(holder)?;
        for (key, value) in &constraints {
            check_constraint(tool, operation, key, value)?;
        }

        let longest = self.rules.config.broker.grant_ttl;
        let life = request
            .ttl_seconds
            .map_or(longest, |seconds| Duration::from_secs(seconds).min(longest));
        let claims = Claims {
            id: crypto::random_hex::<16>(),
            holder: holder.clone(),
            tool: request.tool.clone(),
            op: op.to_owned(),
            constraints: constraints
                .into_iter()
                .map(|(key, value)| Constraint { key, value })
                .collect(),
            expires: token::now().saturating_add(life.as_nanos().try_into().unwrap_or(i64::MAX)),
            epoch: self.broker.ledger.epoch(),
            minter: Some(minter.clone()),
        };
        let token = self.broker.signer.sign(&claims);
        if token.len() > token::MAX_LEN {
            let limit = token::MAX_LEN;
            return Err(Reason::TooLarge.because(format!(
                "the token would be over {limit} bytes; shorten the constraints"
            )));
        }
        entry.token_id = Some(claims.id);
        entry.minted_by = claims.minter;
        Ok(TokenReply { token })
    }

    /// Checks an MCP message. `message` is `None` for a request without a body, which opens an MCP
    /// session's event stream or ends the session.
    pub fn permit_mcp(
        &self,
        tool: &Tool,
        message: Option<&Message>,
        entry: &mut AuditEntry,
    ) -> Result<Permit, Refusal> {
        let Some(message) = message else {
            return Ok(Permit(()));
        };
        match (&message.call, message.method.as_deref()) {
            (Some(call), _) => self.permit_call(tool, call, entry),
            (None, None | Some("initialize" | "server/discover" | "ping" | "tools/list")) => {
                Ok(Permit(()))
            }
            (None, Some(method))
                if method.starts_with("notifications/") && message.id.is_none() =>
            {
                Ok(Permit(()))
            }
            (None, Some(method)) => Err(Reason::MethodNotAllowed.because(format!(
                "the broker does not pass {}; use tools/list and tools/call",
                quoted(method)
            ))),
        }
    }

    pub fn permit_llm(
        &self,
        token: Option<&str>,
        entry: &mut AuditEntry,
    ) -> Result<Permit, Refusal> {
        let token = token.ok_or_else(|| {
            Reason::NoToken
                .because("send a token for llm.generate, from /request, as Authorization: Bearer")
        })?;
        let claims = self.broker.signer.verify(token)?;
        self.check_claims(&claims, LLM_TOOL, LLM_OP, entry)?;
        if !claims.constraints.is_empty() {
            return Err(Reason::ConstraintUnmet
                .because("/llm cannot meet constraints; request a token without"));
        }
        Ok(Permit(()))
    }

    fn permit_call(
        &self,
        tool: &Tool,
        call: &Call,
        entry: &mut AuditEntry,
    ) -> Result<Permit, Refusal> {
        entry.op = Some(call.op.to_string());
        let (op, operation) = operation(tool, &call.op)?;
        let token = call.token.as_deref().ok_or_else(|| {
            Reason::NoToken.because(format!(
                "request a token for this tool, and pass it as the argument {CAPABILITY}"
            ))
        })?;
        let claims = self.broker.signer.verify(token)?;
        self.check_claims(&claims, &tool.name, op, entry)?;
        call.meets(&claims, |key| argument_for(operation, key))?;
        for (key, allowed) in &tool.allowed_values {
            let name = argument_for(operation, key);
            let passes = match call.arguments.exactly(name)? {
                Some(given) => given
                    .scalar()
                    .is_some_and(|given| allowed.iter().any(|value| *value == given)),
                // If the operation declares this argument, the caller must pass it. Otherwise the
                // tool would use a default that may not be an allowed value.
                None => !operation.is_some_and(|operation| declares(operation, key)),
            };
            if !passes {
                return Err(value_not_allowed(name, allowed));
            }
        }
        Ok(Permit(()))
    }

    fn check_claims(
        &self,
        claims: &Claims,
        tool: &str,
        op: &str,
        entry: &mut AuditEntry,
    ) -> Result<(), Refusal> {
        entry.token_id = Some(claims.id.clone());
        entry.minted_by.clone_from(&claims.minter);
        claims.covers(&self.agent.name, tool, op, self.broker.ledger.epoch())?;
        if let Some(delegator) = claims
            .minter
            .as_deref()
            .filter(|minter| *minter != claims.holder)
        {
            // Record the delegator before checking the ledger. A concurrent revocation is then
            // either seen by the check, or finds this connection and closes it.
            self.connection.set_delegator(delegator);
            if self.broker.ledger.is_revoked(delegator) {
                return Err(Reason::DelegatorRevoked.because(format!(
                    "{delegator} delegated this token and is now revoked; get another"
                )));
            }
        }
        let mut minters = self.rules.agents().filter(|agent| {
            claims
                .minter
                .as_ref()
                .is_none_or(|minter| *minter == agent.name)
        });
        if !minters.any(|minter| self.rules.grants(minter, &claims.holder, tool, op)) {
            return Err(Reason::GrantWithdrawn.because(
                "lever.yaml no longer has the grant behind this token; ask the operator",
            ));
        }
        Ok(())
    }
}

/// Returns the `op` that a token must name to call the operation `name`, and the operation's config
/// if it is declared.
fn operation<'a>(tool: &'a Tool, name: &str) -> Result<(&'a str, Option<&'a Operation>), Refusal> {
    let declared = tool
        .operations
        .iter()
        .find(|operation| operation.name == name);
    match (tool.gate, declared) {
        (ToolGate::Coarse, _) => Ok((ANY_OP, declared)),
        (ToolGate::Fine, Some(operation)) => Ok((&operation.name, declared)),
        (ToolGate::Fine, None) => {
            let known = format_list(tool.operations.iter().map(|operation| &operation.name));
            let message = format!(
                "{} has no operation {}; use one of {known}",
                tool.name,
                quoted(name)
            );
            Err(Reason::UnknownOperation.because(message))
        }
    }
}

/// Checks one requested constraint at mint time. `tool` is `None` for the model API.
fn check_constraint(
    tool: Option<&Tool>,
    operation: Option<&Operation>,
    key: &str,
    value: &str,
) -> Result<(), Refusal> {
    let refuse =
        |why: &str| Err(Reason::ConstraintNotAllowed.because(format!("{} {why}", quoted(key))));
    let Some(tool) = tool else {
        return refuse("cannot be enforced on llm; request it without constraints");
    };
    if key.is_empty() || key.eq_ignore_ascii_case(CAPABILITY) {
        return refuse("cannot be a constraint's key; name an argument");
    }
    if let Some(params) = operation.and_then(|operation| operation.params.as_ref())
        && !params.iter().any(|param| param == key)
    {
        return refuse(&format!(
            "cannot be constrained; the keys that can are {}",
            format_list(params.iter())
        ));
    }
    let argument = argument_for(operation, key);
    let mut lists = tool
        .allowed_values
        .iter()
        .filter(|(key, _)| argument_for(operation, key) == argument);
    match lists.find(|(_, allowed)| !allowed.iter().any(|allowed| allowed == value)) {
        Some((_, allowed)) => Err(value_not_allowed(key, allowed)),
        None => Ok(()),
    }
}

/// Whether the operation names `key` in its `params` or `caveat_param`.
fn declares(operation: &Operation, key: &str) -> bool {
    operation
        .caveat_param
        .iter()
        .any(|(from, to)| from == key || to == key)
        || operation.params.iter().flatten().any(|param| param == key)
}

fn value_not_allowed(name: &str, allowed: &[String]) -> Refusal {
    Reason::ValueNotAllowed.because(format!(
        "{} must be one of {}",
        quoted(name),
        format_list(allowed.iter())
    ))
}

fn format_list<'a>(names: impl Iterator<Item = &'a String>) -> String {
    format!(
        "[{}]",
        crate::util::text::clip(
            &names.map(String::as_str).collect::<Vec<_>>().join(", "),
            200
        )
    )
}
