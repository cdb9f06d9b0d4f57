//! Tests that the operator's commands work, and report truthfully, whatever else is broken.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;

use crate::support::*;

const LEDGER: &str = ".lever-state/revocation.json";

/// Makes saving the ledger fail by putting a directory at its path. A file cannot be renamed over a
/// directory.
fn make_ledger_unwritable(instance: &Instance) {
    eventually("the ledger is a directory", || {
        let _ = fs::remove_file(instance.path(LEDGER));
        fs::create_dir(instance.path(LEDGER)).is_ok()
    });
}

fn has_ended(instance: &mut Instance) -> bool {
    instance
        .broker
        .as_mut()
        .unwrap()
        .0
        .try_wait()
        .unwrap()
        .is_some()
}

#[test]
fn control_commands_act_on_what_runs_after_a_bad_edit() {
    let edits: [fn(&mut Instance); 4] = [
        |instance| {
            instance.write(
                "lever.yaml",
                &instance.read("lever.yaml").replace("workers", "wrokers"),
                0o600,
            )
        },
        |instance| instance.write("lever.yaml", "name: [", 0o600),
        |instance| fs::remove_file(instance.path("lever.yaml")).unwrap(),
        |instance| {
            instance.config["broker"]["admin_port"] = free_port().into();
            instance.save();
        },
    ];
    for edit in edits {
        let mut instance = Instance::start(Mock::always_ok());
        let (worker, token) = (
            instance.enrol("worker"),
            instance.manager().obtain("ext", "read"),
        );
        edit(&mut instance);
        assert_has(
            &exits(0, instance.lever(&["revoke", "worker"])),
            "the config that was last applied",
        );
        worker.send("GET /tools", &[], "").refused(403, "revoked");
        exits(0, instance.lever(&["broker", "bump-epoch"]));
        instance.manager().read(&token).refused(403, "stale-epoch");
        assert_has(&exits(0, instance.lever(&["audit"])), "/revoke");
        assert_has(&exits(0, instance.lever(&["status"])), ", running");
        exits(0, instance.lever(&["stop"]));
        eventually("the broker has ended", || has_ended(&mut instance));
        exits(0, instance.lever(&["destroy"]));
        assert!(!instance.path(".lever-state").exists());
    }
}

#[test]
fn a_worker_that_damages_its_directory_cannot_keep_its_grant() {
    let mut instance = Instance::new(Mock::always_ok());
    instance.config["workers"][0]["obtain"] = json!([{ "tool": "ext", "op": "read" }]);
    instance.restart();
    let worker = instance.enrol("worker");
    let token = worker.obtain("ext", "read");
    symlink("/", instance.path("workspace/worker")).unwrap();
    instance.write("workspace/other", "a file", 0o644);

    instance.config["workers"][0]["obtain"] = json!([]);
    instance.save();
    assert_has(
        &exits(0, instance.lever(&["reload"])),
        "worker cannot be started",
    );
    worker.read(&token).refused(403, "grant-withdrawn");
    assert_has(
        &exits(2, instance.lever(&["worker", "start", "worker"])),
        "is a symbolic link",
    );
    exits(2, instance.lever(&["config", "check"]));
    instance.restart();
}

#[test]
fn a_revocation_holds_when_the_broker_is_down() {
    let mut instance = Instance::start(Mock::always_ok());
    let (worker, token) = (
        instance.enrol("worker"),
        instance.manager().obtain("ext", "read"),
    );
    instance.broker = None;
    assert_has(
        &exits(1, instance.lever(&["revoke", "wroker"])),
        "did you mean worker?",
    );
    exits(0, instance.lever(&["revoke", "worker"]));
    assert_has(
        &exits(0, instance.lever(&["broker", "bump-epoch"])),
        "now 1",
    );
    instance.restart();
    worker.send("GET /tools", &[], "").refused(403, "revoked");
    instance.manager().read(&token).refused(403, "stale-epoch");
    assert!(
        instance
            .audit()
            .iter()
            .any(|entry| entry["route"] == "/revoke" && entry["subject"] == "worker")
    );
}

#[test]
fn a_revocation_does_not_wait_for_a_tool_that_never_starts() {
    let mut instance = Instance::start(Mock::always_ok());
    let worker = instance.enrol("worker");
    instance.add_db(&["sh", "-c", "sleep 600"]);
    instance.spawn();
    eventually("the broker listens", || {
        Connection::plain(instance.port("admin_port")).is_ok()
    });
    exits(0, instance.lever(&["revoke", "worker"]));
    assert!(
        !has_ended(&mut instance),
        "the revocation waited for the broker to give up"
    );
    worker.send("GET /tools", &[], "").refused(403, "revoked");
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&instance.read(LEDGER)).unwrap()["revoked"],
        json!(["worker"])
    );
}

