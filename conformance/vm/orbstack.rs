//! The OrbStack backend, through the stand-in `orb`. These results are fixtures, and measure nothing.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::support::{Desk, assert_has};

struct Mac {
    desk: Desk,
    image: String,
}

impl Mac {
    fn new() -> Self {
        let mut desk = Desk::new();
        let image =
            String::from_utf8(desk.lever("image build").assert().success().get_output().stdout.clone())
                .unwrap();
        let stand_in = Path::new(env!("CARGO_MANIFEST_DIR")).join("conformance/orb");
        let path = PathBuf::from(format!("{}:{}", stand_in.display(), std::env::var("PATH").unwrap()));
        desk.env.extend([("HOME", desk.path("")), ("PATH", path)]);
        Self { desk, image: image.trim().to_owned() }
    }

    fn install(&self, version: &str, quirks: &[&str]) {
        let setup = json!({"version": version, "quirks": quirks, "image": self.image});
        fs::write(self.desk.path("orb.json"), setup.to_string()).unwrap();
    }

    fn assert_tidy(&self) {
        assert!(
            !self.desk.path("orb-refused.log").exists(),
            "{}",
            fs::read_to_string(self.desk.path("orb-refused.log")).unwrap()
        );
        assert_eq!(fs::read_dir(self.desk.path("orb-machines")).unwrap().count(), 0);
    }
}

#[test]
#[ignore = "boots two guests"]
fn the_gate_passes_and_an_upgrade_is_noticed_rerun_and_compared() {
    let mac = Mac::new();
    let desk = &mac.desk;
    mac.install("2.2.4", &["blocks-the-hosts-lan"]);
    assert_eq!(desk.json("acceptance --backend orbstack --out before", 0)["subject"]["stand_in"], true);
    assert!(!desk.says("backends", 0).contains("last measured"));

    mac.install("2.2.5", &["mounts-the-parent"]);
    let notice = "orbstack is now 2.2.5, but was last measured here at 2.2.4 (stand-in); run: lever acceptance --backend orbstack";
    desk.says("init --backend orbstack", 0);
    for command in ["backends", "apply --dry-run", "doctor"] {
        assert_has(&desk.says(command, 0), &[notice]);
    }
    let rerun = desk.says(
        "acceptance --backend orbstack --posture open --only tree-only --only egress-refused --out after",
        1,
    );
    println!("{rerun}");
    for compared in [rerun, desk.says("matrix diff before after", 1)] {
        assert_has(&compared, &["2.2.4", "host-files-absent", "backend alone", "host-lan/ipv4-1"]);
    }
    assert_has(
        &desk.says("matrix before after --format markdown", 0),
        &["orbstack 2.2.4", "orbstack 2.2.5", "stand-in"],
    );
    assert!(!desk.says("matrix", 0).contains("2.2."), "a stand-in's result entered the matrix");
    mac.assert_tidy();
}

#[test]
#[ignore = "boots two guests"]
fn a_version_that_leaks_is_refused_by_the_field_that_leaks() {
    let mac = Mac::new();
    mac.install("2.2.5", &["isolation-off", "extra-mount"]);
    assert_has(
        &mac.desk.says("acceptance --backend orbstack", 1),
        &["isolated: should be true", "mounts: should be the tree alone"],
    );
    mac.install("2.2.5", &["extra-mount", "hides-mounts"]);
    assert_has(
        &mac.desk.says("acceptance --backend orbstack", 1),
        &["mounts: the guest has a 9p share at /mnt/mac"],
    );
    mac.assert_tidy();
}

#[test]
fn an_old_version_is_refused_before_anything_is_made() {
    let mac = Mac::new();
    mac.install("2.1.0", &[]);
    assert_has(
        &mac.desk.says("acceptance --backend orbstack", 1),
        &["OrbStack 2.1.0 is too old; install 2.1.1 or later"],
    );
}

#[test]
fn another_projects_machine_of_the_same_name_is_neither_adopted_nor_deleted() {
    let mac = Mac::new();
    mac.install("2.2.5", &[]);
    let theirs = mac.desk.path("orb-machines/lever-shop");
    fs::create_dir_all(&theirs).unwrap();
    let config = json!({"isolated": true, "mounts": [{"source": "/elsewhere", "destination": "/lever"}]});
    fs::write(theirs.join("config.json"), config.to_string()).unwrap();
    mac.desk.says("init --name shop --backend orbstack", 0);
    assert_has(&mac.desk.says("apply", 1), &["mounts: should be the tree alone"]);
    assert_has(&mac.desk.says("destroy", 1), &["did not make the machine lever-shop"]);
    assert!(theirs.exists());
}
