//! Tests of the broker's limits on size, count and time.

use serde_json::json;

use crate::support::*;

#[test]
fn each_route_refuses_a_body_over_its_limit_before_reading_it() {
    let instance = Instance::start(Mock::always_ok());
    let bearer = instance.manager().llm_header();
    for (path, limit) in [
        ("/enrol", 16 << 10),
        ("/renew", 16 << 10),
        ("/provision", 16 << 10),
        ("/request", 16 << 10),
        ("/mcp/ext/", 4 << 20),
        ("/llm/v1/messages", 32 << 20),
    ] {
        let mut connection = instance.manager().connect().unwrap();
        connection
            .write(&format!(
                "POST {path} HTTP/1.1\r\n{bearer}\r\ncontent-length: {}\r\n\r\n",
                limit + 1
            ))
            .unwrap();
        connection.reply().unwrap().refused(413, "too-large");
    }
    let ping = r#"{"id":1,"method":"ping"}"#;
    instance
        .manager()
        .send(
            "POST /mcp/ext/",
            &[],
            &(" ".repeat((4 << 20) - ping.len()) + ping),
        )
        .ok();
}

#[test]
fn a_body_of_undeclared_length_meets_the_same_limit() {
    let instance = Instance::start(Mock::always_ok());
    let bearer = instance.manager().llm_header();
    for (path, limit) in [
        ("/enrol", 16 << 10),
        ("/mcp/ext/", 4 << 20),
        ("/llm/v1/messages", 32 << 20),
    ] {
        let mut connection = instance.manager().connect().unwrap();
        connection
            .write(&format!(
                "POST {path} HTTP/1.1\r\n{bearer}\r\ntransfer-encoding: chunked\r\n\r\n"
            ))
            .unwrap();
        connection.event(&" ".repeat(limit + 1)).unwrap();
        connection.reply().unwrap().refused(413, "too-large");
    }
    assert_eq!(instance.mock.seen().len(), 0);
}

#[test]
fn headers_and_admin_bodies_are_bounded_too() {
    let instance = Instance::start(Mock::always_ok());
    let tools = |size| {
        instance
            .manager()
            .try_send("GET /tools", &[&format!("x: {}", "x".repeat(size))], "")
    };
    tools(30_000).unwrap().ok();
    // The connection may be reset before the status can be read.
    assert!(tools(100_000).ok().is_none_or(|reply| reply.status == 431));
    for path in ["/revoke", "/register"] {
        let mut connection = Connection::plain(instance.port("admin_port")).unwrap();
        let bearer = instance.admin_header();
        connection
            .write(&format!(
                "POST {path} HTTP/1.1\r\n{bearer}\r\ncontent-length: 16385\r\n\r\n"
            ))
            .unwrap();
        connection.reply().unwrap().refused(413, "too-large");
    }
}

#[test]
fn nesting_and_keys_are_bounded() {
    let instance = Instance::start(Mock::always_ok());
    let ping = |params: String| {
        instance.manager().send(
            "POST /mcp/ext/",
            &[],
            &format!(r#"{{"method":"ping","params":{params}}}"#),
        )
    };
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    ping(nested(63)).ok();
    ping(nested(64)).refused(400, "too-complex");
    ping(nested(500_000)).refused(400, "too-complex");
    let keys = |count| {
        format!(
            "{{{}}}",
            (0..count)
                .map(|key| format!(r#""{key}":0"#))
                .collect::<Vec<_>>()
                .join(",")
        )
    };
    ping(keys(49_000)).ok();
    ping(keys(50_000)).refused(400, "too-complex");
}

#[test]
fn an_agent_at_its_limit_does_not_block_other_agents() {
    let instance = Instance::start(Mock::streaming());
    let worker = instance.enrol("worker");
    let mut streams: Vec<_> = (0..128)
        .map(|_| worker.stream("GET /mcp/ext/", &[], ""))
        .collect();
    worker
        .send("GET /tools", &[], "")
        .refused(429, "too-many-requests");
    instance.manager().stream("GET /mcp/ext/", &[], "");
    instance.admin("GET /epoch", json!({})).ok();
    streams.pop();
    eventually("a place is free", || {
        worker.send("GET /tools", &[], "").status == 200
    });
}

#[test]
fn an_agents_idle_connections_are_evicted_for_its_new_ones() {
    let instance = Instance::start(Mock::always_ok());
    let open = |_| {
        let mut connection = instance.manager().connect().unwrap();
        connection.exchange("GET /tools", &[], "").unwrap().ok();
        connection
    };
    let mut idle: Vec<_> = (0..129).map(open).collect();
    idle[0].assert_broken();
    idle[127].exchange("GET /tools", &[], "").unwrap().ok();
}

#[test]
fn a_stalled_handshake_times_out() {
    let instance = Instance::start(Mock::always_ok());
    Connection::plain(instance.port("jail_port"))
        .unwrap()
        .assert_broken();
}
