//! Tests the real Claude Code as the manager of a closed jail, against a scripted model.

use std::fs::{self, File};
use std::process::{Child, Command};

use super::terminal::Terminal;
use super::{Team, in_container, read, write_secret};
use crate::seal;
use crate::support::{Workdir, assert_has, eventually};

const FIXTURE_DIR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/conformance/claude");
pub const KEY: &str = "sk-fake-0123456789";
const CONFIG: &str = r#"
name: claude
backend: qemu
accel: tcg
tree: workspace
egress: closed
manager:
  image: localhost/claude-code
  image_tar: claude.tar
  prompt_file: prompt.md
  obtain: [{ tool: db, op: read }]
broker:
  api_key_file: key
  llm_upstream: http://127.0.0.1:3300
  tools:
    - { name: db, command: [lever-tool-db, -dsn, "file:ref.db"], backend: "127.0.0.1:3201", operations: [{ name: read }] }
"#;

pub struct Model(Child);

impl Model {
    /// Listens on port 3300, and logs each reply in `model.log`.
    pub fn start(workdir: &Workdir) -> Self {
        let mut model = Command::new("node");
        model
            .args([&format!("{FIXTURE_DIR}/model.js"), "3300", KEY])
            .stdout(File::create(workdir.path("model.log")).unwrap());
        Self(model.spawn().unwrap())
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
#[ignore = "needs Claude Code from npm; run `make test-claude`"]
fn it_reads_rows_before_and_after_its_credentials_rotate() {
    if !seal::enter() {
        return;
    }
    let Team(workdir) = &Team::new();
    fs::write(workdir.path("lever.yaml"), CONFIG).unwrap();
    fs::write(workdir.path("prompt.md"), "Save the rows of alice").unwrap();
    write_secret(&workdir.path("key"), KEY);
    assert!(
        Command::new(format!("{FIXTURE_DIR}/image.sh"))
            .arg(workdir.path("claude.tar"))
            .status()
            .unwrap()
            .success()
    );
    let _model = Model::start(workdir);

    let terminal = Terminal::open(workdir);
    terminal.enter("lever up");
    terminal.wait_for("Attaching");
    terminal.wait_for("Saved so far: alice.");
    let rows = |owner: &str| read(&workdir.path(&format!("workspace/{owner}.json")));
    assert_eq!(
        rows("alice"),
        r#"[{"id":1,"owner":"alice"},{"id":2,"owner":"alice"}]"#
    );

    let certificate = || in_container(workdir, "manager", "cat ~/.lever-id/identity.json", 0);
    let before = certificate();
    workdir.expect_exit("broker bump-epoch", 0);
    eventually("the certificate is renewed", || certificate() != before);
    workdir
        .lever("msg send manager")
        .arg("Save the rows of bob")
        .assert()
        .success();
    terminal.wait_for("Saved so far: alice+bob.");
    assert_eq!(rows("bob"), r#"[{"id":3,"owner":"bob"}]"#);
    assert_has(
        &workdir.expect_exit("audit", 0),
        &["/renew", "stale-epoch", "manager /mcp/db/ db.read"],
    );
    terminal.detach();

    workdir.expect_exit("stop", 0);
    assert!(!workdir.expect_exit("up --no-attach", 0).contains("Loading"));
    terminal.enter("clear; lever attach");
    terminal.wait_for("Saved so far: alice+bob.");
    terminal.enter("Save the rows of carol");
    terminal.wait_for("Saved so far: alice+bob+carol.");
    assert!(!read(&workdir.path("model.log")).contains("wrong credentials"));
}
