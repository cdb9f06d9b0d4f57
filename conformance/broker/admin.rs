//! Tests of the admin port: revocation, epochs, reload, and the broker's start and exit.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn changes_need_the_admin_token() {
    let instance = Instance::start(Mock::always_ok());
    for route in [
        "POST /bootstrap",
        "POST /revoke",
        "POST /bump-epoch",
        "POST /reload",
    ] {
        for headers in [
            &[][..],
            &["authorization: Bearer "],
            &["authorization: Bearer wrong"],
        ] {
            instance
                .try_admin(route, headers, r#"{"agent":"manager"}"#)
                .unwrap()
                .refused(403, "bad-admin-token");
        }
    }
    assert_eq!(
        instance.try_admin("GET /epoch", &[], "").unwrap().ok()["epoch"],
        0
    );
    instance.manager().obtain("ext", "read");
}

#[test]
fn a_new_epoch_ends_every_token_also_after_a_restart() {
    let mut instance = Instance::start(Mock::always_ok());
    let old = instance.manager().obtain("ext", "read");
    instance.manager().read(&old).ok();
    assert_has(
        &exits(0, instance.lever(&["broker", "bump-epoch"])),
        "now 1",
    );
    let fresh = instance.manager().obtain("ext", "read");
    for _ in 0..2 {
        instance.manager().read(&old).refused(403, "stale-epoch");
        instance.manager().read(&fresh).ok();
        instance.restart();
    }
}

#[test]
fn a_revoked_agent_is_refused_everywhere_also_after_a_restart() {
    let mut instance = Instance::start(Mock::always_ok());
    let (worker, spare_ticket) = (instance.enrol("worker"), instance.ticket("worker"));
    let mut open = worker.connect().unwrap();
    open.exchange("GET /tools", &[], "").unwrap().ok();
    exits(0, instance.lever(&["revoke", "worker"]));

    open.exchange("GET /tools", &[], "")
        .unwrap()
        .refused(403, "revoked");
    let again = json!({ "ticket": spare_ticket, "csr": csr("worker", &new_key()) });
    instance
        .client(None)
        .post("/enrol", again)
        .refused(403, "revoked");
    for _ in 0..2 {
        for path in [
            "/enrol",
            "/renew",
            "/provision",
            "/request",
            "/tools",
            "/mcp/ext/",
            "/llm/v1/messages",
        ] {
            worker.post(path, json!({})).refused(403, "revoked");
        }
        let manager = instance.manager();
        manager
            .post("/provision", json!({ "worker": "worker" }))
            .refused(403, "revoked");
        manager
            .post(
                "/request",
                json!({ "tool": "ext", "op": "read", "bound_to": "worker" }),
            )
            .refused(403, "revoked");
        manager.read(&manager.obtain("ext", "read")).ok();
        instance.restart();
    }
}

#[test]
fn revocation_ends_open_streams_and_delegated_tokens() {
    let instance = Instance::start(Mock::streaming());
    let (manager, worker) = (instance.manager(), instance.enrol("worker"));
    let delegated = manager.mint(json!({ "tool": "ext", "op": "read", "bound_to": "worker" }));
    let mut ending = [
        manager.stream("POST /llm/v1/messages", &[&manager.llm_header()], "{}"),
        manager.stream("GET /mcp/ext/", &[], ""),
        worker.stream(
            "POST /mcp/ext/",
            &[],
            &call_body("read", json!({ "table": "A" }), &delegated),
        ),
    ];
    instance.revoke("manager");
    ending.iter_mut().for_each(Connection::assert_broken);
    worker.read(&delegated).refused(403, "delegator-revoked");
    worker.stream("POST /llm/v1/messages", &[&worker.llm_header()], "{}");
}

