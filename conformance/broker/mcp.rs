//! Tests of the MCP proxy: a tool receives exactly what the broker checked.

use std::sync::{Mutex, mpsc};

use serde_json::{Value, json};

use crate::support::*;

const PING: &str = r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#;
const LIST: &str = r#"{"jsonrpc":"2.0","id":1,"method":"tools/list"}"#;
const LISTING: &str = r#"{"jsonrpc":"2.0","id":1,"result":{"tools":[{"name":"read","inputSchema":{"type":"object","properties":{"n":{"maximum":123456789012345678901234567890}},"required":["n"]}},{"name":"drop","inputSchema":{}},{"name":"write"}],"nextCursor":"c"}}"#;

#[test]
fn ambiguous_json_never_reaches_the_tool() {
    let instance = Instance::start(Mock::always_ok());
    let good = call_body(
        "read",
        json!({ "table": "A" }),
        &instance.manager().obtain("ext", "read"),
    );
    let send = |body: &str| instance.manager().send("POST /mcp/ext/", &[], body);
    send(&format!("[{good}]")).refused(400, "ambiguous-json");
    for (old, new) in [
        (r#""table":"A""#, r#""table":"C","table":"A""#),
        (r#""table":"A""#, r#""table":"A","t\u0061ble":"C""#),
        (r#""table":"A""#, r#""table":"A","Table":"C""#),
        (r#""table":"A""#, r#""TABLE":"C""#),
        (r#""table":"A""#, r#""table":"A","table\u0000":"C""#),
        (r#""table":"A""#, r#""table":"A","\ud800":1"#),
        (r#""table":"A""#, r#""table":"A","k":1,"\u212a":2"#),
        (r#""table":"A""#, r#""table":"A","deep":[{"a":1,"a":2}]"#),
        (r#""_capability""#, r#""_Capability""#),
        (r#""name":"read""#, r#""name":"read","Name":"write""#),
        (
            r#""name":"read""#,
            r#""name":"read","argumentſ":{"table":"C"}"#,
        ),
        (r#""arguments""#, r#""Arguments""#),
        (
            r#""method":"tools/call""#,
            r#""method":"ping","Method":"tools/call""#,
        ),
        (
            r#""method":"tools/call""#,
            r#""method":"tools/call","method":"ping""#,
        ),
        (
            r#""method":"tools/call""#,
            r#""result":1,"METHOD":"tools/call""#,
        ),
    ] {
        send(&good.replace(old, new)).refused(400, "ambiguous-json");
    }
    for body in [
        format!("{PING}{good}"),
        format!("\u{feff}{good}"),
        good.replace("\"id\"", "\"x\""),
        String::new(),
    ] {
        send(&body).refused(400, "malformed");
    }
    assert_eq!(instance.mock.seen().len(), 0);
    send(&good.replace(r#""table":"A""#, r#""table":"A","env":{"Path":1,"PATH":2}"#)).ok();
}

#[test]
fn an_external_tool_gets_the_same_bytes_less_the_token() {
    let instance = Instance::start(Mock::always_ok());
    let token = format!(
        r#""_capability":"{}""#,
        instance.manager().obtain("notes", "*")
    );
    let body = |arguments: &str| {
        format!(
            r#"{{"id":18446744073709551617, "method":"tools/call","params":{{"arguments":{{{arguments}}},"name":"x"}}}}"#
        )
    };
    let (a, b) = (
        r#""n":0.10000000000000000000001e400"#,
        r#""s" : "\u00e9\ud800""#,
    );
    for (sent, received) in [
        (token.clone(), String::new()),
        (format!("{token} , {a}"), a.to_owned()),
        (format!("{a},{token},{b}"), format!("{a},{b}")),
        (format!("{b} , {token}"), b.to_owned()),
    ] {
        instance
            .manager()
            .send("POST /mcp/notes/", &[], &body(&sent))
            .ok();
        assert_eq!(instance.mock.last().body, body(&received));
    }
}

#[test]
fn neither_the_urls_tail_nor_foreign_headers_pass() {
    let instance = Instance::start(Mock::always_ok());
    let body = call_body(
        "read",
        json!({ "table": "A" }),
        &instance.manager().obtain("ext", "read"),
    );
    let dropped = [
        "x-lever-caller: other",
        "cookie: a=b",
        "x-forwarded-for: 1",
        "forwarded: for=1",
        "authorization: Bearer x",
        "content-type: application/json; charset=utf-16",
        "content-encoding: gzip",
        "mcp-name: write",
        "mcp-param-other: A",
    ];
    let kept = [
        "accept: text/event-stream",
        "mcp-protocol-version: 2026-07-28",
        "mcp-method: tools/call",
        "mcp-param-table: A",
    ];
    instance
        .manager()
        .send(
            "POST /mcp/ext/../admin?table=C",
            &[&dropped[..], &kept].concat(),
            &body,
        )
        .ok();
    let seen = instance.mock.last();
    assert_eq!(seen.route(), "POST /rpc");
    assert_eq!(seen.header("content-type"), Some("application/json"));
    for header in dropped {
        assert!(!seen.head.contains(header), "{header}");
    }
    kept.iter()
        .for_each(|header| assert_has(&seen.head, header));
}

#[test]
fn a_header_that_disagrees_with_the_body_is_dropped() {
    let instance = Instance::start(Mock::always_ok());
    let token = instance.manager().obtain("ext", "read");
    for (decoy, value, passed) in [
        ("x", "A", Some("A")),
        ("x", "C", None),
        ("x", "=?base64?Qw==?=", None),
        ("ta_ble", "C", None),
    ] {
        let body = call_body("read", json!({ "table": "A", decoy: "C" }), &token);
        instance
            .manager()
            .send(
                "POST /mcp/ext/",
                &[&format!("mcp-param-table: {value}")],
                &body,
            )
            .ok();
        assert_eq!(instance.mock.last().header("mcp-param-table"), passed);
    }
}

#[test]
fn only_the_handshake_ping_listing_and_notifications_need_no_token() {
    let instance = Instance::start(Mock::always_ok());
    let worker = instance.enrol("worker");
    let send = |message: Value| worker.post("/mcp/ext", message);
    for method in [
        "resources/read",
        "prompts/get",
        "tasks/result",
        "Tools/Call",
        "notifications/with-id",
    ] {
        send(json!({ "id": 1, "method": method })).refused(403, "method-not-allowed");
    }
    send(json!({ "method": "tools/call", "params": { "name": "read" } })).refused(403, "no-token");
    worker
        .call("ext", "drop", json!({}), "x")
        .refused(403, "unknown-operation");
    worker
        .send("POST /mcp/nope/", &[], PING)
        .refused(403, "unknown-tool");
    assert_eq!(instance.mock.seen().len(), 0);
    for method in ["initialize", "server/discover", "ping"] {
        send(json!({ "id": 1, "method": method })).ok();
    }
    send(json!({ "method": "notifications/cancelled", "params": { "requestId": 1 } })).ok();
    send(json!({ "id": 7, "result": {} })).ok();
    worker
        .send("GET /mcp/ext/", &[], "a body that must not pass")
        .ok();
    assert_eq!(instance.mock.last().body, "");
}

#[test]
fn a_listing_loses_undeclared_operations_and_gains_the_token() {
    let plain = Mock::new(|_, out| out.answer("200 OK", "", LISTING));
    let streamed = Mock::new(|_, out| {
        out.begin_events()?;
        let (start, end) = LISTING.split_at(17);
        out.event(&format!(
            "id: 1\r\ndata:\r\n\r\nevent: message\r\ndata: {start}\r\nda"
        ))?;
        out.event(&format!("ta: {end}\r\n\r\n"))
    });
    for mock in [plain, streamed] {
        let instance = Instance::start(mock);
        for (tool, names) in [
            ("ext", &["read", "write"][..]),
            ("notes", &["read", "drop", "write"]),
        ] {
            let body = instance
                .manager()
                .send(&format!("POST /mcp/{tool}/"), &[], LIST)
                .body;
            assert_has(&body, "123456789012345678901234567890");
            let listing: Value =
                serde_json::from_str(body.rsplit("data: ").next().unwrap()).unwrap();
            let tools = listing["result"]["tools"].as_array().unwrap();
            assert_eq!(
                tools
                    .iter()
                    .map(|tool| tool["name"].as_str().unwrap())
                    .collect::<Vec<_>>(),
                names
            );
            assert!(
                tools.iter().all(
                    |tool| tool["inputSchema"]["properties"]["_capability"]["type"] == "string"
                )
            );
            assert_eq!(tools[0]["inputSchema"]["required"], json!(["n"]));
            assert_eq!(listing["result"]["nextCursor"], "c");
        }
    }
}

#[test]
fn a_handshake_advertises_only_what_the_broker_passes() {
    const OFFER: &str = r#"{"jsonrpc":"2.0","id":1,"result":{"capabilities":{"resources":{},"tools":{"listChanged":true},"prompts":{},"logging":{},"completions":{},"tasks":{}},"serverInfo":{"name":"s"}}}"#;
    let plain = Mock::new(|_, out| out.answer("200 OK", "", OFFER));
    let streamed = Mock::new(|_, out| {
        out.begin_events()?;
        out.event(&format!("event: message\ndata: {OFFER}\n\n"))?;
        out.event("")
    });
    for mock in [plain, streamed] {
        let instance = Instance::start(mock);
        for (method, tools) in [
            ("initialize", json!({ "listChanged": true })),
            ("server/discover", json!({})),
        ] {
            let body = instance
                .manager()
                .post("/mcp/ext/", json!({ "id": 1, "method": method }))
                .body;
            let reply: Value = serde_json::from_str(body.rsplit("data: ").next().unwrap()).unwrap();
            assert_eq!(
                reply["result"],
                json!({ "capabilities": { "tools": tools }, "serverInfo": { "name": "s" } })
            );
        }
    }
}

#[test]
fn a_refusal_is_also_a_json_rpc_error() {
    #[track_caller]
    fn check(reply: Reply, status: u16, reason: &str, id: Value, code: i32) {
        reply.refused(status, reason);
        let body: Value = serde_json::from_str(&reply.body).unwrap();
        let message = format!("{} ({reason})", body["message"].as_str().unwrap());
        assert_eq!(
            body["error"],
            json!({ "code": code, "message": message, "data": { "reason": reason } })
        );
        assert_eq!(
            (&body["jsonrpc"], body.get("id")),
            (&json!("2.0"), Some(&id))
        );
    }
    let mut instance = Instance::start(Mock::new(|_, _| Err(std::io::ErrorKind::Other.into())));
    let worker = instance.enrol("worker");
    let send = |tool: &str, body: &str| worker.send(&format!("POST /mcp/{tool}/"), &[], body);
    check(worker.read(""), 403, "no-token", json!(1), 403);
    check(
        send("ext", r#"{"id":"a","method":"prompts/list"}"#),
        403,
        "method-not-allowed",
        json!("a"),
        -32601,
    );
    check(send("nope", PING), 403, "unknown-tool", json!(1), 403);
    check(send("ext", PING), 502, "tool-unavailable", json!(1), 502);
    check(
        send("ext", "[]"),
        400,
        "ambiguous-json",
        Value::Null,
        -32600,
    );
    instance.revoke("worker");
    check(send("ext", PING), 403, "revoked", Value::Null, 403);
    assert!(!worker.send("GET /tools", &[], "").body.contains("jsonrpc"));

    instance.write_bootstrap("other");
    let (_gateway, port) = instance.gateway(&[]);
    instance.broker = None;
    let reply = Connection::plain(port)
        .unwrap()
        .exchange("POST /mcp/ext/", &[], PING)
        .unwrap();
    check(reply, 502, "broker-unavailable", json!(1), 502);
}

#[test]
fn a_session_belongs_to_the_agent_that_opened_it() {
    let instance = Instance::start(Mock::new(|_, out| {
        out.answer("200 OK", "mcp-session-id: s1\r\n", "{}")
    }));
    let worker = instance.enrol("worker");
    assert_eq!(
        instance
            .manager()
            .send("POST /mcp/ext/", &[], PING)
            .header("mcp-session-id"),
        Some("s1")
    );
    worker
        .send("GET /mcp/notes/", &["mcp-session-id: s1"], "")
        .refused(403, "wrong-session");
    for method in ["POST", "GET", "DELETE"] {
        let route = format!("{method} /mcp/ext/");
        worker
            .send(&route, &["mcp-session-id: s1"], PING)
            .refused(403, "wrong-session");
        instance
            .manager()
            .send(&route, &["mcp-session-id: s1"], PING)
            .ok();
        let seen = instance.mock.last();
        assert_eq!(
            (seen.route(), seen.header("mcp-session-id")),
            (&*format!("{method} /rpc"), Some("s1"))
        );
    }
}

#[test]
fn a_client_disconnect_closes_the_connection_to_the_tool() {
    let (closed, noticed) = mpsc::channel();
    let closed = Mutex::new(closed);
    let instance = Instance::start(Mock::new(move |_, out| {
        out.begin_events()?;
        out.event("data: first\n\n")?;
        out.head()
            .map(drop)
            .inspect_err(|_| closed.lock().unwrap().send(()).unwrap())
    }));
    drop(instance.manager().stream("GET /mcp/ext/", &[], ""));
    noticed.recv_timeout(TIMEOUT).unwrap();
}

#[test]
fn connections_to_a_tool_are_reused_and_a_lost_call_is_not_repeated() {
    let instance = Instance::start(Mock::new(|seen, out| {
        if seen.body.contains("die") {
            return Err(std::io::ErrorKind::Other.into());
        }
        out.answer("200 OK", "", "{}")
    }));
    let mut connection = instance.manager().connect().unwrap();
    let mut send = |body: &str| connection.exchange("POST /mcp/ext/", &[], body).unwrap();
    (0..20).for_each(|_| drop(send(PING).ok()));
    assert!(instance.mock.last().connection < 10);
    send(r#"{"id":"die","method":"ping"}"#).refused(502, "tool-unavailable");
    send(PING).ok();
    assert_eq!(instance.mock.seen().len(), 22);
}
