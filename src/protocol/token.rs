//! Capability tokens: signed claims, bound to one agent.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use ring::signature::{ED25519, Ed25519KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use super::{Reason, Refusal, quoted};

/// The longest token that is minted or read, in bytes.
pub const MAX_LEN: usize = 8192;

/// Every token starts with this text, which is `{"p":"` in base64.
pub const PREFIX: &str = "eyJwIjoi";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claims {
    #[serde(rename = "i")]
    pub id: String,
    #[serde(rename = "a")]
    pub holder: String,
    #[serde(rename = "t")]
    pub tool: String,
    #[serde(rename = "o")]
    pub op: String,
    #[serde(rename = "c", default, skip_serializing_if = "Vec::is_empty")]
    pub constraints: Vec<Constraint>,
    /// Unix nanoseconds.
    #[serde(rename = "x")]
    pub expires: i64,
    #[serde(rename = "e", default)]
    pub epoch: u64,
    /// The agent that asked for the token: the holder, or whoever delegated it.
    #[serde(rename = "m", default, skip_serializing_if = "Option::is_none")]
    pub minter: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Constraint {
    pub key: String,
    pub value: String,
}

impl Claims {
    pub fn sign(&self, key: &Ed25519KeyPair) -> String {
        let payload = serde_json::to_vec(self).expect("claims are strings and integers");
        let signature = STANDARD.encode(key.sign(&payload));
        URL_SAFE_NO_PAD.encode(format!(
            r#"{{"p":"{}","s":"{signature}"}}"#,
            STANDARD.encode(&payload)
        ))
    }

    /// Verifies the signature against `public_key`, and returns the claims. Use [`Self::covers`] to
    /// check whether the claims allow a call.
    pub fn verify(token: &str, public_key: &[u8]) -> Result<Self, Refusal> {
        let malformed = || {
            Reason::MalformedToken
                .because("that is not a token; pass the text from /request unchanged")
        };
        let (payload, signature) = decode_envelope(token).ok_or_else(malformed)?;
        UnparsedPublicKey::new(&ED25519, public_key)
            .verify(&payload, &signature)
            .map_err(|_| {
                Reason::BadSignature
                    .because("this broker did not sign that token; request a new one")
            })?;
        serde_json::from_slice(&payload).map_err(|_| malformed())
    }

    /// Checks the holder, tool, operation, expiry and epoch. The caller must check the constraints
    /// and revocation.
    pub fn covers(&self, caller: &str, tool: &str, op: &str, epoch: u64) -> Result<(), Refusal> {
        let (reason, problem) = if self.holder != caller {
            (
                Reason::WrongHolder,
                format!("is bound to {}, not to you", quoted(&self.holder)),
            )
        } else if self.tool != tool {
            (
                Reason::WrongTool,
                format!(
                    "is for the tool {}, not {}",
                    quoted(&self.tool),
                    quoted(tool)
                ),
            )
        } else if self.op != op {
            (
                Reason::WrongOperation,
                format!(
                    "is for the operation {}, not {}",
                    quoted(&self.op),
                    quoted(op)
                ),
            )
        } else if self.expires <= now() {
            (Reason::Expired, "has expired".to_owned())
        } else if self.epoch < epoch {
            (
                Reason::StaleEpoch,
                format!("is from epoch {}, and this is epoch {epoch}", self.epoch),
            )
        } else {
            return Ok(());
        };
        Err(reason.because(format!("the token {problem}; request a new one")))
    }
}

/// The wall clock, in Unix nanoseconds.
pub fn now() -> i64 {
    let since = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default();
    since.as_nanos().try_into().unwrap_or(i64::MAX)
}

/// Decodes a token into its payload and signature, without verifying them.
fn decode_envelope(token: &str) -> Option<(Vec<u8>, Vec<u8>)> {
    #[derive(Deserialize)]
    struct Envelope {
        p: String,
        s: String,
    }
    if token.len() > MAX_LEN {
        return None;
    }
    let envelope: Envelope = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
    Some((
        STANDARD.decode(envelope.p).ok()?,
        STANDARD.decode(envelope.s).ok()?,
    ))
}
