//! Tests of the `/llm` proxy.

use std::io::Write;
use std::sync::{Mutex, mpsc};

use flate2::write::GzEncoder;
use serde_json::json;

use crate::support::*;

const MESSAGES: &str = "POST /llm/v1/messages";

#[test]
fn the_clients_credentials_are_swapped_for_the_key() {
    let instance = Instance::start(Mock::always_ok());
    let worker = instance.enrol("worker");
    let token = worker.obtain("llm", "generate");
    let (bearer, echo) = (
        format!("authorization: Bearer {token}"),
        format!("user-agent: {token}"),
    );
    let theirs = [
        "x-api-key: theirs",
        "cookie: theirs",
        "proxy-authorization: theirs",
        "anthropic-api-key: theirs",
        "x-http-method-override: theirs",
    ];
    let headers = [
        &[&*bearer, &echo, "anthropic-beta: a", "anthropic-beta: b"],
        &theirs[..],
    ]
    .concat();
    worker
        .send(
            "POST /llm/v1/messages?beta=true",
            &headers,
            r#"{"model": "m"}"#,
        )
        .ok();
    let seen = instance.mock.last();
    assert_eq!(
        (seen.route(), &*seen.body),
        ("POST /api/v1/messages?beta=true", r#"{"model": "m"}"#)
    );
    assert_eq!(seen.header("x-api-key"), Some(API_KEY));
    assert_eq!(seen.header("anthropic-version"), Some("2023-06-01"));
    assert_eq!(seen.header("content-length"), Some("14"));
    assert_eq!(seen.head.matches("anthropic-beta").count(), 2);
    assert!(
        !seen.head.contains("theirs") && !seen.head.contains(&token),
        "{}",
        seen.head
    );

    worker
        .send(MESSAGES, &[&bearer, "anthropic-version: 2030-01-01"], "{}")
        .ok();
    assert_eq!(
        instance.mock.last().header("anthropic-version"),
        Some("2030-01-01")
    );
}

#[test]
fn the_proxy_requires_the_callers_own_llm_token() {
    let instance = Instance::start(Mock::always_ok());
    let manager = instance.manager();
    manager.send(MESSAGES, &[], "{}").refused(403, "no-token");
    let for_a_tool = format!("authorization: Bearer {}", manager.obtain("ext", "read"));
    manager
        .send(MESSAGES, &[&for_a_tool], "{}")
        .refused(403, "wrong-tool");
    manager
        .send(MESSAGES, &[&instance.enrol("worker").llm_header()], "{}")
        .refused(403, "wrong-holder");
    assert_eq!(instance.mock.seen().len(), 0);
}

#[test]
fn only_the_inference_routes_pass() {
    let instance = Instance::start(Mock::always_ok());
    let bearer = instance.manager().llm_header();
    let send = |route: &str| {
        instance
            .manager()
            .send(&route.replacen(' ', " /llm", 1), &[&bearer], "")
    };
    for route in [
        "POST /v1/files",
        "GET /v1/files",
        "DELETE /v1/models/m",
        "GET /v1/messages",
        "POST /v1/messages/batches",
        "POST /v1/messages/../files",
        "GET /v1/models/..",
        "GET /v1/models/%2e%2e%2ffiles",
        "GET /v1/models/m/../../files",
        "POST //v1/messages",
        "POST /v1/messages;x",
        "POST ",
    ] {
        send(route).refused(403, "llm-route-not-allowed");
    }
    assert_eq!(instance.mock.seen().len(), 0);
    for route in [
        "POST /v1/messages",
        "POST /v1/messages/count_tokens",
        "GET /v1/models",
        "GET /v1/models/m-4.5",
    ] {
        send(route).ok();
        assert_eq!(
            instance.mock.last().route(),
            route.replacen(' ', " /api", 1)
        );
    }
}

#[test]
fn a_redirect_is_not_followed() {
    let elsewhere = Mock::always_ok();
    let location = format!("location: http://127.0.0.1:{}/\r\n", elsewhere.port);
    let instance = Instance::start(Mock::new(move |_, out| {
        out.answer("307 Temporary Redirect", &location, "")
    }));
    let reply = instance
        .manager()
        .send(MESSAGES, &[&instance.manager().llm_header()], "{}");
    reply.refused(502, "upstream-unavailable");
    assert_eq!(
        (reply.header("location"), elsewhere.seen().len()),
        (None, 0)
    );
}

#[test]
fn an_upstream_that_echoes_the_key_does_not_give_it_away() {
    let instance = Instance::start(Mock::new(|seen, out| {
        let key = seen.header("x-api-key").unwrap();
        let headers = format!("x-debug: got {key}!\r\nx-{key}: 1\r\nrequest-id: r1\r\n");
        out.answer(
            &format!("401 Bad {key}"),
            &headers,
            &format!("{key} is bad: {key}"),
        )
    }));
    let reply = instance
        .manager()
        .send(MESSAGES, &[&instance.manager().llm_header()], "{}");
    assert_eq!(
        (reply.status, reply.header("request-id")),
        (401, Some("r1"))
    );
    assert_has(&reply.body, "* is bad: *");
    assert!(!format!("{reply:?}").contains(API_KEY), "{reply:?}");
}

fn ask(instance: &Instance) -> Reply {
    instance
        .manager()
        .send(MESSAGES, &[&instance.manager().llm_header()], "{}")
}

fn masked() -> String {
    "*".repeat(API_KEY.len())
}

#[test]
fn the_key_is_masked_in_a_successful_reply() {
    let instance = Instance::start(Mock::new(|_, out| {
        out.answer("200 OK", "", &format!("a {API_KEY} sk-"))
    }));
    assert_eq!(ask(&instance).body, format!("a {} sk-", masked()));
}

#[test]
fn the_key_is_masked_across_chunks_and_only_its_start_is_held_back() {
    let (next, wanted) = mpsc::channel::<String>();
    let wanted = Mutex::new(wanted);
    let instance = Instance::start(Mock::new(move |_, out| {
        out.begin_events()?;
        out.event("data: first\n\n")?;
        wanted
            .lock()
            .unwrap()
            .iter()
            .try_for_each(|event| out.event(&event))
    }));
    let mut stream = instance
        .manager()
        .stream(MESSAGES, &[&instance.manager().llm_header()], "{}");
    for (start, end) in (1..API_KEY.len()).map(|cut| API_KEY.split_at(cut)) {
        next.send(format!("event: error\ndata: key={start}"))
            .unwrap();
        assert_eq!(stream.chunk().unwrap().unwrap(), "event: error\ndata: key=");
        next.send(format!("{end}\n\n")).unwrap();
        assert_eq!(
            stream.chunk().unwrap().unwrap(),
            format!("{}\n\n", masked())
        );
    }
}

#[test]
fn the_key_is_masked_in_a_gzipped_reply() {
    for status in ["401 Unauthorized", "200 OK"] {
        let instance = Instance::start(Mock::new(move |_, out| {
            let mut gzip = GzEncoder::new(Vec::new(), Default::default());
            gzip.write_all(format!("bad key {API_KEY}. ").repeat(10_000).as_bytes())?;
            let body = gzip.finish()?;
            let length = body.len();
            out.write(&format!(
                "HTTP/1.1 {status}\r\ncontent-encoding: gzip\r\ncontent-length: {length}\r\n\r\n"
            ))?;
            out.write_bytes(&body)
        }));
        let reply = ask(&instance);
        assert_eq!(
            (&*reply.status.to_string(), reply.header("content-encoding")),
            (&status[..3], None)
        );
        assert!(
            reply.body == format!("bad key {}. ", masked()).repeat(10_000),
            "{:.100}",
            reply.body
        );
        assert_eq!(
            instance.mock.last().header("accept-encoding"),
            Some("identity")
        );
    }
}

#[test]
fn a_gzipped_stream_is_not_delayed_and_its_truncation_is_an_error() {
    let (finish, finished) = mpsc::channel();
    let finished = Mutex::new(finished);
    let instance = Instance::start(Mock::new(move |_, out| {
        out.write(
            "HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\ntransfer-encoding: chunked\r\n\r\n",
        )?;
        let mut gzip = GzEncoder::new(Vec::new(), Default::default());
        gzip.write_all(b"data: first\n\n")?;
        gzip.flush()?;
        out.write_chunk(gzip.get_ref())?;
        finished
            .lock()
            .unwrap()
            .iter()
            .try_for_each(|()| out.event(""))
    }));
    let mut stream = instance
        .manager()
        .stream(MESSAGES, &[&instance.manager().llm_header()], "{}");
    finish.send(()).unwrap();
    stream.assert_broken();
}

#[test]
fn a_reply_in_an_encoding_that_the_broker_cannot_read_is_refused() {
    for headers in [
        "content-encoding: br\r\ntransfer-encoding: chunked",
        "content-encoding: gzip\r\ncontent-encoding: gzip\r\ntransfer-encoding: chunked",
        "transfer-encoding: gzip, chunked",
    ] {
        let instance = Instance::start(Mock::new(move |_, out| {
            out.write(&format!(
                "HTTP/1.1 200 OK\r\n{headers}\r\n\r\n1\r\nx\r\n0\r\n\r\n"
            ))
        }));
        ask(&instance).refused(502, "upstream-unavailable");
    }
}

#[test]
fn a_placeholder_key_does_not_damage_the_models_text() {
    let instance = Instance::new(Mock::new(|_, out| {
        out.answer("200 OK", "", "run ollama serve")
    }));
    instance.write("key", "ollama", 0o600);
    assert_eq!(ask(&instance.started()).body, "run ollama serve");
}

#[test]
fn each_event_arrives_before_the_next_is_sent() {
    let (next, wanted) = mpsc::channel::<&str>();
    let wanted = Mutex::new(wanted);
    let instance = Instance::start(Mock::new(move |_, out| {
        out.begin_events()?;
        out.event("data: first\n\n")?;
        wanted
            .lock()
            .unwrap()
            .iter()
            .try_for_each(|event| out.event(event))
    }));
    let mut stream = instance
        .manager()
        .stream(MESSAGES, &[&instance.manager().llm_header()], "{}");
    // A new epoch invalidates tokens, but does not cut a reply that has begun.
    instance.admin("POST /bump-epoch", json!({})).ok();
    for event in ["data: second\n\n", "data: third\n\n", ""] {
        next.send(event).unwrap();
        assert_eq!(stream.chunk().unwrap().unwrap_or_default(), event);
    }
}

#[test]
fn an_upstream_abort_is_an_error_after_what_did_arrive() {
    let instance = Instance::start(Mock::new(|_, out| {
        out.write("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\nd\r\ndata: first\n\n\r\n")?;
        Err(std::io::ErrorKind::Other.into())
    }));
    instance
        .manager()
        .stream(MESSAGES, &[&instance.manager().llm_header()], "{}")
        .assert_broken();

    instance.write_bootstrap("worker");
    let (_gateway, port) = instance.gateway(&[]);
    let mut stream = Connection::plain(port).unwrap();
    stream.request(MESSAGES, &[], "{}").unwrap();
    assert_has(&stream.head().unwrap(), "200 OK");
    assert_eq!(stream.chunk().unwrap().unwrap(), "data: first\n\n");
    stream.assert_broken();
}

#[test]
fn with_a_subscription_there_is_no_proxy() {
    let mut instance = Instance::new(Mock::always_ok());
    let broker = instance.config["broker"].as_object_mut().unwrap();
    broker.retain(|key, _| key != "api_key_file" && key != "llm_upstream");
    broker.insert("llm_auth".into(), json!("subscription"));
    instance.config["manager"]["credential_file"] = json!("key");
    instance.restart();
    instance
        .manager()
        .post("/request", json!({ "tool": "llm", "op": "generate" }))
        .refused(403, "llm-disabled");
    instance
        .manager()
        .send(MESSAGES, &[], "{}")
        .refused(403, "llm-disabled");
}

/// An HTTPS upstream, whose certificate the instance's own CA has signed.
#[test]
fn the_key_goes_over_tls_only_to_an_upstream_that_the_host_trusts() {
    let mut instance = Instance::start(Mock::always_ok());
    let key = new_key();
    let upstream = Mock::with_tls(&instance.certify("api", &key, -600, 600), &key);
    instance.config["broker"]["llm_upstream"] =
        json!(format!("https://127.0.0.1:{}", upstream.port));
    let bearer = instance.manager().llm_header();
    instance.write(
        "trusted.pem",
        &Instance::start(Mock::always_ok()).ca(),
        0o600,
    );
    instance.restart();
    instance
        .manager()
        .send(MESSAGES, &[&bearer], "{}")
        .refused(502, "upstream-unavailable");
    assert_eq!(upstream.seen().len(), 0);

    instance.write("trusted.pem", &instance.ca(), 0o600);
    instance.restart();
    instance.manager().send(MESSAGES, &[&bearer], "{}").ok();
    assert_eq!(upstream.last().header("x-api-key"), Some(API_KEY));
}
