//! The lab's two external tools, `notes` and `wiki`. One stand-in server plays both.

use anyhow::Result;
use serde_json::{Value, json};

use super::recording_server::RecordingServer;
use super::stand_in_tool;

/// The server lists `purge`, which the config of `notes` does not declare.
pub fn start() -> Result<RecordingServer> {
    stand_in_tool::start(&["read", "write", "purge"])
}

/// Adds the tools and their grants to the lab's config.
pub fn declare(mut config: Value, port: u16) -> Value {
    let tools = json!([
        {
            "name": "notes", "external": true, "backend": format!("127.0.0.1:{port}/notes"),
            "operations": [
                {"name": "read", "params": ["id"]},
                {"name": "write", "params": ["note", "folder"], "caveat_param": {"note": "id"}},
            ],
            "allowed_values": {"folder": ["inbox"]},
        },
        {
            "name": "wiki", "external": true, "backend": format!("127.0.0.1:{port}/wiki"),
            "gate": "coarse",
        },
    ]);
    let obtain = json!([
        {"tool": "notes", "op": "read"},
        {"tool": "notes", "op": "write"},
        {"tool": "wiki", "op": "*"},
    ]);
    let delegate = json!([{"tool": "notes", "op": "read", "to": ["worker"]}]);
    append(&mut config["broker"]["tools"], tools);
    append(&mut config["workers"][0]["obtain"], obtain);
    append(&mut config["manager"]["delegate"], delegate);
    config
}

fn append(list: &mut Value, more: Value) {
    match (list.as_array_mut(), more) {
        (Some(list), Value::Array(more)) => list.extend(more),
        (_, more) => *list = more,
    }
}
