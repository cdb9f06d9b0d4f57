//! Tests of the official SDKs and MCP server through the gateway and the broker.
//! `conformance/peers/run` installs those packages.

use std::process::{Command, Stdio};

use serde_json::json;

use crate::support::*;

fn node(instance: &Instance, script: &str) -> Command {
    let mut node = Command::new("node");
    node.arg(format!(
        "{}/conformance/peers/{script}",
        env!("CARGO_MANIFEST_DIR")
    ))
    .current_dir(instance.path(""));
    node.env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap());
    node
}

#[test]
#[ignore = "needs npm packages"]
fn the_mcp_sdk_lists_calls_streams_and_cancels() {
    let mut instance = Instance::new(Mock::always_ok());
    let (_server, mut lines) =
        Running::piped(node(&instance, "everything.js").stderr(Stdio::inherit()));
    let port = lines
        .find_map(|line| line.strip_prefix("port ")?.parse::<u16>().ok())
        .unwrap();
    let backend = format!("127.0.0.1:{port}/mcp");
    let operations = ["echo", "get-sum", "trigger-long-running-operation"];
    instance.config["broker"]["tools"] = json!([
        { "name": "fine", "external": true, "backend": backend, "operations": operations.map(|name| json!({ "name": name })) },
        { "name": "coarse", "external": true, "backend": backend, "gate": "coarse" },
    ]);
    let mut obtain = operations
        .map(|op| json!({ "tool": "fine", "op": op }))
        .to_vec();
    obtain.push(json!({ "tool": "coarse", "op": "*" }));
    instance.config["manager"] = json!({ "obtain": obtain });
    instance.add_db(&["lever-tool-db"]);
    instance.restart();
    instance.write_bootstrap("manager");
    let (_gateway, gateway) = instance.gateway(&["--renew-every", "500ms"]);

    let mut client = node(&instance, "mcp.js");
    client.args([
        &format!("http://127.0.0.1:{gateway}"),
        env!("CARGO_BIN_EXE_lever-agent"),
    ]);
    assert_has(&exits(0, client), "all held");
    assert!(
        lines.any(|line| line == "cancelled"),
        "the server did not hear of the cancellation"
    );
}

#[test]
#[ignore = "needs npm packages"]
fn the_anthropic_sdk_streams_from_the_mock() {
    let instance = Instance::start(Mock::new(|seen, out| {
        if seen.route().contains("count_tokens") {
            return out.answer("200 OK", "", r#"{"input_tokens":3}"#);
        }
        let message = json!({ "id": "m", "type": "message", "role": "assistant", "model": "mock", "content": [], "usage": {} });
        let delta = |text| json!({ "type": "content_block_delta", "index": 0, "delta": { "type": "text_delta", "text": text } });
        out.begin_events()?;
        for event in [
            json!({ "type": "message_start", "message": message }),
            json!({ "type": "content_block_start", "index": 0, "content_block": { "type": "text", "text": "" } }),
            delta("Hello, "),
            delta("jail"),
            json!({ "type": "content_block_stop", "index": 0 }),
            json!({ "type": "message_delta", "delta": { "stop_reason": "end_turn" }, "usage": { "output_tokens": 2 } }),
            json!({ "type": "message_stop" }),
        ] {
            if seen.body.contains("abort") && event == delta("jail") {
                return Err(std::io::ErrorKind::Other.into());
            }
            out.event(&format!(
                "event: {}\ndata: {event}\n\n",
                event["type"].as_str().unwrap()
            ))?;
        }
        out.event("")
    }));
    instance.write_bootstrap("worker");
    let (_gateway, gateway) = instance.gateway(&[]);
    let mut client = node(&instance, "anthropic.js");
    client.arg(format!("http://127.0.0.1:{gateway}/llm"));
    assert_has(&exits(0, client), "all held");
    let seen = instance.mock.seen();
    assert_eq!(seen.len(), 3);
    assert!(seen.iter().all(
        |seen| seen.header("x-api-key") == Some(API_KEY) && !seen.head.contains("placeholder")
    ));
}
