//! Tests of minting, and of which calls a token allows.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use ring::signature::{ED25519, Ed25519KeyPair, UnparsedPublicKey};
use serde_json::{Value, json};

use crate::support::*;

fn open(token: &str) -> [Vec<u8>; 2] {
    let envelope: Value = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(token).unwrap()).unwrap();
    ["p", "s"].map(|key| STANDARD.decode(envelope[key].as_str().unwrap()).unwrap())
}

fn close(payload: &[u8], signature: &[u8]) -> String {
    URL_SAFE_NO_PAD.encode(
        json!({ "p": STANDARD.encode(payload), "s": STANDARD.encode(signature) }).to_string(),
    )
}

fn claims(token: &str) -> Value {
    serde_json::from_slice(&open(token)[0]).unwrap()
}

fn hours_left(token: &str) -> i64 {
    (claims(token)["x"].as_i64().unwrap() / 1_000_000_000 - jiff::Timestamp::now().as_second()
        + 1800)
        / 3600
}

#[test]
fn a_token_has_the_documented_format() {
    let instance = Instance::start(Mock::always_ok());
    let wanted = json!({ "tool": "ext", "op": "read", "bound_to": "worker", "constraints": { "table": "A" } });
    let token = instance.manager().mint(wanted);
    let [payload, signature] = open(&token);
    let public = hex::decode(instance.read(".lever-state/broker.pub")).unwrap();
    UnparsedPublicKey::new(&ED25519, public)
        .verify(&payload, &signature)
        .unwrap();
    let got = claims(&token);
    let constraints = json!([{ "Key": "table", "Value": "A" }]);
    assert_eq!(
        got,
        json!({ "i": got["i"], "a": "worker", "t": "ext", "o": "read", "c": constraints, "x": got["x"], "e": 0, "m": "manager" })
    );
    assert_eq!(hex::decode(got["i"].as_str().unwrap()).unwrap().len(), 16);
    assert_eq!(hours_left(&token), 24);
    let plain = instance
        .manager()
        .mint(json!({ "tool": "ext", "op": "read", "bound_to": "", "constraints": null }));
    assert_eq!(claims(&plain).get("c"), None);
}

#[test]
fn a_token_with_fewer_or_further_claims_is_read() {
    let instance = Instance::start(Mock::always_ok());
    let seed = hex::decode(instance.read(".lever-state/broker.key")).unwrap();
    let payload =
        json!({ "i": "0", "a": "worker", "t": "ext", "o": "read", "x": i64::MAX, "e": 0, "z": 1 })
            .to_string();
    let signature = Ed25519KeyPair::from_seed_unchecked(&seed)
        .unwrap()
        .sign(payload.as_bytes());
    instance
        .enrol("worker")
        .read(&close(payload.as_bytes(), signature.as_ref()))
        .ok();
}

#[test]
fn obtaining_and_delegating_do_not_imply_each_other() {
    let instance = Instance::start(Mock::always_ok());
    let (manager, worker) = (instance.manager(), instance.enrol("worker"));
    let ask = |who: &Client, op, to| {
        who.post(
            "/request",
            json!({ "tool": "ext", "op": op, "bound_to": to }),
        )
    };
    ask(manager, "find", "manager").ok();
    ask(manager, "find", "worker").refused(403, "no-grant");
    ask(manager, "write", "worker").ok();
    ask(manager, "write", "").refused(403, "no-grant");
    ask(manager, "write", "other").refused(403, "no-grant");
    for to in ["", "worker", "manager", "other"] {
        ask(&worker, "read", to).refused(403, "no-grant");
    }
}