#[test]
fn a_revoked_manager_cannot_come_back_with_a_workers_ticket() {
    let instance = Instance::start(Mock::always_ok());
    let enrol = |ticket| {
        instance.client(None).post(
            "/enrol",
            json!({ "ticket": ticket, "csr": csr("worker", &new_key()) }),
        )
    };
    let (first, second) = (instance.ticket("worker"), instance.ticket("worker"));
    enrol(first).ok();
    instance.revoke("manager");
    enrol(second).refused(403, "delegator-revoked");
    enrol(
        instance
            .admin("POST /ticket", json!({ "agent": "worker" }))
            .field("ticket"),
    )
    .ok();
}

#[test]
fn only_a_name_that_is_declared_or_has_enrolled_can_be_revoked() {
    let mut instance = Instance::start(Mock::always_ok());
    assert_has(
        &exits(1, instance.lever(&["revoke", "wroker"])),
        "did you mean worker?",
    );
    let other = instance.enrol("other");
    instance.config["workers"].as_array_mut().unwrap().pop();
    instance.restart();
    other
        .send("GET /tools", &[], "")
        .refused(403, "unknown-agent");
    exits(0, instance.lever(&["revoke", "other"]));
}

#[test]
fn a_change_that_cannot_be_saved_reports_an_error_and_can_be_repeated() {
    let mut instance = Instance::start(Mock::always_ok());
    let worker = instance.enrol("worker");
    let (state, record) = (
        instance.path(".lever-state"),
        instance.path(".lever-state/revocation.json"),
    );
    // Root ignores the directory's mode, but cannot rename a file over a directory.
    eventually("the ledger is a directory", || {
        let _ = fs::remove_file(&record);
        fs::create_dir(&record).is_ok()
    });
    fs::set_permissions(&state, fs::Permissions::from_mode(0o500)).unwrap();
    for command in [["revoke", "worker"], ["broker", "bump-epoch"]] {
        let said = exits(1, instance.lever(&command));
        assert_has(&said, "revocation.json");
        assert_has(&said, "not-saved");
    }
    worker.send("GET /tools", &[], "").refused(403, "revoked");

    fs::set_permissions(&state, fs::Permissions::from_mode(0o700)).unwrap();
    fs::remove_dir(&record).unwrap();
    exits(0, instance.lever(&["revoke", "worker"]));
    instance.restart();
    worker.send("GET /tools", &[], "").refused(403, "revoked");
}

#[test]
fn revoke_works_when_the_tree_is_gone() {
    let instance = Instance::start(Mock::always_ok());
    fs::remove_dir_all(instance.path("workspace")).unwrap();
    exits(0, instance.lever(&["revoke", "worker"]));
}

#[test]
fn damaged_state_stops_the_broker_and_is_left_alone() {
    let mut instance = Instance::start(Mock::always_ok());
    instance.revoke("worker");
    instance.broker = None;
    let newer = r#"{"version":2,"min_epoch":0,"revoked":[]}"#;
    for (file, text) in [
        ("revocation.json", ""),
        ("revocation.json", "{}"),
        ("revocation.json", newer),
        ("ca.key", "x"),
        ("broker.key", "x"),
        ("admin.token", ""),
    ] {
        let path = format!(".lever-state/{file}");
        let good = instance.read(&path);
        instance.write(&path, text, 0o600);
        assert_has(&exits(1, instance.lever(&["broker", "serve"])), file);
        assert_eq!(instance.read(&path), text);
        instance.write(&path, &good, 0o600);
    }
}

#[test]
fn only_the_owner_can_read_the_state() {
    let instance = Instance::start(Mock::always_ok());
    instance.revoke("worker");
    for file in [
        "",
        "ca.key",
        "broker.key",
        "admin.token",
        "revocation.json",
        "audit.jsonl",
    ] {
        let mode = instance
            .path(".lever-state")
            .join(file)
            .metadata()
            .unwrap()
            .permissions()
            .mode();
        assert_eq!(mode & 0o077, 0, "{file}");
    }
}

