//! Tests of the `lever` commands that start no VM.

use std::fs;
use std::path::Path;
use std::time::Duration;

use assert_cmd::Command;
use serde_json::Value;

const LIMIT: Duration = Duration::from_secs(120);

fn lever(dir: &Path, line: &str) -> Command {
    let mut lever = Command::new(env!("CARGO_BIN_EXE_lever"));
    lever
        .args(line.split(' '))
        .current_dir(dir)
        .env("XDG_CACHE_HOME", dir.join("cache"))
        .env("XDG_DATA_HOME", dir.join("data"))
        .timeout(LIMIT);
    lever
}

fn output_of(dir: &Path, line: &str, code: i32) -> String {
    let output = lever(dir, line).assert().code(code).get_output().clone();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

fn json(dir: &Path, line: &str) -> Value {
    serde_json::from_slice(
        &lever(dir, &format!("{line} --format json"))
            .output()
            .unwrap()
            .stdout,
    )
    .unwrap()
}

#[test]
fn bad_input_exits_with_2_before_any_download() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    fs::create_dir(dir.join("mine")).unwrap();
    fs::write(
        dir.join("mine/a.yaml"),
        "id: a\nguarantee: lifecycle\ntitel: A\nsteps: []\n",
    )
    .unwrap();
    fs::create_dir(dir.join("scripted")).unwrap();
    fs::write(
        dir.join("scripted/a.yaml"),
        "{id: a, guarantee: lifecycle, title: A, steps: [{name: a, run: {from: guest, sh: id, prints: a}}]}",
    )
    .unwrap();
    fs::write(dir.join("file"), "{").unwrap();
    let cases = [
        ("acceptance --only nothing-*", "matches no scenario"),
        ("acceptance --scenarios mine", "mine/a.yaml:3"),
        (
            "acceptance --scenarios absent",
            "cannot read the directory absent",
        ),
        ("acceptance --baseline file", "truncated"),
        ("acceptance --out file/below", "--out: cannot write"),
        (
            "acceptance --lan-target 127.0.0.1:80",
            "one device on your network",
        ),
        (
            "acceptance --lan-target printer",
            "write an address and a port",
        ),
        ("acceptance absent.yaml", "there is no such file"),
        ("acceptance --quick --all", "cannot be used with '--all'"),
        ("acceptance --quick --only a", "cannot be used with '--only"),
        ("acceptance --jobs 0", "not in 1..=16"),
        ("acceptance -j 17", "not in 1..=16"),
        ("acceptance --jobs 2 --keep", "cannot be used with '--keep'"),
        ("acceptance --policy", "--policy needs the config"),
        (
            "acceptance --policy --quick",
            "cannot be used with '--quick'",
        ),
        ("acceptance --policy -j 2", "cannot be used with '--jobs"),
        ("verify --scenarios mine", "mine/a.yaml:3"),
        ("verify --scenarios scripted", "`lever verify` runs none"),
        ("verify", "run `lever init`"),
        ("verify --watch soon", "--watch"),
    ];
    for (line, message) in cases {
        let output = output_of(dir, line, 2);
        assert!(output.contains(message), "{line}: {output}");
    }
    assert!(!dir.join("cache").exists());
}

#[test]
fn the_default_is_every_scenario_and_quick_is_the_gate() {
    let dir = tempfile::tempdir().unwrap();
    let list = |line| json(dir.path(), line).as_array().unwrap().clone();
    let default = list("acceptance --list");
    assert_eq!(default, list("acceptance --list --all"));
    let (gate, rest): (Vec<_>, Vec<_>) = default
        .into_iter()
        .partition(|scenario| scenario["suite"] == "gate");
    assert!(!gate.is_empty() && !rest.is_empty());
    assert_eq!(gate, list("acceptance --list --quick"));
}

#[test]
fn the_rules_for_a_config_are_shown_with_no_vm() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(
        dir.path().join("lever.yaml"),
        "{name: a, backend: lima, tree: w, egress: closed, manager: {allow_ports: [5432]}}",
    )
    .unwrap();
    let shown = json(dir.path(), "egress show");
    let rules = shown["ipv4"].as_array().unwrap();
    assert!(rules.contains(
        &"-A LEVER_EGRESS -d 192.168.5.2/32 -p tcp -m tcp --dport 5432 -j ACCEPT".into()
    ));
    assert_eq!(rules.last().unwrap(), "-A LEVER_EGRESS -j DROP");
    assert!(!dir.path().join(".lever-state").exists());
}

#[test]
fn doctor_names_a_port_in_use_and_its_key() {
    let dir = tempfile::tempdir().unwrap();
    output_of(dir.path(), "init --name a", 0);
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let backend = json(dir.path(), "config check")["backend"].clone();
    let config = format!(
        "{{name: a, backend: {backend}, tree: workspace, broker: {{jail_port: {}}}}}",
        taken.local_addr().unwrap().port()
    );
    fs::write(dir.path().join("lever.yaml"), config).unwrap();
    let report = json(dir.path(), "doctor");
    let ports = report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .find(|check| check["name"] == "ports")
        .unwrap();
    assert!(
        report["ok"] == false
            && ports["status"] == "fail"
            && ports["detail"]
                .as_str()
                .unwrap()
                .contains("broker.jail_port")
    );
}

