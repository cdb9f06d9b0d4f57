//! Messages, and what the broker decides about workers before it asks the jail.

use serde_json::{Value, json};

use crate::support::{Client, Instance, Mock};

fn inbox(client: &Client, request: Value) -> Vec<String> {
    let listed = client.post("/msg/list", request).ok();
    let line =
        |event: &Value| format!("{} {}", event["from"].as_str().unwrap(), event["body"].as_str().unwrap());
    listed["events"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn a_message_is_read_once_by_its_recipient_and_outlives_the_broker() {
    let mut instance = Instance::start(Mock::agreeable());
    let (worker, other) = (instance.enrol("worker"), instance.enrol("other"));
    instance.manager().post("/msg/send", json!({"to": "agent:worker", "body": "one"})).ok();
    worker.post("/msg/send", json!({"to": "user:manager", "body": "two", "from": "other"})).ok();
    assert!(instance.lever(&["msg", "send", "worker", "three"]).output().unwrap().status.success());
    instance.restart();

    let both = ["manager one", "user:operator three"];
    other.post("/msg/list", json!({"worker": "worker"})).refused(403, "not-manager");
    assert!(inbox(&other, json!({"all": true})).is_empty());
    assert_eq!(inbox(instance.manager(), json!({"worker": "worker"})), both);
    assert_eq!(inbox(&worker, json!({})), both);
    assert!(inbox(&worker, json!({})).is_empty());
    assert_eq!(inbox(&worker, json!({"all": true})), both);
    assert_eq!(inbox(instance.manager(), json!({})), ["worker two"]);
}

#[test]
fn a_wait_ends_with_the_next_message() {
    let instance = Instance::start(Mock::agreeable());
    let worker = instance.enrol("worker");
    let send = |body: &str| instance.manager().post("/msg/send", json!({"to": "worker", "body": body})).ok();
    send("old");
    std::thread::scope(|scope| {
        let waited = scope.spawn(|| worker.post("/msg/wait", json!({"after": 1})).ok());
        send("new");
        assert_eq!(waited.join().unwrap()["events"][0]["body"], "new");
    });
}

#[test]
fn a_sender_is_held_to_the_config_and_to_its_share_of_a_mailbox() {
    let mut instance = Instance::new(Mock::agreeable());
    instance.config["broker"]["messaging"] = json!({"worker_to_worker": false});
    let instance = instance.started();
    let (worker, other) = (instance.enrol("worker"), instance.enrol("other"));
    let to = |name: &str| json!({"to": name, "body": "x"});
    worker.post("/msg/send", to("other")).refused(403, "messaging-disabled");
    worker.post("/msg/send", to("../other")).refused(403, "unknown-agent");
    for _ in 0..64 {
        worker.post("/msg/send", to("manager")).ok();
    }
    worker.post("/msg/send", to("manager")).refused(429, "mailbox-full");
    other.post("/msg/send", to("manager")).ok();
}

#[test]
fn only_the_manager_directs_workers_and_only_by_name() {
    let instance = Instance::start(Mock::agreeable());
    let (manager, worker) = (instance.manager(), instance.enrol("worker"));
    for verb in ["start", "suspend", "resume", "stop", "list"] {
        worker.post(&format!("/worker/{verb}"), json!({"worker": "other"})).refused(403, "not-manager");
    }
    manager.post("/worker/start", json!({"worker": "manager"})).refused(403, "unknown-agent");
    manager.post("/worker/start", json!({"worker": "other", "dir": "/"})).refused(400, "malformed");
    manager.post("/worker/start", json!({"worker": "other"})).refused(502, "jail-unavailable");
    instance.revoke("other");
    manager.post("/worker/resume", json!({"worker": "other"})).refused(403, "revoked");
}
