//! Tests of `lever-agent`: enrolment, the gateway and the capability server.

use std::io::Write;

use serde_json::{Value, json};

use crate::support::*;

fn send_via_gateway(port: u16, route: &str, headers: &[&str]) -> Reply {
    Connection::plain(port)
        .unwrap()
        .exchange(route, headers, "{}")
        .unwrap()
}

/// Saves an identity for the worker that is valid between `from` and `to`, in seconds from now.
fn save_identity(instance: &Instance, from: i64, to: i64) -> String {
    let key = new_key();
    let saved = json!({ "version": 1, "cert": instance.certify("worker", &key, from, to), "key": key.serialize_pem() });
    std::fs::create_dir_all(instance.path("id")).unwrap();
    instance.write("id/identity.json", &saved.to_string(), 0o600);
    saved.to_string()
}

#[test]
fn enrol_keeps_a_working_identity_and_replaces_a_lapsed_one() {
    let instance = Instance::start(Mock::always_ok());
    assert_has(&exits(2, instance.lever_agent(&["enrol"])), "--bootstrap");
    instance.write_bootstrap("worker");
    exits(0, instance.lever_agent(&["enrol"]));
    let first = instance.read("id/identity.json");
    assert_has(&first, "BEGIN CERTIFICATE");
    exits(0, instance.lever_agent(&["enrol"]));
    assert_eq!(instance.read("id/identity.json"), first);

    let lapsed = save_identity(&instance, -600, -60);
    assert_has(&exits(1, instance.lever_agent(&["enrol"])), "ticket-spent");
    instance.write_bootstrap("worker");
    exits(0, instance.lever_agent(&["enrol"]));
    assert_ne!(instance.read("id/identity.json"), lapsed);
    instance.revoke("worker");
    assert_has(&exits(1, instance.lever_agent(&["enrol"])), "revoked");
}

#[test]
fn a_client_of_the_gateway_survives_a_new_epoch_and_a_restart_but_not_revocation() {
    let mut instance = Instance::start(Mock::always_ok());
    instance.write_bootstrap("worker");
    let (_gateway, port) = instance.gateway(&[]);
    let ask = || {
        send_via_gateway(
            port,
            "POST /llm/v1/messages",
            &[
                "authorization: Bearer placeholder",
                "x-api-key: placeholder",
            ],
        )
    };
    ask().ok();
    ask().ok();
    instance.admin("POST /bump-epoch", json!({})).ok();
    ask().ok();
    instance.restart();
    ask().ok();
    let seen = instance.mock.seen();
    assert_eq!(seen.len(), 4);
    assert!(
        seen.iter()
            .all(|seen| seen.body == "{}" && !seen.head.contains("placeholder"))
    );
    assert_eq!(
        instance
            .audit()
            .iter()
            .filter(|entry| entry["route"] == "/request")
            .count(),
        2
    );
    send_via_gateway(port, "POST /llm/v1/files", &[]).refused(403, "llm-route-not-allowed");
    instance.revoke("worker");
    ask().refused(403, "revoked");
    instance.broker = None;
    ask().refused(502, "broker-unavailable");
}

#[test]
fn the_gateway_renews_at_half_life_and_then_shows_the_new_certificate() {
    let instance = Instance::start(Mock::always_ok());
    instance.write_bootstrap("worker");
    let planted = save_identity(&instance, 0, 6);
    let (_gateway, port) = instance.gateway(&[]);
    // This opens a connection with the old certificate, which must not be used after the renewal.
    send_via_gateway(port, "GET /tools", &[]).ok();
    eventually("it is renewed", || {
        instance.read("id/identity.json") != planted
    });
    let lapsed: Value = serde_json::from_str(&planted).unwrap();
    let key = rcgen::KeyPair::from_pem(lapsed["key"].as_str().unwrap()).unwrap();
    let old = instance.client(Some((lapsed["cert"].as_str().unwrap(), &key)));
    eventually("the old one is refused", || {
        old.try_send("GET /tools", &[], "").is_err()
    });
    send_via_gateway(port, "GET /tools", &[]).ok();
}

