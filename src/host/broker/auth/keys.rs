//! Loads or creates the broker's secrets: the key that signs tokens, and the admin token.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use ring::signature::{Ed25519KeyPair, KeyPair};

use crate::host::broker::lock;
use crate::protocol::Refusal;
use crate::protocol::token::Claims;
use crate::util::{crypto, files};

pub const ADMIN_TOKEN: &str = "admin.token";

const CACHED_TOKENS: usize = 1024;

pub struct Signer {
    key: Ed25519KeyPair,
    /// A cache of tokens whose signature is valid. Expiry, epoch and revocation are not cached,
    /// because they can change.
    verified: Mutex<HashMap<Box<str>, Arc<Claims>>>,
}

impl Signer {
    pub fn open(state: &Path) -> Result<Self> {
        let path = state.join("broker.key");
        let text = read_or_create(&path)?;
        // The file holds the seed, which may be followed by the public key.
        let key = hex::decode(text)
            .ok()
            .filter(|bytes| matches!(bytes.len(), 32 | 64))
            .and_then(|bytes| Ed25519KeyPair::from_seed_unchecked(&bytes[..32]).ok())
            .with_context(|| {
                format!(
                    "{} is not an Ed25519 key in hex; remove it, which invalidates every token",
                    path.display()
                )
            })?;
        let signer = Self {
            key,
            verified: Mutex::default(),
        };
        let public = state.join("broker.pub");
        if read_optional(&public)? != Some(signer.public_hex()) {
            files::write_synced(&public, signer.public_hex().as_bytes())?;
        }
        Ok(signer)
    }

    pub fn public_hex(&self) -> String {
        hex::encode(self.key.public_key())
    }

    pub fn sign(&self, claims: &Claims) -> String {
        claims.sign(&self.key)
    }

    pub fn verify(&self, token: &str) -> Result<Arc<Claims>, Refusal> {
        if let Some(claims) = lock(&self.verified).get(token) {
            return Ok(claims.clone());
        }
        let claims = Arc::new(Claims::verify(token, self.key.public_key().as_ref())?);
        let mut verified = lock(&self.verified);
        if verified.len() >= CACHED_TOKENS {
            verified.clear();
        }
        verified.insert(token.into(), claims.clone());
        Ok(claims)
    }
}

pub fn admin_token(state: &Path) -> Result<String> {
    let path = state.join(ADMIN_TOKEN);
    let token = read_or_create(&path)?;
    ensure!(
        token.len() >= 32,
        "{} is too short to be a secret; remove it to get a new one",
        path.display()
    );
    Ok(token)
}

pub fn read_optional(path: &Path) -> Result<Option<String>> {
    match std::fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read
            .map(Some)
            .with_context(|| format!("cannot read {}", path.display())),
    }
}

fn read_or_create(path: &Path) -> Result<String> {
    if let Some(text) = read_optional(path)? {
        return Ok(text.trim().to_owned());
    }
    let secret = crypto::random_hex::<32>();
    files::write_synced(path, secret.as_bytes())?;
    Ok(secret)
}