#[test]
fn a_bundle_has_the_logs_and_no_secret_and_replaces_no_file() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    let write = |name: &str, text: &str| fs::write(dir.join(name), text).unwrap();
    fs::create_dir_all(dir.join(".lever-state/vm")).unwrap();
    let (key, admin) = ("fake-SECRET-key", "5ec2e7".repeat(11)[..64].to_owned());
    write("key", &format!("{key}\n"));
    write(
        ".lever-state/vm/qemu.log",
        &format!("qemu says \x1b[2J {key} {admin} http://me:SECRET@proxy/"),
    );
    write(".lever-state/broker-process.log", "a tool's SECRET");
    let config = "{name: a, backend: lima, tree: w, broker: {api_key_file: key, tools: \
                  [{name: t, command: [x, --password, SECRET], backend: '127.0.0.1:9', operations: [{name: r}]}]}}";
    let misspelt = config.replace("tree: w", "tree: w, egress: SECRET");
    for (name, config) in [("valid.txt", config), ("misspelt.txt", &misspelt)] {
        write("lever.yaml", config);
        lever(dir, &format!("doctor --bundle {name}"))
            .env("TOKEN", "SECRET")
            .assert()
            .code(1);
        let bundle = fs::read_to_string(dir.join(name)).unwrap();
        assert!(
            bundle.contains("## Host") && bundle.contains("fail config"),
            "{bundle}"
        );
        assert_eq!(
            bundle.contains("qemu says"),
            name == "valid.txt",
            "{bundle}"
        );
        assert!(
            !["SECRET", &admin, "\x1b"]
                .iter()
                .any(|secret| bundle.contains(secret)),
            "{bundle}"
        );
    }
    assert!(output_of(dir, "doctor --bundle lever.yaml", 2).contains("name a new file"));
    assert_eq!(
        fs::read_to_string(dir.join("lever.yaml")).unwrap(),
        misspelt
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_bundle_has_the_error_of_a_run_that_never_started() {
    let dir = tempfile::tempdir().unwrap();
    output_of(dir.path(), "acceptance --backend orbstack", 1);
    lever(dir.path(), "doctor --bundle report")
        .output()
        .unwrap();
    let bundle = fs::read_to_string(dir.path().join("report")).unwrap();
    assert!(
        bundle.contains("lever acceptance --backend orbstack\n`orb` is not installed"),
        "{bundle}"
    );
}

#[test]
fn backends_says_why_one_is_not_usable() {
    let dir = tempfile::tempdir().unwrap();
    let listed = json(dir.path(), "backends");
    for backend in listed["backends"].as_array().unwrap() {
        assert_eq!(
            (backend["usable"] == true, backend["usable"] == false),
            (
                backend["version"].is_string(),
                backend["reason"].is_string()
            )
        );
    }
    let as_root = listed["backends"][1]["reason"]
        .as_str()
        .is_some_and(|reason| reason.contains("does not run as root"));
    assert_eq!(as_root, nix::unistd::geteuid().is_root());
}

#[cfg(target_os = "linux")]
#[test]
fn a_tree_owned_by_root_is_refused_with_the_fix() {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("w")).unwrap();
    fs::write(
        dir.path().join("lever.yaml"),
        "{name: a, backend: qemu, tree: w}",
    )
    .unwrap();
    // In this user namespace the caller is root, so the tree belongs to root.
    let mut apply = Command::new("unshare");
    apply
        .args([
            "--map-root-user",
            "--net",
            env!("CARGO_BIN_EXE_lever"),
            "apply",
        ])
        .current_dir(dir.path());
    apply
        .env("XDG_CACHE_HOME", dir.path())
        .env("XDG_DATA_HOME", dir.path())
        .timeout(LIMIT);
    let output = String::from_utf8(apply.assert().code(1).get_output().stderr.clone()).unwrap();
    assert!(
        output.contains("belongs to root") && output.contains("chown -R"),
        "{output}"
    );
}

#[test]
fn pruning_removes_what_this_version_would_not_use() {
    let dir = tempfile::tempdir().unwrap();
    let old = dir.path().join("cache/lever/images/0123456789abcdef");
    fs::create_dir_all(&old).unwrap();
    assert_eq!(json(dir.path(), "image list")[0]["kind"], "images");
    assert!(output_of(dir.path(), "image prune", 0).contains("0123456789abcdef"));
    assert!(!old.exists());
}

#[test]
fn every_command_has_an_example_and_a_place_in_the_manual() {
    let (dir, manual) = (
        tempfile::tempdir().unwrap(),
        include_str!("../../docs/commands.md"),
    );
    let mut pending = vec![String::new()];
    while let Some(command) = pending.pop() {
        let help = output_of(dir.path(), format!("{command} --help").trim(), 0);
        let listed = help
            .split("Commands:\n")
            .nth(1)
            .unwrap_or_default()
            .split("\n\n")
            .next()
            .unwrap()
            .lines();
        let below = listed
            .filter(|line| !line.starts_with("   "))
            .filter_map(|line| line.split_whitespace().next());
        let below: Vec<_> = below
            .filter(|name| !["help", "version"].contains(name))
            .map(|name| format!("{command} {name}"))
            .collect();
        if below.is_empty() {
            assert!(help.contains("Example"), "`lever{command}` has no example");
            assert!(
                manual.contains(&format!("`lever{command}")),
                "docs/commands.md lacks `lever{command}`"
            );
        }
        // In an example, the words after `--` belong to another program.
        for flag in help
            .lines()
            .flat_map(|line| line.split_whitespace().take_while(|&word| word != "--"))
            .filter(|word| word.starts_with("--") && word.len() > 2)
        {
            let flag = flag.trim_end_matches(|c: char| !c.is_ascii_alphabetic());
            assert!(
                manual.contains(flag) || flag.is_empty(),
                "docs/commands.md lacks {flag}"
            );
        }
        pending.extend(below);
    }
}
