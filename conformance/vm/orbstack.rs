//! Tests the OrbStack backend against the stand-in `orb`. The results say nothing about real
//! OrbStack.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::seal;
use crate::support::{LIMIT, Workdir, assert_has};

struct Mac {
    workdir: Workdir,
    image: String,
}

impl Mac {
    fn new() -> Self {
        let mut workdir = Workdir::new();
        let image = String::from_utf8(
            workdir
                .lever("image build --only guest")
                .assert()
                .success()
                .get_output()
                .stdout
                .clone(),
        )
        .unwrap();
        let stand_in = Path::new(env!("CARGO_MANIFEST_DIR")).join("conformance/orb");
        let path = PathBuf::from(format!(
            "{}:{}",
            stand_in.display(),
            std::env::var("PATH").unwrap()
        ));
        workdir
            .env
            .extend([("HOME", workdir.path("")), ("PATH", path)]);
        Self {
            workdir,
            image: image.trim().to_owned(),
        }
    }

    fn install(&self, version: &str, quirks: &[&str]) {
        self.install_as(json!({"version": version, "quirks": quirks}));
    }

    fn install_as(&self, mut setup: Value) {
        setup["image"] = self.image.clone().into();
        setup["lever"] = env!("CARGO_BIN_EXE_lever").into();
        fs::write(self.workdir.path("orb.json"), setup.to_string()).unwrap();
    }

    fn stop_forwarding(&self) {
        fs::write(
            self.workdir.path("orb-settings.json"),
            r#"{"machines.forward_ports": "false"}"#,
        )
        .unwrap();
    }

    fn assert_nothing_left(&self) {
        assert!(
            !self.workdir.path("orb-refused.log").exists(),
            "{}",
            fs::read_to_string(self.workdir.path("orb-refused.log")).unwrap()
        );
        assert_eq!(
            fs::read_dir(self.workdir.path("orb-machines"))
                .unwrap()
                .count(),
            0
        );
    }
}

#[test]
#[ignore = "boots two guests"]
fn the_gate_passes_and_an_upgrade_is_noticed_rerun_and_compared() {
    let mac = Mac::new();
    let workdir = &mac.workdir;
    mac.install_as(json!({"version": "2.2.4", "unroutable": ["192.168.77.1"]}));
    mac.stop_forwarding();
    assert_eq!(
        workdir.json("acceptance --quick --backend orbstack --out before", 0)["subject"]["stand_in"],
        true
    );
    assert!(!workdir.expect_exit("backends", 0).contains("last measured"));

    mac.install("2.2.5", &["mounts-the-parent"]);
    let notice = "orbstack is now 2.2.5, but was last measured here at 2.2.4 (stand-in); run: lever acceptance --backend orbstack";
    workdir.expect_exit("init --backend orbstack", 0);
    for command in ["backends", "apply --dry-run", "doctor"] {
        assert_has(&workdir.expect_exit(command, 0), &[notice]);
    }
    let rerun = workdir.expect_exit(
        "acceptance --backend orbstack --posture open --only tree-only --only egress-refused --out after",
        1,
    );
    println!("{rerun}");
    for compared in [rerun, workdir.expect_exit("matrix diff before after", 1)] {
        assert_has(
            &compared,
            &[
                "2.2.4",
                "host-files-absent",
                "backend alone",
                "host-lan/ipv4-private",
            ],
        );
    }
    assert_has(
        &workdir.expect_exit("matrix before after --format markdown", 0),
        &["orbstack 2.2.4", "orbstack 2.2.5", "stand-in"],
    );
    assert!(
        !workdir.expect_exit("matrix", 0).contains("2.2."),
        "a stand-in's result entered the matrix"
    );
    mac.assert_nothing_left();
}

#[test]
#[ignore = "boots two guests"]
fn a_private_copy_is_private() {
    let mac = Mac::new();
    mac.install("2.2.5", &[]);
    mac.stop_forwarding();
    let run = mac
        .workdir
        .json("acceptance --backend orbstack --only tree-private", 0);
    assert_eq!(crate::support::verdicts(&run), ["pass", "pass"]);
    mac.assert_nothing_left();
}

#[test]
#[ignore = "boots a guest"]
fn egress_by_host_name_holds() {
    let mac = Mac::new();
    mac.install("2.2.5", &[]);
    let only = "--only named-* --only denied-when-open --only live-names --only closed-dns";
    let run = mac
        .workdir
        .json(&format!("acceptance --backend orbstack {only}"), 0);
    assert_eq!(crate::support::verdicts(&run), ["pass"; 8], "{run:#}");
    mac.assert_nothing_left();
}

#[test]
#[ignore = "boots two guests"]
fn a_version_that_leaks_is_refused_by_the_field_that_leaks() {
    let mac = Mac::new();
    mac.install("2.2.5", &["isolation-off", "extra-mount"]);
    assert_has(
        &mac.workdir.expect_exit("acceptance --backend orbstack", 1),
        &[
            "isolated: should be true",
            "mounts: should be the tree alone",
        ],
    );
    mac.install("2.2.5", &["extra-mount", "hides-mounts"]);
    assert_has(
        &mac.workdir.expect_exit("acceptance --backend orbstack", 1),
        &["mounts: the guest has a virtiofs share at /mnt/mac"],
    );
    mac.assert_nothing_left();
}

