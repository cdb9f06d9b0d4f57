//! The reason codes and messages with which the broker refuses a request.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The body of every reply that is not a success.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message} ({reason})")]
pub struct Refusal {
    pub reason: Reason,
    /// A sentence that tells the caller what to do. Unlike `reason`, the wording may change.
    pub message: String,
}

impl Refusal {
    /// Parses a reply's body. Returns `None` if the body is not a refusal.
    pub fn parse(body: &[u8]) -> Option<Self> {
        serde_json::from_slice(body).ok()
    }
}

/// The stable code of a refusal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    /// The route needs a client certificate.
    NoCertificate,
    /// The certificate failed the TLS handshake. It is seen only in the audit log.
    BadCertificate,
    /// The certificate ran out while its connection was open.
    CertificateExpired,
    /// The config does not declare that agent.
    UnknownAgent,
    /// The caller, or the agent that the request is for, is revoked.
    Revoked,
    /// Only the manager may do that.
    NotManager,
    /// The broker did not issue that ticket, or has restarted since.
    TicketUnknown,
    /// The ticket has been used.
    TicketSpent,
    /// The ticket is older than `broker.ticket_ttl`.
    TicketExpired,
    /// The CSR names another agent than the ticket.
    CnMismatch,
    /// The CSR is not a signed ECDSA P-256 request.
    BadCsr,
    /// The config declares no such tool.
    UnknownTool,
    /// The config declares no such operation for the tool.
    UnknownOperation,
    /// No `obtain` or `delegate` entry allows that token.
    NoGrant,
    /// The operation cannot be constrained by that key.
    ConstraintNotAllowed,
    /// The value is not among the tool's `allowed_values`.
    ValueNotAllowed,
    /// The call carries no token.
    NoToken,
    /// The text is not a token.
    MalformedToken,
    /// The token was altered, or signed by another broker.
    BadSignature,
    /// The token is bound to another agent.
    WrongHolder,
    /// The token is for another tool.
    WrongTool,
    /// The token is for another operation.
    WrongOperation,
    /// An argument is missing, or differs from the token's constraint.
    ConstraintUnmet,
    /// The token has run out.
    Expired,
    /// The token was minted before the last `bump-epoch`.
    StaleEpoch,
    /// The agent that delegated the token, or got the ticket, is revoked.
    DelegatorRevoked,
    /// The config no longer has the grant that the token was minted under.
    GrantWithdrawn,
    /// The broker does not pass that MCP method.
    MethodNotAllowed,
    /// The MCP session belongs to another agent.
    WrongSession,
    /// The path is not one of the model API's inference routes.
    LlmRouteNotAllowed,
    /// The broker holds no API key: none is configured, or `llm_auth` is `subscription`.
    LlmDisabled,
    /// `worker_to_worker` is off.
    MessagingDisabled,
    /// The recipient has too many unread messages from the caller.
    MailboxFull,
    /// The order does not fit what the worker is doing.
    WrongPhase,
    /// As many workers are running as `max_running_workers` allows.
    TooManyWorkers,
    /// The jail did not carry out the order.
    JailUnavailable,
    /// The body is not what the route takes.
    Malformed,
    /// Two JSON parsers could read the body differently, or it is a batch.
    AmbiguousJson,
    /// The JSON is nested too deeply, or has too many keys.
    TooComplex,
    /// The body is over the route's limit.
    TooLarge,
    /// The body did not arrive in time.
    TooSlow,
    /// The agent has too many requests in flight.
    TooManyRequests,
    /// There is no such route.
    UnknownRoute,
    /// The route takes another HTTP method.
    WrongHttpMethod,
    /// The tool did not answer.
    ToolUnavailable,
    /// The model API did not answer, or answered with a redirect.
    UpstreamUnavailable,
    /// The agent's gateway could not reach the broker.
    BrokerUnavailable,
    /// The admin route needs the text of `admin.token`.
    BadAdminToken,
    /// This broker process has already issued the manager's ticket.
    AlreadyBootstrapped,
    /// A tool's registration disagrees with the config.
    RegistrationMismatch,
    /// The config on disk cannot be applied to the running broker.
    BadConfig,
    /// A change could not be written to the state directory.
    NotSaved,
    /// The broker failed.
    Internal,
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal {
            reason: self,
            message: message.into(),
        }
    }

    pub fn status(self) -> u16 {
        match self {
            Self::Malformed
            | Self::AmbiguousJson
            | Self::TooComplex
            | Self::BadCsr
            | Self::BadConfig => 400,
            Self::UnknownRoute => 404,
            Self::WrongHttpMethod => 405,
            Self::TooSlow => 408,
            Self::WrongPhase | Self::TooManyWorkers => 409,
            Self::TooLarge => 413,
            Self::TooManyRequests | Self::MailboxFull => 429,
            Self::NotSaved | Self::Internal => 500,
            Self::ToolUnavailable
            | Self::UpstreamUnavailable
            | Self::BrokerUnavailable
            | Self::JailUnavailable => 502,
            _ => 403,
        }
    }
}

/// Truncates and escapes text that a caller sent, for use in a refusal's message.
pub fn quoted(text: &str) -> String {
    format!("{:?}", crate::util::text::clip(text, 64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_reason_under_its_status() {
        let schema = schemars::schema_for!(Reason);
        for variant in schema.get("oneOf").unwrap().as_array().unwrap() {
            let reason: Reason = serde_json::from_value(variant["const"].clone()).unwrap();
            let (start, code) = (format!("| {} |", reason.status()), format!("`{reason}`"));
            let mut rows = include_str!("../../docs/broker.md").lines();
            assert!(
                rows.any(|row| row.starts_with(&start) && row.contains(&code)),
                "{start} {code}"
            );
        }
    }
}