#[test]
fn there_is_one_broker_for_an_instance_and_for_a_port() {
    let instance = Instance::start(Mock::always_ok());
    assert_has(
        &exits(1, instance.lever(&["broker", "serve"])),
        "already running",
    );
    let mut second = Instance::new(Mock::always_ok());
    second.config["broker"]["admin_port"] = instance.port("admin_port").into();
    second.save();
    assert_has(
        &exits(1, second.lever(&["broker", "serve"])),
        "change broker.admin_port",
    );
    exits(0, second.lever(&["revoke", "worker"]));
    instance.enrol("worker");
}

#[test]
fn a_reload_applies_grants_and_the_key_to_open_connections() {
    let mut instance = Instance::start(Mock::always_ok());
    let worker = instance.enrol("worker");
    let token = instance.manager().obtain("ext", "read");
    let mut open = instance.manager().connect().unwrap();
    let mut read = || {
        open.exchange(
            "POST /mcp/ext/",
            &[],
            &call_body("read", json!({ "table": "A" }), &token),
        )
        .unwrap()
    };
    read().ok();

    instance.config["workers"][0]["obtain"] = instance.config["manager"]["obtain"].take();
    instance.save();
    instance.write("key", "sk-fake-rotated", 0o600);
    exits(0, instance.lever(&["reload"]));
    read().refused(403, "grant-withdrawn");
    worker.read(&worker.obtain("ext", "read")).ok();
    worker
        .send("GET /llm/v1/models", &[&worker.llm_header()], "")
        .ok();
    assert_eq!(
        instance.mock.last().header("x-api-key"),
        Some("sk-fake-rotated")
    );
}

#[test]
fn a_reload_that_cannot_be_applied_changes_nothing() {
    let mut instance = Instance::start(Mock::always_ok());
    let before = instance.admin("GET /epoch", json!({})).ok();
    instance.config["manager"]["obtain"] = json!([]);
    instance.config["broker"]["jail_port"] = free_port().into();
    instance.save();
    assert_has(&exits(1, instance.lever(&["reload"])), "lever apply");
    instance.write("lever.yaml", "name: [", 0o600);
    exits(2, instance.lever(&["reload"]));
    instance
        .admin("POST /reload", json!({}))
        .refused(400, "bad-config");
    assert_eq!(instance.admin("GET /epoch", json!({})).ok(), before);
}

#[test]
fn a_reload_that_cannot_be_recorded_narrows_the_grants_and_reports_the_rest() {
    let mut instance = Instance::start(Mock::always_ok());
    let token = instance.manager().obtain("ext", "read");
    let applied = instance.path(".lever-state/applied.json");
    eventually("the record is a directory", || {
        let _ = fs::remove_file(&applied);
        fs::create_dir(&applied).is_ok()
    });
    instance.config["manager"]["obtain"] = json!([]);
    instance.save();
    assert_has(&exits(1, instance.lever(&["reload"])), "not-saved");
    instance
        .manager()
        .read(&token)
        .refused(403, "grant-withdrawn");
}

#[test]
fn the_config_hash_covers_every_grant() {
    let mut instance = Instance::start(Mock::always_ok());
    let hash = |instance: &Instance| instance.admin("GET /epoch", json!({})).field("config_hash");
    let mut seen = vec![hash(&instance)];
    instance.restart();
    assert_eq!(hash(&instance), seen[0]);
    let changes: [fn(&mut Value); 6] = [
        |config| config["manager"]["obtain"][0]["op"] = json!("write"),
        |config| config["manager"]["delegate"][0]["to"] = json!(["other"]),
        |config| config["workers"][1]["obtain"] = json!([{ "tool": "ext", "op": "read" }]),
        |config| {
            config["workers"][1]["delegate"] =
                json!([{ "tool": "ext", "op": "read", "to": ["worker"] }])
        },
        |config| config["broker"]["tools"][0]["allowed_values"]["table"] = json!(["A"]),
        |config| config["broker"]["grant_ttl"] = json!("1h"),
    ];
    for change in changes {
        change(&mut instance.config);
        instance.save();
        instance.admin("POST /reload", json!({})).ok();
        assert!(!seen.contains(&hash(&instance)));
        seen.push(hash(&instance));
    }
}
