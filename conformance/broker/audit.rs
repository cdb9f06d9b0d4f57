//! Tests of the audit log and `lever audit`.

use std::fs::OpenOptions;
use std::io::Write;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_use_is_tied_to_its_mint_and_a_refusal_is_explained() {
    let instance = Instance::start(Mock::always_ok());
    let worker = instance.enrol("worker");
    let wanted = json!({ "tool": "ext", "op": "read", "bound_to": "worker", "constraints": { "table": "A" } });
    let token = instance.manager().mint(wanted);
    worker.read(&token).ok();
    worker
        .call("ext", "read", json!({ "table": "B" }), &token)
        .refused(403, "constraint-unmet");
    instance
        .enrol("other")
        .post("/request", json!({ "tool": "ext", "op": "read" }))
        .refused(403, "no-grant");

    let entries = instance.audit();
    let mint = entries
        .iter()
        .find(|entry| entry["route"] == "/request")
        .unwrap();
    assert_eq!(
        [
            &mint["agent"],
            &mint["subject"],
            &mint["constraints"]["table"]
        ],
        ["manager", "worker", "A"]
    );
    let uses = entries
        .iter()
        .filter(|entry| entry["token_id"] == mint["token_id"] && entry["agent"] == "worker");
    let uses: Vec<_> = uses
        .map(|entry| {
            json!([
                entry["outcome"],
                entry["status"],
                entry["reason"],
                entry["minted_by"]
            ])
        })
        .collect();
    assert_eq!(
        uses,
        [
            json!(["allowed", 200, null, "manager"]),
            json!(["denied", 403, "constraint-unmet", "manager"])
        ]
    );

    let shown = exits(
        0,
        instance.lever(&["audit", "--denied", "--agent", "worker"]),
    );
    assert_eq!(shown.lines().count(), 1, "{shown}");
    assert_has(
        &shown,
        r#"constraint-unmet: the token requires the argument "table" to be "A""#,
    );
    let all = exits(0, instance.lever(&["audit", "--format", "json"]));
    assert_eq!(
        all.lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect::<Vec<Value>>(),
        entries
    );
}

#[test]
fn a_refusal_on_any_route_leaves_one_line_with_what_the_caller_was_told() {
    let instance = Instance::start(Mock::always_ok());
    let (worker, stranger) = (instance.enrol("worker"), instance.client(None));
    let is_logged = |route: &str, send: &dyn Fn(&str) -> Reply| {
        let before = instance.audit().len();
        let reply = send(&format!("POST {route}"));
        let told: Value = serde_json::from_str(&reply.body).unwrap();
        assert!(
            told["reason"].is_string() && told["message"].is_string(),
            "{told}"
        );
        let fields = ["route", "outcome", "status", "reason", "message"];
        let added: Vec<_> = instance.audit()[before..]
            .iter()
            .map(|entry| json!(fields.map(|field| &entry[field])))
            .collect();
        assert_eq!(
            added,
            [json!([
                route,
                "denied",
                reply.status,
                told["reason"],
                told["message"]
            ])]
        );
    };
    for route in [
        "/enrol",
        "/renew",
        "/provision",
        "/request",
        "/tools",
        "/mcp/ext/",
        "/llm/v1/messages",
        "/nowhere",
    ] {
        is_logged(route, &|route| worker.send(route, &[], "{}"));
        is_logged(route, &|route| stranger.send(route, &[], "{}"));
    }
    for route in [
        "/bootstrap",
        "/revoke",
        "/bump-epoch",
        "/reload",
        "/register",
        "/epoch",
        "/nowhere",
    ] {
        is_logged(route, &|route| {
            instance.try_admin(route, &[], "{}").unwrap()
        });
    }
}

#[test]
fn the_log_holds_no_secret_and_truncates_long_fields() {
    let instance = Instance::start(Mock::always_ok());
    let (manager, ticket) = (instance.manager(), instance.ticket("worker"));
    let token = manager.obtain("llm", "generate");
    instance
        .client(None)
        .post("/enrol", json!({ "ticket": ticket, "csr": "" }))
        .refused(400, "bad-csr");
    manager
        .send(
            "GET /llm/v1/models",
            &[&format!("authorization: Bearer {token}")],
            "",
        )
        .ok();
    manager
        .send(&format!("GET /{token}?{token}"), &[], "")
        .refused(404, "unknown-route");
    manager.post(
        "/request",
        json!({ "tool": token, "op": token, "bound_to": token, "constraints": { &token: token } }),
    );
    manager
        .call(
            "ext",
            &format!("\x1b[2J\n{}", "é".repeat(100_000)),
            json!({}),
            &token,
        )
        .refused(403, "unknown-operation");

    let log = instance.read(".lever-state/audit.jsonl");
    for secret in [
        &token[..16],
        API_KEY,
        &ticket,
        &instance.read(".lever-state/admin.token"),
    ] {
        assert!(
            !log.contains(secret) && !instance.read("broker.log").contains(secret),
            "{secret}"
        );
    }
    assert!(log.lines().all(|line| line.len() < 1000));
    let shown = exits(0, instance.lever(&["audit"]));
    assert!(
        !shown.contains('\x1b') && shown.lines().count() == log.lines().count(),
        "{shown}"
    );
}