/// Enrols `agent`, and then puts a relay between the agent and the broker. The relay's connections
/// count the TLS handshakes.
fn enrol_behind_relay(instance: &Instance, agent: &str) -> Relay {
    instance.write_bootstrap(agent);
    exits(0, instance.lever_agent(&["enrol"]));
    let relay = Relay::plain(instance.port("jail_port"));
    let mut bootstrap: Value = serde_json::from_str(&instance.read("bootstrap.json")).unwrap();
    bootstrap["broker_url"] = json!(format!("https://127.0.0.1:{}", relay.port));
    instance.write("bootstrap.json", &bootstrap.to_string(), 0o600);
    relay
}

#[test]
fn the_gateway_reuses_its_connections_to_the_broker() {
    let instance = Instance::start(Mock::always_ok());
    let relay = enrol_behind_relay(&instance, "worker");
    let (_gateway, port) = instance.gateway(&[]);
    (0..30).for_each(|_| drop(send_via_gateway(port, "POST /llm/v1/messages", &[]).ok()));
    assert!(
        relay.opened().len() <= 5,
        "{} handshakes",
        relay.opened().len()
    );

    // The broker refuses a stale token before it reads the body, and then closes that connection.
    for size in [20_000, 40_000, 100_000, 1 << 20].repeat(5) {
        instance.admin("POST /bump-epoch", json!({})).ok();
        Connection::plain(port)
            .unwrap()
            .exchange("POST /llm/v1/messages", &[], &" ".repeat(size))
            .unwrap()
            .ok();
    }
}