#[test]
fn a_revocation_that_could_not_be_saved_is_saved_as_soon_as_it_can_be() {
    let mut instance = Instance::start(Mock::always_ok());
    let worker = instance.enrol("worker");
    make_ledger_unwritable(&instance);
    assert_has(
        &exits(1, instance.lever(&["revoke", "worker"])),
        "not-saved",
    );
    fs::remove_dir(instance.path(LEDGER)).unwrap();
    eventually("the ledger is saved", || instance.path(LEDGER).exists());
    instance.restart();
    worker.send("GET /tools", &[], "").refused(403, "revoked");
}

#[test]
fn a_revocation_that_could_not_be_saved_outlives_the_broker() {
    let mut instance = Instance::start(Mock::always_ok());
    let (worker, token) = (
        instance.enrol("worker"),
        instance.manager().obtain("ext", "read"),
    );
    let before = instance.read(LEDGER);
    make_ledger_unwritable(&instance);
    exits(1, instance.lever(&["revoke", "worker"]));
    exits(1, instance.lever(&["broker", "bump-epoch"]));
    instance.broker = None;
    fs::remove_dir(instance.path(LEDGER)).unwrap();
    instance.write(LEDGER, &before, 0o600);
    instance.restart();
    worker.send("GET /tools", &[], "").refused(403, "revoked");
    instance.manager().read(&token).refused(403, "stale-epoch");
}

#[test]
fn an_unreachable_broker_is_stopped_and_the_revocation_holds() {
    let mut instance = Instance::start(Mock::always_ok());
    let worker = instance.enrol("worker");
    fs::remove_file(instance.path(".lever-state/admin.token")).unwrap();
    assert_has(
        &exits(0, instance.lever(&["revoke", "worker"])),
        "the broker is ended",
    );
    instance.restart();
    worker.send("GET /tools", &[], "").refused(403, "revoked");
}

#[test]
fn old_keys_are_not_used_without_the_revocations() {
    for is_of_the_first_release in [false, true] {
        let mut instance = Instance::start(Mock::always_ok());
        instance.revoke("worker");
        instance.broker = None;
        fs::remove_file(instance.path(LEDGER)).unwrap();
        let lost = if is_of_the_first_release {
            "revocation.made"
        } else {
            "audit.jsonl"
        };
        let _ = fs::remove_file(instance.path(".lever-state").join(lost));
        assert_has(
            &exits(1, instance.lever(&["broker", "serve"])),
            "revocation.json is missing",
        );
        for key in ["ca.crt", "ca.key", "broker.key"] {
            fs::remove_file(instance.path(".lever-state").join(key)).unwrap();
        }
        instance.restart();
    }
}

#[test]
fn the_first_releases_state_opens_without_a_ledger_if_nobody_enrolled() {
    let mut instance = Instance::start(Mock::always_ok());
    instance.broker = None;
    for file in [LEDGER, ".lever-state/revocation.made"] {
        let _ = fs::remove_file(instance.path(file));
    }
    instance.restart();
    instance.enrol("worker");
}

#[test]
fn a_broker_ends_when_its_state_is_deleted() {
    let mut instance = Instance::start(Mock::always_ok());
    eventually("the state is deleted", || {
        fs::remove_dir_all(instance.path(".lever-state")).is_ok()
    });
    eventually("the broker has ended", || has_ended(&mut instance));
}

#[test]
fn a_broker_ends_when_its_state_is_moved() {
    let mut instance = Instance::start(Mock::always_ok());
    fs::rename(instance.path(".lever-state"), instance.path("trash")).unwrap();
    eventually("the broker has ended", || has_ended(&mut instance));
    assert_has(
        &exits(0, instance.lever(&["destroy"])),
        "No machine lever-test was found",
    );
}