#[test]
fn a_call_whose_client_leaves_is_still_recorded() {
    let instance = Instance::start(Mock::new(|_, _| Ok(())));
    let mut connection = instance.manager().connect().unwrap();
    let body = call_body(
        "read",
        json!({ "table": "A" }),
        &instance.manager().obtain("ext", "read"),
    );
    connection.request("POST /mcp/ext/", &[], &body).unwrap();
    eventually("the tool has it", || instance.mock.seen().len() == 1);
    drop(connection);
    eventually("it is recorded", || {
        instance
            .read(".lever-state/audit.jsonl")
            .contains(r#""outcome":"abandoned""#)
    });
}

#[test]
fn follow_continues_past_a_partial_line_and_a_rotation() {
    let mut instance = Instance::start(Mock::always_ok());
    instance.manager();
    instance.broker = None;
    let path = instance.path(".lever-state/audit.jsonl");
    let mut log = OpenOptions::new().append(true).open(&path).unwrap();
    log.write_all(&vec![
        b' ';
        (16 << 20)
            - 1000
            - path.metadata().unwrap().len() as usize
    ])
    .unwrap();
    log.write_all(br#"{"v":1,"ti"#).unwrap();
    for generation in 1..=4 {
        instance.write(
            &format!(".lever-state/audit.{generation}.jsonl"),
            &"\n".repeat(generation),
            0o600,
        );
    }
    instance.restart();

    let (_follower, mut lines) =
        Running::piped(&mut instance.lever(&["audit", "--follow", "--denied"]));
    for number in 0..10 {
        instance
            .manager()
            .send(&format!("GET /nowhere-{number}"), &[], "");
        assert_has(&lines.next().unwrap(), &format!("/nowhere-{number}"));
    }
    assert!(path.metadata().unwrap().len() < 4000);
    assert_eq!(instance.read(".lever-state/audit.4.jsonl"), "\n\n\n");
    assert!(!instance.path(".lever-state/audit.5.jsonl").exists());
    assert_eq!(
        exits(0, instance.lever(&["audit", "--denied"]))
            .matches("unknown-route")
            .count(),
        10
    );
}

/// Returns the route of each entry in the current file. For a gap report, returns the number of
/// lost entries instead.
fn routes_and_losses(instance: &Instance) -> Value {
    instance
        .audit()
        .iter()
        .map(|entry| entry.get("lost").unwrap_or(&entry["route"]).clone())
        .collect()
}

#[test]
fn a_deleted_or_truncated_log_is_reopened_and_counts_lost_entries() {
    let mut instance = Instance::start(Mock::always_ok());
    let path = instance.path(".lever-state/audit.jsonl");
    instance.manager();
    instance.restart();
    let visit = |route: &str| instance.manager().send(&format!("GET {route}"), &[], "");
    visit("/one");
    std::fs::remove_file(&path).unwrap();
    visit("/two");
    assert_eq!(routes_and_losses(&instance), json!([3, "/two"]));
    assert_has(
        &exits(
            0,
            instance.lever(&["audit", "--denied", "--agent", "worker"]),
        ),
        "lost 3 entries",
    );

    std::fs::write(&path, "").unwrap();
    visit("/three");
    assert_eq!(routes_and_losses(&instance), json!([2, "/three"]));

    std::fs::rename(&path, instance.path("archived.jsonl")).unwrap();
    visit("/four");
    assert_eq!(routes_and_losses(&instance), json!(["/four"]));
}

#[test]
#[cfg(target_os = "linux")]
fn entries_lost_to_a_full_disk_are_counted_at_the_next_entry_or_at_exit() {
    for exit in [false, true] {
        let mut instance = Instance::start(Mock::always_ok());
        let path = instance.path(".lever-state/audit.jsonl");
        instance.manager();
        std::fs::remove_file(&path).unwrap();
        std::os::unix::fs::symlink("/dev/full", &path).unwrap();
        instance.restart();
        (0..3).for_each(|_| drop(instance.manager().send("GET /tools", &[], "").ok()));
        std::fs::remove_file(&path).unwrap();
        if exit {
            let broker = &mut instance.broker.as_mut().unwrap().0;
            let pid = nix::unistd::Pid::from_raw(broker.id().cast_signed());
            nix::sys::signal::kill(pid, nix::sys::signal::SIGTERM).unwrap();
            broker.wait().unwrap();
            assert_eq!(routes_and_losses(&instance), json!([3]));
        } else {
            instance.manager().send("GET /tools", &[], "").ok();
            assert_eq!(routes_and_losses(&instance), json!([3, "/tools"]));
        }
    }
}

#[test]
fn follow_continues_past_a_deletion_without_repeating_older_files() {
    let instance = Instance::start(Mock::always_ok());
    let path = instance.path(".lever-state/audit.jsonl");
    let visit = |route: &str| instance.manager().send(&format!("GET {route}"), &[], "");
    visit("/old");
    std::fs::copy(&path, instance.path(".lever-state/audit.1.jsonl")).unwrap();
    visit("/current");
    let (_follower, mut lines) =
        Running::piped(&mut instance.lever(&["audit", "--follow", "--denied"]));
    assert!(lines.any(|line| line.contains("/current")));

    std::fs::remove_file(&path).unwrap();
    visit(&format!("/deleted-{}", "x".repeat(60)));
    assert_has(&lines.next().unwrap(), "lost 4 entries");
    assert_has(&lines.next().unwrap(), "/deleted");
    std::fs::write(&path, "").unwrap();
    visit("/emptied");
    assert_has(&lines.next().unwrap(), "lost 2 entries");
    assert_has(&lines.next().unwrap(), "/emptied");
}

#[test]
fn json_output_escapes_what_a_terminal_would_act_on() {
    let instance = Instance::start(Mock::always_ok());
    let op = "a\u{9b}2J\u{7f}\u{202e}\u{2028}\u{61c}";
    instance
        .manager()
        .call("ext", op, json!({}), "x")
        .refused(403, "unknown-operation");
    let shown = exits(
        0,
        instance.lever(&["audit", "--denied", "--format", "json"]),
    );
    assert!(shown.is_ascii() && !shown.contains('\u{7f}'), "{shown:?}");
    assert_eq!(serde_json::from_str::<Value>(&shown).unwrap()["op"], op);
}
