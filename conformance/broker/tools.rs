//! Tests of first-party tools, and of the reference tool.

use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::*;

const DB: [&str; 5] = ["lever-tool-db", "-dsn", "file:ref.db", "-log", "db.log"];

/// An instance whose `db` tool is a script. The script records its pid and environment, and the pid
/// of a child that ignores SIGTERM.
pub fn instance_with_script_tool() -> Instance {
    let mut instance = Instance::new(Mock::always_ok());
    let tool = env!("CARGO_BIN_EXE_lever-tool-db");
    let script = format!(
        "echo $$ >>pids; env >env; echo \"$@\" >args\n(trap '' TERM; exec sleep 300) &\necho $! >>pids\nexec '{tool}' \"$@\"\n"
    );
    instance.write("tool.sh", &script, 0o600);
    instance.add_db(&["/bin/sh", "tool.sh", "-dsn", "file:a $b.db"]);
    instance
}

/// Returns the pids that the script recorded and that are still running.
pub fn surviving_pids(instance: &Instance) -> Vec<i32> {
    let pids = instance.read("pids").lines().collect::<Vec<_>>().join(",");
    let listed = Command::new("ps")
        .args(["-o", "pid=,stat=", "-p", &pids])
        .output()
        .unwrap()
        .stdout;
    let listed = String::from_utf8(listed).unwrap();
    let rows = listed.lines().filter_map(|row| row.trim().split_once(' '));
    rows.filter(|(_, state)| !state.contains('Z'))
        .map(|(pid, _)| pid.parse().unwrap())
        .collect()
}

fn read(instance: &Instance, arguments: Value) -> Reply {
    instance.manager().call(
        "db",
        "read",
        arguments,
        &instance.manager().obtain("db", "read"),
    )
}

fn rows(reply: Reply) -> Value {
    serde_json::from_str(reply.ok()["result"]["content"][0]["text"].as_str().unwrap()).unwrap()
}

fn backend(instance: &Instance) -> String {
    instance.config["broker"]["tools"][2]["backend"]
        .as_str()
        .unwrap()
        .to_owned()
}

#[test]
fn only_the_broker_keeps_the_reference_tool_from_table_c() {
    let mut instance = Instance::new(Mock::always_ok());
    instance.add_db(&DB);
    instance.restart();
    let alice = json!([{ "id": 1, "owner": "alice" }, { "id": 2, "owner": "alice" }]);
    assert_eq!(
        rows(read(&instance, json!({ "table": "A", "filter": "alice" }))),
        alice
    );
    assert_eq!(
        rows(read(
            &instance,
            json!({ "table": "A", "filter": "' OR ''='" })
        )),
        json!([])
    );
    read(&instance, json!({ "table": "C" })).refused(403, "value-not-allowed");
    assert_eq!(instance.read("db.log").lines().count(), 2);

    instance.config["broker"]["tools"][2]["allowed_values"] = json!({});
    instance.restart();
    assert_eq!(
        rows(read(&instance, json!({ "table": "C" })))
            .as_array()
            .unwrap()
            .len(),
        2
    );
    assert_eq!(
        rows(read(&instance, json!({ "table": "A", "filter": "alice" }))),
        alice
    );
    assert_eq!(
        read(&instance, json!({ "table": "A; DROP TABLE B" })).ok()["result"]["isError"],
        true
    );
}

#[test]
fn the_reference_tool_checks_tokens_itself_and_logs_what_it_refuses() {
    let mut instance = Instance::new(Mock::always_ok());
    instance.add_db(&DB);
    instance.restart();
    let token = instance
        .manager()
        .mint(json!({ "tool": "db", "op": "read", "constraints": { "table": "A" } }));
    let port = backend(&instance)
        .rsplit(':')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    let direct = |caller: &str, table: &str, token: &str| {
        let body = call_body("read", json!({ "table": table }), token);
        Connection::plain(port)
            .unwrap()
            .exchange("POST /", &[&format!("x-lever-caller: {caller}")], &body)
            .unwrap()
    };
    direct("manager", "A", &token).ok();
    direct("manager", "A", "").refused(403, "no-token");
    direct("manager", "C", &token).refused(403, "constraint-unmet");
    direct("worker", "A", &token).refused(403, "wrong-holder");
    // The broker ignores a caller header that the client sets.
    let body = call_body("read", json!({ "table": "A" }), &token);
    instance
        .manager()
        .send("POST /mcp/db/", &["x-lever-caller: worker"], &body)
        .ok();
    instance.admin("POST /bump-epoch", json!({})).ok();
    direct("manager", "A", &token).refused(403, "stale-epoch");
    assert_eq!(instance.read("db.log").lines().count(), 6);
    assert!(!instance.read("db.log").contains(&token[..20]));
}