#[test]
#[ignore = "boots two guests"]
fn verify_finds_forwarding_until_the_restart_and_a_closed_jail_knows_its_alias() {
    if !seal::enter() {
        return;
    }
    let mac = Mac::new();
    let workdir = &mac.workdir;
    mac.install("2.2.5", &[]);
    workdir.expect_exit("init --name shop --backend orbstack", 0);
    fs::write(
        workdir.path("lever.yaml"),
        "{name: shop, backend: orbstack, tree: workspace, egress: closed}",
    )
    .unwrap();
    workdir.expect_exit("apply", 0);
    let fix = "orb config set machines.forward_ports false";
    assert_has(
        &workdir.expect_exit("doctor", 1),
        &["this Mac and its LAN", fix],
    );
    assert_has(
        &workdir.expect_exit("verify", 1),
        &["FAIL no-guest-ports-on-host / live-ports", fix],
    );

    mac.stop_forwarding();
    let unrestarted = workdir.expect_exit("verify", 1);
    assert!(
        unrestarted.contains("guest listens on tcp") && !unrestarted.contains(fix),
        "{unrestarted}"
    );

    fs::write(
        workdir.path("orb-machines/lever-shop/transition"),
        "starting",
    )
    .unwrap();
    workdir.expect_exit("stop", 0);
    assert_eq!(
        workdir.json("apply", 0)["started"],
        true,
        "a machine that was starting was left running"
    );
    workdir.expect_exit("verify", 0);
    assert_has(
        &workdir.expect_exit("exec -- getent ahostsv4 host.orb.internal", 0),
        &["0.250.250.254"],
    );
    workdir.expect_exit("destroy", 0);
    mac.assert_nothing_left();
}

/// The machine's `apt-get` and `cargo` are mocks. `make test-host HOST=mac` runs the same build
/// script with the real programs.
#[test]
#[ignore = "boots a guest"]
fn a_lever_with_no_agent_beside_it_builds_one_in_a_machine_once() {
    if !seal::enter() {
        return;
    }
    let mac = Mac::new();
    let mocks = "ln -s /bin/true /usr/local/bin/apt-get
        printf '#!/bin/sh -e\\nmkdir -p target/release; cp src/bin/lever-agent.rs target/release/lever-agent' >/usr/local/bin/cargo
        chmod 755 /usr/local/bin/cargo\n";
    mac.install_as(json!({"version": "2.2.5", "on_create": mocks}));
    fs::copy(env!("CARGO_BIN_EXE_lever"), mac.workdir.path("lever")).unwrap();
    for is_first in [true, false] {
        let mut lever = assert_cmd::Command::new(mac.workdir.path("lever"));
        lever
            .args(["image", "agent", "--backend", "orbstack"])
            .envs(mac.workdir.env.clone())
            .timeout(LIMIT);
        let ran = lever
            .env("XDG_CACHE_HOME", mac.workdir.path("cache"))
            .assert()
            .success()
            .get_output()
            .clone();
        assert_eq!(
            String::from_utf8_lossy(&ran.stderr).contains("Compiling lever-agent"),
            is_first
        );
        let built = fs::read_to_string(String::from_utf8(ran.stdout).unwrap().trim()).unwrap();
        assert_eq!(built, include_str!("../../src/bin/lever-agent.rs"));
    }
    assert!(mac.workdir.labs().is_empty());
    mac.assert_nothing_left();
}

#[test]
fn an_old_version_is_refused_before_anything_is_made() {
    let mac = Mac::new();
    mac.install("2.1.1", &[]);
    assert_has(
        &mac.workdir.expect_exit("acceptance --backend orbstack", 1),
        &["OrbStack 2.1.1 is too old; install 2.2.0 or later"],
    );
}

#[test]
fn a_machine_that_is_stuck_starting_is_destroyed_without_a_wait() {
    let mac = Mac::new();
    mac.install("2.2.5", &["stuck"]);
    mac.workdir
        .expect_exit("init --name shop --backend orbstack", 0);
    let machine = mac.workdir.path("orb-machines/lever-shop");
    fs::create_dir_all(&machine).unwrap();
    let mount = json!({"source": mac.workdir.path("workspace"), "destination": "/lever"});
    fs::write(
        machine.join("config.json"),
        json!({"isolated": true, "mounts": [mount]}).to_string(),
    )
    .unwrap();
    fs::write(machine.join("transition"), "starting").unwrap();
    mac.workdir.expect_exit("destroy", 0);
    mac.assert_nothing_left();
    // Waiting for the machine would take hundreds of queries.
    let queries = fs::read_to_string(mac.workdir.path("orb-stuck.log")).unwrap();
    assert!(queries.lines().count() < 10, "{queries}");
}

#[test]
fn another_projects_machine_of_the_same_name_is_neither_adopted_nor_deleted() {
    let mac = Mac::new();
    mac.install("2.2.5", &[]);
    let theirs = mac.workdir.path("orb-machines/lever-shop");
    fs::create_dir_all(&theirs).unwrap();
    let config =
        json!({"isolated": true, "mounts": [{"source": "/elsewhere", "destination": "/lever"}]});
    fs::write(theirs.join("config.json"), config.to_string()).unwrap();
    mac.workdir
        .expect_exit("init --name shop --backend orbstack", 0);
    assert_has(
        &mac.workdir.expect_exit("apply", 1),
        &["mounts: should be the tree alone"],
    );
    assert_has(
        &mac.workdir.expect_exit("destroy", 1),
        &["did not make the machine lever-shop"],
    );
    assert!(theirs.exists());
}
