//! Fuzzes the JSON-RPC parser. serde_json must read every accepted message the same way, both with
//! the token and after the token is removed.

#![no_main]

use lever_fuzz::protocol::rpc::{CAPABILITY, Message};
use serde::de::IgnoredAny;
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(message) = Message::parse(data) else {
        return;
    };
    serde_json::from_slice::<IgnoredAny>(data).expect("what was accepted is JSON");
    // A Value cannot hold a huge number or half a surrogate pair, both of which are valid JSON.
    let Ok(mut value) = serde_json::from_slice::<Value>(data) else {
        return;
    };
    assert_eq!(message.method.as_deref(), value["method"].as_str());
    let Some(call) = message.call else {
        return assert_ne!(value["method"], "tools/call");
    };

    assert_eq!(value["params"]["name"], *call.op);
    let arguments = &value["params"]["arguments"];
    assert_eq!(
        call.arguments.members.len(),
        arguments.as_object().map_or(0, |object| object.len())
    );
    for member in &call.arguments.members {
        assert_eq!(member.string().as_deref(), arguments[&*member.key].as_str());
        assert_eq!(
            serde_json::from_str::<Value>(member.raw).unwrap(),
            arguments[&*member.key]
        );
    }
    if let Some(Value::Object(arguments)) = value["params"].get_mut("arguments") {
        arguments.remove(CAPABILITY);
    }
    assert_eq!(
        serde_json::from_slice::<Value>(&call.without_token()).unwrap(),
        value
    );
});
