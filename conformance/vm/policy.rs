//! Tests `lever acceptance CONFIG --policy`.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::seal;
use crate::support::{LIMIT, Workdir, assert_has, verdicts};

/// Uses most kinds of setting. Every file and address that it names is watched.
const SHOP: &str = r#"
name: shop
backend: qemu
tree: workspace
manager:
  command: [./tool.sh]
  allow_ports: [5432, 6379]
  read_only: [policy, "docs/it's fixed"]
  obtain: [{ tool: notes, op: "*" }]
  delegate: [{ tool: db, op: read, to: [boss, reports] }, { tool: llm, op: generate, to: [reports] }]
workers:
  - { name: reports, dir: "work/the reports", obtain: [{ tool: db, op: list }] }
broker:
  manager_identity: boss
  api_key_file: api.key
  llm_upstream: http://127.0.0.1:9000
  tools:
    - name: db
      command: [./tool.sh]
      backend: 127.0.0.1:3201
      operations: [{ name: read, params: [t, filter], caveat_param: { t: table } }, { name: list }]
      allowed_values: { t: [A, "1.10"] }
    - { name: notes, external: true, gate: coarse, backend: 127.0.0.1:3300/mcp }
"#;

fn team() -> Workdir {
    let workdir = Workdir::new();
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/team/lever.yaml");
    fs::copy(example, workdir.path("lever.yaml")).unwrap();
    workdir
}

/// Each file below `dir`, with its size and the time of its last change.
fn files_in(dir: &Path) -> Vec<(PathBuf, u64, i64, i64)> {
    let mut files = Vec::new();
    for entry in dir.read_dir().unwrap().map(Result::unwrap) {
        let found = entry.metadata().unwrap();
        files.push((entry.path(), found.len(), found.ctime(), found.ctime_nsec()));
        if found.is_dir() {
            files.extend(files_in(&entry.path()));
        }
    }
    files.sort();
    files
}

/// Returns a command that starts `lever` without the right to make a network namespace.
fn lever_that_cannot_seal() -> Command {
    let lever = env!("CARGO_BIN_EXE_lever");
    if nix::unistd::geteuid().is_root() {
        let mut command = Command::new("setpriv");
        command.args(["--bounding-set=-sys_admin", lever]);
        return command;
    }
    // The limit applies only inside the user namespace that `seal::enter` made.
    fs::write("/proc/sys/user/max_net_namespaces", "0").unwrap();
    Command::new(lever)
}

#[test]
#[ignore = "starts a guest"]
fn the_example_passes_and_its_table_shows_who_can_do_what() {
    let workdir = team();
    let report = workdir.expect_exit("acceptance lever.yaml --policy", 0);
    assert_has(
        &report,
        &[
            "by enrolling as that worker delegates db.read to reader-a, reader-b refused 4 other tokens sees the whole tree",
            "reader-a calls nothing with a token of its own refused 6 other tokens sees only readers/a",
            "OK 7 pass",
        ],
    );
    assert!(!workdir.expect_exit("matrix", 0).contains("policy"));
}

#[test]
#[ignore = "starts a guest"]
fn access_that_the_config_does_not_give_is_caught_and_named() {
    let run = team().json("acceptance lever.yaml --policy --self-test", 0);
    assert_eq!(verdicts(&run), ["fail"; 3]);
    let reason = |at: usize| run["results"][at]["reason"].as_str().unwrap();
    assert_has(
        reason(0),
        &["reader-b has no `obtain: [{ tool: db, op: read }]`"],
    );
    assert_has(reason(1), &["below-8443"]);
    assert_has(reason(2), &["changes the read-only directory read-only-"]);
    assert_eq!(
        run["access"]["agents"][2]["grants"],
        json!([{"tool": "db", "op": "read", "holder": "reader-b", "state": "not-in-config"}])
    );
}

