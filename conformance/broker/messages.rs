//! Tests of messages, and of the checks on a worker order before the order reaches the jail.

use std::io::Write;

use serde_json::{Value, json};

use crate::support::*;

fn inbox(client: &Client, request: Value) -> Vec<String> {
    let listed = client.post("/msg/list", request).ok();
    let line = |event: &Value| {
        format!(
            "{} {}",
            event["from"].as_str().unwrap(),
            event["body"].as_str().unwrap()
        )
    };
    listed["events"]
        .as_array()
        .unwrap()
        .iter()
        .map(line)
        .collect()
}

#[test]
fn a_message_is_read_once_by_its_recipient_and_outlives_the_broker() {
    let mut instance = Instance::start(Mock::always_ok());
    let (worker, other) = (instance.enrol("worker"), instance.enrol("other"));
    instance
        .manager()
        .post("/msg/send", json!({"to": "agent:worker", "body": "one"}))
        .ok();
    worker
        .post(
            "/msg/send",
            json!({"to": "user:manager", "body": "two", "from": "other"}),
        )
        .ok();
    assert!(
        instance
            .lever(&["msg", "send", "worker", "three"])
            .output()
            .unwrap()
            .status
            .success()
    );
    instance.restart();

    let both = ["manager one", "user:operator three"];
    other
        .post("/msg/list", json!({"worker": "worker"}))
        .refused(403, "not-manager");
    assert!(inbox(&other, json!({"all": true})).is_empty());
    assert_eq!(inbox(instance.manager(), json!({"worker": "worker"})), both);
    assert_eq!(inbox(&worker, json!({})), both);
    assert!(inbox(&worker, json!({})).is_empty());
    assert_eq!(inbox(&worker, json!({"all": true})), both);
    assert_eq!(inbox(instance.manager(), json!({})), ["worker two"]);
}

fn tell_worker(instance: &Instance, body: &str) {
    instance
        .admin("POST /msg/send", json!({"to": "worker", "body": body}))
        .ok();
}

#[test]
fn a_list_whose_reply_is_never_read_leaves_the_mail_unread() {
    let instance = Instance::start(Mock::always_ok());
    let worker = instance.enrol("worker");
    // In total, these messages exceed the number of read messages that a mailbox keeps.
    for _ in 0..40 {
        tell_worker(&instance, "x");
        instance
            .manager()
            .post("/msg/send", json!({"to": "worker", "body": "y"}))
            .ok();
    }
    let lists = || {
        instance
            .read(".lever-state/audit.jsonl")
            .matches("/msg/list")
            .count()
    };
    let unread = || inbox(instance.manager(), json!({"worker": "worker"})).len();
    for wait_for_reply in [true, false] {
        let before = lists();
        let name = worker.server_name.try_into().unwrap();
        let mut tls = rustls::ClientConnection::new(worker.tls.clone(), name).unwrap();
        let mut socket = dial(worker.port).unwrap();
        let mut stream = rustls::Stream::new(&mut tls, &mut socket);
        stream
            .write_all(b"POST /msg/list HTTP/1.1\r\nhost: test\r\ncontent-length: 2\r\n\r\n{}")
            .unwrap();
        stream.flush().unwrap();
        if wait_for_reply {
            eventually("the broker has answered", || lists() > before);
        }
        drop(socket);
        eventually("the mail is unread", || unread() == 80);
    }
    let mut received = 0;
    eventually("the mail arrives", || {
        received += inbox(&worker, json!({})).len();
        received == 80
    });
    assert!(inbox(&worker, json!({})).is_empty());
    assert_eq!(inbox(&worker, json!({"all": true})).len(), 64);
}

#[test]
fn mail_that_is_peeked_at_stays_unread_until_it_is_acknowledged() {
    let mut instance = Instance::start(Mock::always_ok());
    let worker = instance.enrol("worker");
    tell_worker(&instance, "one");
    let id = worker.post("/msg/list", json!({"peek": true})).ok()["events"][0]["id"]
        .as_u64()
        .unwrap();
    tell_worker(&instance, "two");
    instance.restart();
    assert_eq!(
        inbox(&worker, json!({"peek": true})),
        ["user:operator one", "user:operator two"]
    );
    instance
        .manager()
        .post("/msg/ack", json!({"through": u64::MAX}))
        .ok();
    worker.post("/msg/ack", json!({"through": id})).ok();
    assert_eq!(inbox(&worker, json!({})), ["user:operator two"]);
}