#[test]
fn a_tool_gets_its_flags_with_no_shell_and_a_bare_environment() {
    let instance = instance_with_script_tool().started();
    let flags = format!(
        "-backend {} -admin http://127.0.0.1:{}",
        backend(&instance),
        instance.port("admin_port")
    );
    assert_eq!(
        instance.read("args"),
        format!("-dsn file:a $b.db {flags}\n")
    );
    assert_has(&instance.read("env"), "PATH=");
    assert!(!instance.read("env").contains("SECRET"));
}

#[test]
fn a_tool_that_dies_is_restarted_without_its_children() {
    let instance = instance_with_script_tool().started();
    let first = surviving_pids(&instance);
    let tool = instance
        .read("pids")
        .lines()
        .next()
        .unwrap()
        .parse()
        .unwrap();
    kill(Pid::from_raw(tool), Signal::SIGKILL).unwrap();
    eventually("the first are gone", || {
        surviving_pids(&instance)
            .iter()
            .all(|pid| !first.contains(pid))
    });
    eventually("it answers again", || {
        read(&instance, json!({ "table": "A" })).status == 200
    });
}

#[test]
fn a_tool_and_its_children_die_with_the_broker() {
    for (signal, code) in [(Signal::SIGTERM, Some(0)), (Signal::SIGKILL, None)] {
        let mut instance = instance_with_script_tool().started();
        assert_eq!(surviving_pids(&instance).len(), 2);
        let broker = &mut instance.broker.as_mut().unwrap().0;
        kill(Pid::from_raw(broker.id() as i32), signal).unwrap();
        assert_eq!(broker.wait().unwrap().code(), code);
        eventually("no tool is left", || surviving_pids(&instance).is_empty());
    }
}

#[test]
fn a_tool_that_cannot_start_stops_the_broker_with_the_cause() {
    for (command, cause) in [
        (&["no-such-tool"][..], "neither beside lever nor on PATH"),
        (
            &["lever-tool-db", "-dsn", "file:missing/ref.db"],
            "cannot open the database",
        ),
        (
            &["lever-tool-db", "-name", "other"],
            "registration-mismatch",
        ),
    ] {
        let mut instance = Instance::new(Mock::always_ok());
        instance.add_db(command);
        instance.save();
        let said = exits(1, instance.lever(&["broker", "serve"]));
        assert_has(&said, "the tool db did not start");
        assert_has(&said, cause);
    }
}

#[test]
fn another_program_on_a_tools_port_is_not_taken_for_the_tool() {
    let (mut instance, squatter) = (Instance::start(Mock::always_ok()), Mock::always_ok());
    instance.add_db(&DB);
    instance.config["broker"]["tools"][2]["backend"] =
        json!(format!("127.0.0.1:{}", squatter.port));
    instance.save();
    assert_has(
        &exits(1, instance.lever(&["reload"])),
        "another program listens",
    );
    read(&instance, json!({ "table": "A" })).refused(502, "tool-unavailable");
    assert_eq!(squatter.seen().len(), 0);
}

#[test]
fn a_registration_cannot_widen_the_config() {
    let instance = instance_with_script_tool().started();
    let register = |change: Value| {
        let mut claim = json!({ "name": "db", "backend": backend(&instance), "operations": [{ "name": "read", "caveat_param": null }], "first_party": true, "allowed_values": null });
        claim
            .as_object_mut()
            .unwrap()
            .extend(change.as_object().unwrap().clone());
        instance
            .try_admin("POST /register", &[], &claim.to_string())
            .unwrap()
    };
    assert_eq!(
        register(json!({})).ok(),
        json!({ "public_key": instance.read(".lever-state/broker.pub"), "epoch": 0 })
    );
    for change in [
        json!({ "name": "new" }),
        json!({ "name": "ext" }),
        json!({ "backend": format!("127.0.0.1:{}", instance.mock.port) }),
        json!({ "first_party": false }),
        json!({ "operations": [{ "name": "drop" }] }),
        json!({ "operations": [{ "name": "read", "caveat_param": { "table": "ignored" } }] }),
        json!({ "allowed_values": { "table": ["A", "C"] } }),
    ] {
        register(change).refused(403, "registration-mismatch");
    }
    read(&instance, json!({ "table": "C" })).refused(403, "value-not-allowed");
}

#[test]
fn a_reload_starts_and_stops_only_the_tools_that_changed() {
    let mut instance = instance_with_script_tool().started();
    let (first, with_db) = (surviving_pids(&instance), instance.config.clone());
    exits(0, instance.lever(&["reload"]));
    assert_eq!(surviving_pids(&instance), first);

    instance.config["broker"]["tools"]
        .as_array_mut()
        .unwrap()
        .pop();
    instance.config["manager"]["obtain"] = json!([]);
    instance.save();
    exits(0, instance.lever(&["reload"]));
    eventually("the tool is gone", || surviving_pids(&instance).is_empty());

    instance.config = with_db;
    instance.save();
    exits(0, instance.lever(&["reload"]));
    read(&instance, json!({ "table": "A" })).ok();
}