#[test]
fn a_foreground_broker_is_shown_and_stopped() {
    let mut instance = Instance::start(Mock::always_ok());
    let status = |instance: &Instance| exits(0, instance.lever(&["status", "--format", "json"]));
    assert_has(&status(&instance), r#""broker": "running""#);
    exits(0, instance.lever(&["stop"]));
    eventually("the broker has ended", || has_ended(&mut instance));
    assert_has(&status(&instance), r#""broker": "stopped""#);
}

#[test]
fn another_config_in_the_directory_cannot_use_the_state() {
    for is_of_the_first_release in [false, true] {
        let mut instance = Instance::start(Mock::always_ok());
        instance.broker = None;
        if is_of_the_first_release {
            let _ = fs::remove_file(instance.path(".lever-state/applied.json"));
            fs::create_dir(instance.path(".lever-state/vm")).unwrap();
            let machine =
                json!({ "version": 1, "tree": instance.path("workspace").canonicalize().unwrap() });
            instance.write(".lever-state/vm/machine.json", &machine.to_string(), 0o600);
        }
        instance.write(
            "staging.yaml",
            "{name: staging, backend: qemu, tree: workspace}",
            0o600,
        );
        for command in [
            &["destroy"][..],
            &["stop"],
            &["apply"],
            &["revoke", "manager"],
            &["broker", "serve"],
        ] {
            let said = exits(1, instance.lever(&[command, &["staging.yaml"]].concat()));
            assert_has(&said, "belongs to lever-test");
        }
        assert!(instance.path(".lever-state/ca.key").exists());

        // A renamed config is still the same instance.
        fs::rename(instance.path("lever.yaml"), instance.path("shop.yaml")).unwrap();
        exits(0, instance.lever(&["destroy", "shop.yaml"]));
    }
}

#[test]
fn no_program_is_taken_from_the_tree() {
    let instance = Instance::new(Mock::always_ok());
    fs::create_dir_all(instance.path("workspace/.venv/bin")).unwrap();
    fs::create_dir(instance.path("bin")).unwrap();
    symlink("workspace/.venv/bin", instance.path("linked")).unwrap();
    symlink("../bin", instance.path("workspace/way-out")).unwrap();
    let plant = |dir: &str, mark: &str| {
        let script = format!("#!/bin/sh\n: >{}\nexit 1\n", instance.path(mark).display());
        instance.write(&format!("{dir}/limactl"), &script, 0o755);
        for program in ["orb", "qemu-system-x86_64", "qemu-system-aarch64"] {
            instance.write(&format!("{dir}/{program}"), &script, 0o755);
        }
    };
    let ran = |dir: &str| {
        let _ = fs::remove_file(instance.path("ran"));
        // This command reads no config.
        let mut backends = instance.lever(&["backends"]);
        backends.current_dir("/").env("PATH", instance.path(dir));
        exits(0, backends);
        instance.path("ran").exists()
    };
    plant("bin", "ran");
    plant("workspace/.venv/bin", "ran");
    assert!(ran("bin"), "the control did not run");
    for dir in [
        "workspace/.venv/bin",
        "linked",
        "bin/../workspace/.venv/bin",
        "workspace/way-out",
    ] {
        assert!(!ran(dir), "{dir}");
    }
    fs::create_dir(instance.path("links")).unwrap();
    symlink("../workspace/.venv/bin/orb", instance.path("links/orb")).unwrap();
    assert!(!ran("links"));
}

#[test]
fn a_program_that_an_agent_plants_neither_replaces_a_tool_nor_blocks_a_reload() {
    let mut instance = Instance::new(Mock::always_ok());
    instance.add_db(&["lever-tool-db", "-dsn", "file:ref.db"]);
    instance.restart();
    instance.write("workspace/lever-tool-db", "#!/bin/sh\n", 0o755);
    let mut reload = instance.lever(&["reload"]);
    reload.env("PATH", instance.path("workspace"));
    exits(0, reload);
}

#[test]
fn a_key_file_may_be_a_line_of_a_dotenv_file() {
    let mut instance = Instance::new(Mock::always_ok());
    instance.write(
        "key",
        &format!("# work\nexport ANTHROPIC_API_KEY=\"{API_KEY}\"\n"),
        0o600,
    );
    instance.restart();
    instance
        .manager()
        .send(
            "GET /llm/v1/models",
            &[&instance.manager().llm_header()],
            "",
        )
        .ok();
    assert_eq!(instance.mock.last().header("x-api-key"), Some(API_KEY));
    instance.write("key", "OTHER=1\nMORE=2\n", 0o600);
    assert_has(
        &exits(2, instance.lever(&["config", "check"])),
        "does not hold one secret",
    );
}

#[test]
fn config_check_names_a_tool_that_cannot_start() {
    for (command, cause) in [
        (
            &["npx", "-y", "@modelcontextprotocol/server-memory"][..],
            "looks like a stdio MCP server",
        ),
        (&["no-such-program"], "neither beside lever nor on PATH"),
        (&["./absent"], "missing or not executable"),
    ] {
        let mut instance = Instance::new(Mock::always_ok());
        instance.add_db(command);
        instance.save();
        assert_has(&exits(0, instance.lever(&["config", "check"])), cause);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_port_that_is_taken_is_found_before_a_machine_is_made() {
    if !seal::enter() {
        return;
    }
    let instance = Instance::new(Mock::always_ok());
    let _other = std::net::TcpListener::bind(("127.0.0.1", instance.port("jail_port"))).unwrap();
    assert_has(
        &exits(1, instance.lever(&["apply"])),
        "change broker.jail_port",
    );
    assert!(!instance.path(".lever-state/vm").exists());
}