#[test]
fn a_request_that_could_mint_a_wider_token_than_was_meant_is_refused() {
    let instance = Instance::start(Mock::always_ok());
    let long = format!(
        r#""tool":"ext","op":"read","constraints":{{"a":"{}"}}"#,
        "x".repeat(9000)
    );
    for (fields, status, reason) in [
        (
            r#""tool":"ext","op":"read","constraint":{"table":"A"}"#,
            400,
            "malformed",
        ),
        (
            r#""tool":"ext","op":"read","constraints":{"n":5}"#,
            400,
            "malformed",
        ),
        (
            r#""tool":"ext","op":"read","constraints":{"n":null}"#,
            400,
            "malformed",
        ),
        (
            r#""tool":"ext","op":"read","constraints":{"n":"1","n":"2"}"#,
            400,
            "ambiguous-json",
        ),
        (
            r#""tool":"ext","op":"read","constraints":{"n":"1"},"constraints":null"#,
            400,
            "ambiguous-json",
        ),
        (
            r#""tool":"ext","op":"read","constraints":{"table":"C"}"#,
            403,
            "value-not-allowed",
        ),
        (
            r#""tool":"ext","op":"read","constraints":{"_capability":"x"}"#,
            403,
            "constraint-not-allowed",
        ),
        (
            r#""tool":"ext","op":"find","constraints":{"owner":"x"}"#,
            403,
            "constraint-not-allowed",
        ),
        (
            r#""tool":"llm","op":"generate","constraints":{"model":"small"}"#,
            403,
            "constraint-not-allowed",
        ),
        (r#""tool":"ext","op":"*""#, 403, "unknown-operation"),
        (r#""tool":"nope","op":"read""#, 403, "unknown-tool"),
        (&long, 413, "too-large"),
    ] {
        instance
            .manager()
            .send("POST /request", &[], &format!("{{{fields}}}"))
            .refused(status, reason);
    }
}

#[test]
fn each_invalid_token_is_refused_with_its_reason_before_the_tool() {
    let instance = Instance::start(Mock::always_ok());
    let manager = instance.manager();
    let good = manager.obtain("ext", "read");
    manager.read(&good).ok();
    let mut altered = claims(&good);
    altered["x"] = i64::MAX.into();
    for (token, reason) in [
        (String::new(), "no-token"),
        ("junk".into(), "malformed-token"),
        (
            close(altered.to_string().as_bytes(), &open(&good)[1]),
            "bad-signature",
        ),
        (
            Instance::start(Mock::always_ok())
                .manager()
                .obtain("ext", "read"),
            "bad-signature",
        ),
        (
            manager.mint(json!({ "tool": "ext", "op": "read", "bound_to": "worker" })),
            "wrong-holder",
        ),
        (manager.obtain("notes", "*"), "wrong-tool"),
        (manager.obtain("llm", "generate"), "wrong-tool"),
        (manager.obtain("ext", "find"), "wrong-operation"),
        (
            manager.mint(json!({ "tool": "ext", "op": "read", "ttl_seconds": 0 })),
            "expired",
        ),
        (
            manager.mint(json!({ "tool": "ext", "op": "read", "constraints": { "table": "B" } })),
            "constraint-unmet",
        ),
    ] {
        manager.read(&token).refused(403, reason);
    }
    // The broker has cached the signature of `good` by now. The cache must not skip any other
    // check.
    instance
        .enrol("worker")
        .read(&good)
        .refused(403, "wrong-holder");
    assert_eq!(instance.mock.seen().len(), 1);
}

#[test]
fn a_ttl_can_only_shorten() {
    let instance = Instance::start(Mock::always_ok());
    let hours = |ttl: u64| {
        hours_left(
            &instance
                .manager()
                .mint(json!({ "tool": "ext", "op": "read", "ttl_seconds": ttl })),
        )
    };
    assert_eq!([hours(7200), hours(u64::MAX)], [2, 24]);
}

#[test]
fn a_constraint_compares_a_top_level_scalar_by_its_text() {
    let instance = Instance::start(Mock::always_ok());
    for (wanted, arguments, passes) in [
        ("10", r#""n":10"#, true),
        ("10", r#""n":"1\u0030""#, true),
        ("true", r#""n":true"#, true),
        ("10", r#""n":10.0"#, false),
        ("10", r#""n":[10]"#, false),
        ("10", r#""m":{"n":10}"#, false),
        ("null", r#""n":null"#, false),
        ("", r#""m":1"#, false),
        ("9007199254740993", r#""n":9007199254740992"#, false),
    ] {
        let token = instance
            .manager()
            .mint(json!({ "tool": "notes", "op": "*", "constraints": { "n": wanted } }));
        let body = call_body("any", json!({ "X": 0 }), &token).replace(r#""X":0"#, arguments);
        let reply = instance.manager().send("POST /mcp/notes/", &[], &body);
        if passes {
            drop(reply.ok())
        } else {
            reply.refused(403, "constraint-unmet")
        }
    }
}

#[test]
fn allowed_values_bind_a_token_with_no_constraint() {
    let instance = Instance::start(Mock::always_ok());
    let manager = instance.manager();
    for (op, argument) in [("read", "table"), ("find", "source")] {
        let token = manager.obtain("ext", op);
        for value in [json!("C"), json!("a"), json!(["A"]), json!(null)] {
            manager
                .call("ext", op, json!({ argument: value }), &token)
                .refused(403, "value-not-allowed");
        }
        manager
            .call("ext", op, json!({}), &token)
            .refused(403, "value-not-allowed");
        manager
            .call("ext", op, json!({ argument: "B" }), &token)
            .ok();
    }
    // `write` does not declare the key, so a call to `write` may omit the argument.
    let (worker, token) = (
        instance.enrol("worker"),
        manager.mint(json!({ "tool": "ext", "op": "write", "bound_to": "worker" })),
    );
    worker.call("ext", "write", json!({}), &token).ok();
    worker
        .call("ext", "write", json!({ "table": "C" }), &token)
        .refused(403, "value-not-allowed");
    worker
        .call("ext", "write", json!({ "Table": "C" }), &token)
        .refused(400, "ambiguous-json");
    assert_eq!(instance.mock.seen().len(), 3);
}

#[test]
fn a_listed_argument_cannot_be_left_out_under_its_mapped_name() {
    let mut instance = Instance::new(Mock::always_ok());
    instance.config["broker"]["tools"][0]["operations"][0]["caveat_param"] =
        json!({ "which": "table" });
    instance.restart();
    let token = instance.manager().obtain("ext", "read");
    instance
        .manager()
        .call("ext", "read", json!({}), &token)
        .refused(403, "value-not-allowed");
    instance.manager().read(&token).ok();
}

#[test]
fn a_coarse_grant_covers_any_operation() {
    let instance = Instance::start(Mock::always_ok());
    let token = instance.manager().obtain("notes", "append");
    assert_eq!(claims(&token)["o"], "*");
    instance
        .manager()
        .call("notes", "erase", json!({}), &token)
        .ok();
    instance
        .enrol("worker")
        .post("/request", json!({ "tool": "notes", "op": "*" }))
        .refused(403, "no-grant");
}