#[test]
fn the_capability_server_reuses_its_connection_until_the_certificate_changes() {
    let instance = Instance::start(Mock::always_ok());
    let relay = enrol_behind_relay(&instance, "worker");
    let (mut server, mut lines) = Running::piped(&mut instance.lever_agent(&["serve-capability"]));
    let mut stdin = server.0.stdin.take().unwrap();
    let mut mint = || {
        let params = json!({ "name": "request", "arguments": { "tool": "llm", "op": "generate" } });
        writeln!(
            stdin,
            "{}",
            json!({ "id": 1, "method": "tools/call", "params": params })
        )
        .unwrap();
        assert_has(&lines.next().unwrap(), r#""isError":false"#);
    };
    (0..20).for_each(|_| mint());
    let handshakes = relay.opened().len();
    assert!(handshakes <= 3, "{handshakes} handshakes");
    save_identity(&instance, -600, 600);
    mint();
    assert_eq!(relay.opened().len(), handshakes + 1);
}

#[test]
fn a_stream_outlasts_renewals() {
    let (go, wait) = std::sync::mpsc::channel();
    let wait = std::sync::Mutex::new(wait);
    let instance = Instance::start(Mock::new(move |_, out| {
        out.begin_events()?;
        wait.lock()
            .unwrap()
            .iter()
            .try_for_each(|event| out.event(event))
    }));
    instance.write_bootstrap("worker");
    let (_gateway, port) = instance.gateway(&["--renew-every", "100ms"]);
    let mut stream = Connection::plain(port).unwrap();
    stream.request("POST /llm/v1/messages", &[], "{}").unwrap();
    stream.head().unwrap();
    for _ in 0..3 {
        let held = instance.read("id/identity.json");
        eventually("it is renewed", || {
            instance.read("id/identity.json") != held
        });
        go.send("data: more\n\n").unwrap();
        assert_eq!(stream.chunk().unwrap().unwrap(), "data: more\n\n");
    }
}

#[test]
fn the_gateway_listens_on_loopback_only() {
    let instance = Instance::new(Mock::always_ok());
    assert_has(
        &exits(
            2,
            instance.lever_agent(&["gateway", "--listen", "0.0.0.0:0"]),
        ),
        "loopback",
    );
}

#[test]
fn the_broker_is_trusted_by_a_clock_two_hours_behind() {
    #[derive(Debug)]
    struct Behind;
    impl rustls::time_provider::TimeProvider for Behind {
        fn current_time(&self) -> Option<rustls::pki_types::UnixTime> {
            let now = std::time::UNIX_EPOCH.elapsed().ok()?;
            Some(rustls::pki_types::UnixTime::since_unix_epoch(
                now - std::time::Duration::from_secs(7200),
            ))
        }
    }
    let instance = Instance::start(Mock::always_ok());
    let mut client = instance.enrol("worker");
    std::sync::Arc::make_mut(&mut client.tls).time_provider = std::sync::Arc::new(Behind);
    client.send("GET /tools", &[], "").ok();
}

#[test]
fn the_error_names_a_clock_that_is_too_far_off() {
    let instance = Instance::start(Mock::always_ok());
    instance.write_bootstrap("worker");
    for (from, to) in [(7200, 9000), (-9000, -7200)] {
        let key = new_key();
        let elsewhen = Mock::with_tls(&instance.certify("broker", &key, from, to), &key);
        let mut bootstrap: Value = serde_json::from_str(&instance.read("bootstrap.json")).unwrap();
        bootstrap["broker_url"] = json!(format!("https://127.0.0.1:{}", elsewhen.port));
        instance.write("bootstrap.json", &bootstrap.to_string(), 0o600);
        assert_has(
            &exits(1, instance.lever_agent(&["enrol"])),
            "`lever apply` sets it",
        );
    }
}

#[test]
fn the_capability_server_mints_and_never_drops_a_constraint() {
    let instance = Instance::start(Mock::always_ok());
    instance.write_bootstrap("manager");
    let (mut server, mut lines) = Running::piped(&mut instance.lever_agent(&["serve-capability"]));
    let mut stdin = server.0.stdin.take().unwrap();
    let mut call = |name: &str, arguments: Value| {
        writeln!(
            stdin,
            "{}",
            json!({ "jsonrpc": "2.0", "method": "notifications/initialized" })
        )
        .unwrap();
        let params = json!({ "name": name, "arguments": arguments });
        writeln!(
            stdin,
            "{}",
            json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params })
        )
        .unwrap();
        let result =
            serde_json::from_str::<Value>(&lines.next().unwrap()).unwrap()["result"].take();
        let text = result["content"][0]["text"].as_str().unwrap().to_owned();
        if result["isError"] == true {
            Err(text)
        } else {
            Ok(text)
        }
    };
    let arguments = json!({ "tool": "ext", "op": "read", "to": "worker", "constraints": { "table": "A" }, "limit": 5 });
    let token = call("delegate", arguments).unwrap();
    let key = new_key();
    let worker = instance.client(Some((&instance.certify("worker", &key, -600, 600), &key)));
    worker
        .call("ext", "read", json!({ "table": "A", "limit": 5 }), &token)
        .ok();
    worker.read(&token).refused(403, "constraint-unmet");

    call("request", json!({ "tool": "ext", "op": "read" })).unwrap();
    for (name, arguments, cause) in [
        (
            "request",
            json!({ "tool": "ext", "op": "write" }),
            "no-grant",
        ),
        (
            "request",
            json!({ "tool": "ext", "op": "read", "constraint": { "table": "A" } }),
            "must be a string",
        ),
        (
            "request",
            json!({ "tool": "ext", "op": "read", "constraints": { "table": ["A"] } }),
            "must be a string",
        ),
        (
            "request",
            json!({ "tool": "ext", "op": "read", "table": "A", "constraints": { "table": "B" } }),
            "twice",
        ),
        (
            "delegate",
            json!({ "tool": "ext", "op": "read" }),
            "give the argument `to`",
        ),
    ] {
        assert_has(&call(name, arguments).unwrap_err(), cause);
    }
    drop(stdin);
    assert!(server.0.wait().unwrap().success());
}
