//! Agents in a user's instance. Each test boots a VM, so they run only from their make targets.

mod claude;
mod recovery;
mod terminal;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::seal;
use crate::support::{Desk, assert_has, eventually};

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/team");

/// A copy of the example. Its VM ends when an assertion fails, too.
struct Team(Desk);

impl Team {
    fn new() -> Self {
        let desk = Desk::new();
        let copy = Command::new("cp")
            .arg("-R")
            .arg(format!("{EXAMPLE}/."))
            .arg(desk.path(""))
            .status();
        assert!(copy.unwrap().success());
        let _ = fs::remove_dir_all(desk.path(".lever-state"));
        if nix::unistd::geteuid().is_root() {
            let chown = Command::new("chown")
                .args(["-R", "1000:1000"])
                .arg(desk.path("workspace"))
                .status();
            assert!(chown.unwrap().success());
        }
        edit(&desk, "#accel: tcg", "accel: tcg");
        Self(desk)
    }

    /// With a shell for each agent's command.
    fn of_shells() -> Self {
        let team = Self::new();
        edit(&team.0, "command: [manager]", "command: [sh]");
        edit(&team.0, ", command: [reader]", "");
        team
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        let _ = self.0.lever("destroy").output();
    }
}

fn edit(desk: &Desk, from: &str, to: &str) {
    let config = read(&desk.path("lever.yaml"));
    assert!(config.contains(from), "no `{from}` in:\n{config}");
    fs::write(desk.path("lever.yaml"), config.replace(from, to)).unwrap();
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn write_secret(path: &Path, text: &str) {
    fs::write(path, text).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
}

fn build_image(desk: &Desk) {
    desk.says("apply", 0);
    desk.says("exec -- sh image/build.sh", 0);
}

/// Runs a script in an agent's container, demands the exit code, and returns all that it printed.
fn inside(desk: &Desk, agent: &str, script: &str, code: i32) -> String {
    let ran = desk
        .lever(&format!("exec --agent {agent} -- sh -ec"))
        .arg(script)
        .assert()
        .code(code);
    String::from_utf8([&ran.get_output().stdout[..], &ran.get_output().stderr].concat()).unwrap()
}

#[test]
#[ignore = "boots a VM of its own; run `make test-agents`"]
fn the_example_reaches_its_result() {
    if !seal::enter() {
        return;
    }
    let Team(desk) = &Team::new();
    build_image(desk);
    assert_has(&desk.says("up", 0), &["manager started", "no terminal"]);
    eventually("the report is written", || {
        desk.path("workspace/report.txt").exists()
    });
    assert_eq!(
        read(&desk.path("workspace/report.txt")),
        "A [{\"id\":3,\"owner\":\"bob\"}]\nB [{\"id\":1,\"owner\":\"bob\"}]\n"
    );
    assert_has(
        &desk.says("audit --agent reader-b", 0),
        &["reader-b /mcp/db/ db.read", "from manager"],
    );
    assert_has(&desk.says("audit --denied", 0), &["no such entries"]);
}

#[test]
#[ignore = "takes minutes; run `make test-agents`"]
fn workers_obey_and_a_subscription_shows_as_a_limit() {
    if !seal::enter() {
        return;
    }
    let Team(desk) = &Team::of_shells();
    build_image(desk);
    fs::create_dir(desk.path("workspace/.git")).unwrap();
    assert_has(
        &desk.says("up --no-attach", 0),
        &["warning: agents can write the hooks and config of .git"],
    );
    desk.lever("exec --agent manager -- sh -c")
        .arg("cat; echo \"<$SECRET> $PWD $LEVER_TASK\"; exit 7")
        .env("SECRET", "x")
        .write_stdin("in ")
        .assert()
        .code(7)
        .stdout("in <> /workspace bob\n\n");

    let orders = "a() { lever-manager agent \"$@\" 2>&1 || true; }
        a resume reader-a; a start reader-a --task one; a start reader-a --task two; a suspend reader-a; a list";
    assert_has(
        &inside(desk, "manager", orders, 0),
        &[
            "has never run",
            "reader-a is running",
            "has a task",
            "reader-a suspended reader-b stopped",
        ],
    );
    desk.says("msg send reader-a hello", 0);
    desk.says("worker resume reader-a", 0);
    let said = inside(
        desk,
        "reader-a",
        "echo kept >~/note; lever-manager msg list; lever-manager agent list",
        1,
    );
    assert_has(&said, &["user:operator: hello", "not-manager"]);
    desk.says("worker suspend reader-a", 0);
    desk.says("worker stop reader-a", 0);
    desk.says("worker resume reader-a", 0);
    assert_eq!(
        inside(
            desk,
            "reader-a",
            "echo $LEVER_TASK $LEVER_RESUMED $(cat ~/note)",
            0
        ),
        "one 1 kept\n"
    );

    edit(desk, "\naccel: tcg", "\n#accel: tcg");
    assert_has(
        &desk.says("worker start reader-b", 1),
        &["the running machine is emulated"],
    );
    edit(desk, "#accel: tcg", "accel: tcg");

    // The guest's rules no longer match this config, so nothing may start.
    edit(desk, "egress: closed", "egress: open");
    assert_has(
        &desk.says("worker start reader-b", 1),
        &["run `lever apply` first"],
    );

    write_secret(&desk.path("token"), "fake-oauth-4711\n");
    edit(desk, "broker:", "broker:\n  llm_auth: subscription");
    edit(desk, "manager:", "manager:\n  credential_file: token");
    let said = desk.says("-v up --no-attach", 0);
    assert_has(&said, &["Stopping reader-a", "because its config changed"]);
    let seen = inside(
        desk,
        "manager",
        "echo \"$CLAUDE_CODE_OAUTH_TOKEN <$ANTHROPIC_BASE_URL>\"",
        0,
    );
    assert_eq!(seen, "fake-oauth-4711 <>\n");
    let search = "grep -rlsa 'fake-oauth-471[1]' /proc/[0-9]*/cmdline ~/.local/share/containers/storage/*containers \
                  ~/.local/share/containers/storage/db.sql \"$XDG_RUNTIME_DIR/lever\" | sed 's,.*/,,'";
    desk.lever("exec -- sh -c")
        .arg(search)
        .assert()
        .stdout("oauth-token\n");
    let verified = desk.json("verify", 0);
    let key = &verified["results"][2];
    assert_eq!(
        json!([key["guarantee"], key["verdict"]]),
        json!(["key-stays-on-host", "limit"])
    );
    assert_eq!(
        key["evidence"][1]["observed"], "a token",
        "the scenario looks where tokens are put"
    );

    inside(desk, "manager", ": >~/note", 0);
    desk.says("up --fresh --no-attach", 0);
    inside(
        desk,
        "manager",
        "test ! -e ~/note && test -z \"$LEVER_RESUMED\"",
        0,
    );
}