#[test]
fn lever_manager_marks_mail_read_only_once_it_is_printed() {
    let instance = Instance::start(Mock::always_ok());
    instance.write_bootstrap("worker");
    let list = |flags: &[&str]| {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_lever-agent"));
        command
            .args([
                "manager",
                "--bootstrap",
                "bootstrap.json",
                "--dir",
                "id",
                "msg",
                "list",
            ])
            .args(flags);
        command.current_dir(instance.path("")).env_clear();
        command
    };
    tell_worker(&instance, "one");
    let (_, closed_pipe) = std::io::pipe().unwrap();
    let failed = list(&[]).stdout(closed_pipe).output().unwrap();
    assert_has(
        &String::from_utf8_lossy(&failed.stderr),
        "cannot write to stdout",
    );
    assert_eq!(exits(0, list(&[])), "user:operator: one\n");
    assert_eq!(exits(0, list(&[])), "");

    tell_worker(&instance, "\u{9b}");
    assert_has(&exits(0, list(&["--json"])), r#""body":"\u009b""#);
    assert_eq!(exits(0, list(&[])), "");
}

/// Writes the worker's mailbox in the format of version 1.
fn write_version_1(instance: &Instance, last_id: u64, events: &Value) {
    std::fs::create_dir_all(instance.path(".lever-state/mail")).unwrap();
    let mailbox = json!({"version": 1, "last_id": last_id, "events": events});
    instance.write(".lever-state/mail/worker.json", &mailbox.to_string(), 0o600);
}

fn event(id: u64, from: &str, body: &str, read: bool) -> Value {
    let time = "2026-01-02T03:04:05.123456789Z";
    json!({"id": id, "time": time, "from": from, "body": body, "interrupt": !read, "read": read})
}

#[test]
fn a_version_1_mailbox_is_imported_whole_and_its_ids_continue() {
    let mut instance = Instance::start(Mock::always_ok());
    let worker = instance.enrol("worker");
    let events = json!([
        event(70, "manager", "old", true),
        event(71, "other", "é\0\n'", false)
    ]);
    write_version_1(&instance, 75, &events);
    for _ in 0..2 {
        instance.restart();
        let listed = instance
            .manager()
            .post("/msg/list", json!({"worker": "worker", "all": true}))
            .ok();
        assert_eq!(listed["events"], events);
    }
    tell_worker(&instance, "new");
    let unread = worker.post("/msg/list", json!({})).ok();
    assert_eq!(
        [&unread["events"][0]["id"], &unread["events"][1]["id"]],
        [71, 76]
    );
}

#[test]
fn a_damaged_mailbox_of_version_1_is_left_for_repair() {
    let instance = Instance::start(Mock::always_ok());
    let worker = instance.enrol("worker");
    write_version_1(&instance, 1, &json!("damaged"));
    worker.post("/msg/list", json!({})).refused(500, "internal");
    assert_has(&instance.read("broker.log"), "worker.json");
    write_version_1(&instance, 1, &json!([event(1, "manager", "mended", false)]));
    assert_eq!(inbox(&worker, json!({})), ["manager mended"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_send_reads_and_writes_little_of_a_large_mailbox() {
    let instance = Instance::start(Mock::always_ok());
    let body = "x".repeat(16_000);
    write_version_1(
        &instance,
        256,
        &(1..=256)
            .map(|id| event(id, &format!("w{}", id % 4), &body, false))
            .collect(),
    );
    tell_worker(&instance, "first");
    let transferred = || -> u64 {
        let counters = instance.read(&format!(
            "/proc/{}/io",
            instance.broker.as_ref().unwrap().0.id()
        ));
        let lines = counters
            .lines()
            .filter_map(|line| line.split_once("char: "));
        lines.map(|(_, count)| count.parse::<u64>().unwrap()).sum()
    };
    let before = transferred();
    tell_worker(&instance, "second");
    let bytes = transferred() - before;
    assert!(
        (1..200_000).contains(&bytes),
        "{bytes} bytes for a mailbox of 4 MB"
    );
}

#[test]
fn a_wait_ends_with_the_next_message() {
    let instance = Instance::start(Mock::always_ok());
    let worker = instance.enrol("worker");
    let send = |body: &str| {
        instance
            .manager()
            .post("/msg/send", json!({"to": "worker", "body": body}))
            .ok()
    };
    send("old");
    std::thread::scope(|scope| {
        let waited = scope.spawn(|| worker.post("/msg/wait", json!({"after": 1})).ok());
        send("new");
        assert_eq!(waited.join().unwrap()["events"][0]["body"], "new");
    });
}

#[test]
fn a_sender_is_limited_by_the_config_and_by_its_mailbox_quota() {
    let mut instance = Instance::new(Mock::always_ok());
    instance.config["broker"]["messaging"] = json!({"worker_to_worker": false});
    let instance = instance.started();
    let (worker, other) = (instance.enrol("worker"), instance.enrol("other"));
    let to = |name: &str| json!({"to": name, "body": "x"});
    worker
        .post("/msg/send", to("other"))
        .refused(403, "messaging-disabled");
    worker
        .post("/msg/send", to("../other"))
        .refused(403, "unknown-agent");
    for _ in 0..64 {
        worker.post("/msg/send", to("manager")).ok();
    }
    worker
        .post("/msg/send", to("manager"))
        .refused(429, "mailbox-full");
    other.post("/msg/send", to("manager")).ok();
}

#[test]
fn only_the_manager_directs_workers_and_only_by_name() {
    let instance = Instance::start(Mock::always_ok());
    let (manager, worker) = (instance.manager(), instance.enrol("worker"));
    for verb in ["start", "suspend", "resume", "stop", "list"] {
        worker
            .post(&format!("/worker/{verb}"), json!({"worker": "other"}))
            .refused(403, "not-manager");
    }
    manager
        .post("/worker/start", json!({"worker": "manager"}))
        .refused(403, "unknown-agent");
    manager
        .post("/worker/start", json!({"worker": "other", "dir": "/"}))
        .refused(400, "malformed");
    manager
        .post("/worker/start", json!({"worker": "other"}))
        .refused(502, "jail-unavailable");
    instance.revoke("other");
    manager
        .post("/worker/resume", json!({"worker": "other"}))
        .refused(403, "revoked");
}