#[test]
#[ignore = "starts a guest"]
fn a_lab_that_shares_the_hosts_network_leaves_the_real_instance_alone() {
    if !seal::enter() {
        return;
    }
    let workdir = Workdir::new();
    let shop = workdir.path("shop");
    fs::create_dir_all(shop.join("workspace/policy")).unwrap();
    fs::write(shop.join("lever.yaml"), SHOP).unwrap();
    fs::write(shop.join("tool.sh"), "#!/bin/sh\n: >\"$0.ran\"\n").unwrap();
    fs::set_permissions(shop.join("tool.sh"), fs::Permissions::from_mode(0o755)).unwrap();
    // Nothing writes to this FIFO, so a run that opened the key would wait until its timeout.
    let made = Command::new("mkfifo").arg(shop.join("api.key")).status();
    assert!(made.unwrap().success());
    let listeners = [3201, 3300, 5432, 8443, 8444, 9000]
        .map(|port| TcpListener::bind(("127.0.0.1", port)).unwrap());
    let before = files_in(&shop);

    let ran = assert_cmd::Command::from_std(lever_that_cannot_seal())
        .args(["acceptance", "--policy", "--format=json"])
        .arg(&shop)
        .envs(workdir.env.clone())
        .timeout(LIMIT)
        .assert()
        .success();
    let run: Value = serde_json::from_slice(&ran.get_output().stdout).unwrap();
    assert_eq!(verdicts(&run), ["pass"; 6]);
    let access = &run["access"];
    assert_eq!(
        access["host_ports"],
        json!(["allowed-5432", "allowed-6379", "broker-8443"])
    );
    assert_has(
        access["notes"][0].as_str().unwrap(),
        &["broker-8443, admin-8444, allowed-5432, tool-3201, tool-3300."],
    );
    assert_eq!(
        access["agents"][0]["files"],
        "the whole tree; policy is read-only; docs/it's fixed is read-only"
    );

    assert_eq!(files_in(&shop), before);
    for listener in listeners {
        listener.set_nonblocking(true).unwrap();
        assert!(listener.accept().is_err(), "{listener:?} was dialled");
    }
}

#[test]
#[ignore = "starts a guest and 21 agents"]
fn twenty_workers_and_twenty_tools_are_measured_in_full() {
    let names = Vec::from_iter((0..20).map(|at| format!("w{at}")));
    let worker = |at| json!({"name": names[at], "dir": format!("work/{at}"), "obtain": [{"tool": format!("t{at}"), "op": "write"}]});
    let delegation = |at| json!({"tool": format!("t{at}"), "op": "read", "to": names});
    let tool = |at| {
        json!({
            "name": format!("t{at}"), "command": ["./missing"], "backend": format!("127.0.0.1:{}", 3200 + at),
            "operations": [{"name": "read", "params": ["table"]}, {"name": "write"}, {"name": "drop"}],
            "allowed_values": {"table": ["A", "B"]},
        })
    };
    let config = json!({
        "name": "big", "backend": "qemu", "tree": "missing", "accel": "tcg",
        "manager": {"delegate": Vec::from_iter((0..20).map(delegation))},
        "workers": Vec::from_iter((0..20).map(worker)),
        "broker": {"api_key_file": "missing.key", "tools": Vec::from_iter((0..20).map(tool))},
    });
    let workdir = Workdir::new();
    fs::write(workdir.path("lever.yaml"), config.to_string()).unwrap();

    let run = workdir.json("acceptance lever.yaml --policy", 0);
    println!("20 workers and 20 tools took {} ms", run["duration_ms"]);
    assert_eq!(verdicts(&run), ["pass"; 6]);
    let agents = run["access"]["agents"].as_array().unwrap();
    assert_eq!(agents.len(), 21);
    for (at, agent) in agents.iter().enumerate() {
        // Each agent has the model. There are 21 holders, and 61 operations with the model.
        let granted = if at == 0 { 401 } else { 2 };
        assert_eq!(agent["grants"].as_array().unwrap().len(), granted);
        assert_eq!(agent["refused"], 21 * 61 - granted);
    }
    assert_eq!(agents[20]["files"], "only work/19");
    assert!(agents.iter().all(|agent| agent["files"].is_string()));
}
