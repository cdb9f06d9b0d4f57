//! Fuzzes token verification. Each input is tried as a token, as an envelope, and as signed claims.

#![no_main]

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use lever_fuzz::protocol::token::{Claims, MAX_LEN};
use ring::signature::{Ed25519KeyPair, KeyPair};

static KEY: LazyLock<Ed25519KeyPair> =
    LazyLock::new(|| Ed25519KeyPair::from_seed_unchecked(&[7; 32]).unwrap());

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let verify = |token: &str| Claims::verify(token, KEY.public_key().as_ref());
    // No input in the seed corpus is signed with this key, so an input that verifies is a forgery.
    assert!(verify(&String::from_utf8_lossy(data)).is_err());
    assert!(verify(&URL_SAFE_NO_PAD.encode(data)).is_err());

    let envelope =
        serde_json::json!({ "p": STANDARD.encode(data), "s": STANDARD.encode(KEY.sign(data)) });
    if let Ok(claims) = verify(&URL_SAFE_NO_PAD.encode(envelope.to_string())) {
        if claims.covers("worker", "db", "read", 1).is_ok() {
            assert!(
                claims.holder == "worker"
                    && claims.tool == "db"
                    && claims.op == "read"
                    && claims.epoch >= 1
            );
        }
        let again = claims.sign(&KEY);
        assert!(again.len() > MAX_LEN || verify(&again) == Ok(claims));
    }
});
