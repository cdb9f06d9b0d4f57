//! Tests agents in a user's instance. Each test boots a VM, so it runs only from its make target.

pub mod claude;
mod recovery;
pub mod terminal;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal::SIGTERM;
use nix::sys::signal::kill;
use serde_json::json;

use crate::seal;
use crate::support::{Workdir, assert_has, eventually};

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/team");

/// An instance copied from `examples/team`. It is destroyed on drop, so a failed assertion leaves
/// no VM running.
pub struct Team(pub Workdir);

impl Team {
    fn new() -> Self {
        let workdir = Workdir::new();
        let copy = Command::new("cp")
            .arg("-R")
            .arg(format!("{EXAMPLE}/."))
            .arg(workdir.path(""))
            .status();
        assert!(copy.unwrap().success());
        let _ = fs::remove_dir_all(workdir.path(".lever-state"));
        if nix::unistd::geteuid().is_root() {
            let chown = Command::new("chown")
                .args(["-R", "1000:1000"])
                .arg(workdir.path("workspace"))
                .status();
            assert!(chown.unwrap().success());
        }
        edit(&workdir, "#accel: tcg", "accel: tcg");
        Self(workdir)
    }

    /// Copies the example, and makes each agent run a shell.
    pub fn with_shell_agents() -> Self {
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

fn edit(workdir: &Workdir, from: &str, to: &str) {
    let config = read(&workdir.path("lever.yaml"));
    assert!(config.contains(from), "no `{from}` in:\n{config}");
    fs::write(workdir.path("lever.yaml"), config.replace(from, to)).unwrap();
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn write_secret(path: &Path, text: &str) {
    fs::write(path, text).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
}

pub fn build_image(workdir: &Workdir) {
    workdir.expect_exit("apply", 0);
    workdir.expect_exit("exec -- sh image/build.sh", 0);
}

/// Runs a script in an agent's container, asserts the exit code, and returns stdout followed by
/// stderr.
fn in_container(workdir: &Workdir, agent: &str, script: &str, code: i32) -> String {
    let ran = workdir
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
    let Team(workdir) = &Team::new();
    build_image(workdir);
    assert_has(
        &workdir.expect_exit("up", 0),
        &["manager started", "no terminal"],
    );
    eventually("the report is written", || {
        workdir.path("workspace/report.txt").exists()
    });
    assert_eq!(
        read(&workdir.path("workspace/report.txt")),
        "A [{\"id\":3,\"owner\":\"bob\"}]\nB [{\"id\":1,\"owner\":\"bob\"}]\n"
    );
    assert_has(
        &workdir.expect_exit("audit --agent reader-b", 0),
        &["reader-b /mcp/db/ db.read", "from manager"],
    );
    assert_has(
        &workdir.expect_exit("audit --denied", 0),
        &["no such entries"],
    );
}

#[test]
#[ignore = "takes minutes; run `make test-agents`"]
fn worker_commands_work_and_a_subscription_shows_as_a_limit() {
    if !seal::enter() {
        return;
    }
    let Team(workdir) = &Team::with_shell_agents();
    build_image(workdir);
    fs::create_dir(workdir.path("workspace/.git")).unwrap();
    assert_has(
        &workdir.expect_exit("up --no-attach", 0),
        &["warning: agents can write the hooks and config of .git"],
    );
    workdir
        .lever("exec --agent manager -- sh -c")
        .arg("cat; echo \"<$SECRET> $PWD $LEVER_TASK\"; exit 7")
        .env("SECRET", "x")
        .write_stdin("in ")
        .assert()
        .code(7)
        .stdout("in <> /workspace bob\n\n");

    let orders = "a() { lever-manager agent \"$@\" 2>&1 || true; }
        a resume reader-a; a start reader-a --task one; a start reader-a --task two; a suspend reader-a; a list";
    assert_has(
        &in_container(workdir, "manager", orders, 0),
        &[
            "has never run",
            "reader-a is running",
            "has a task",
            "reader-a suspended reader-b stopped",
        ],
    );
    workdir.expect_exit("msg send reader-a hello", 0);
    workdir.expect_exit("worker resume reader-a", 0);
    let output = in_container(
        workdir,
        "reader-a",
        "echo kept >~/note; lever-manager msg list; lever-manager agent list",
        1,
    );
    assert_has(&output, &["user:operator: hello", "not-manager"]);
    workdir.expect_exit("worker suspend reader-a", 0);
    workdir.expect_exit("worker stop reader-a", 0);
    workdir.expect_exit("worker resume reader-a", 0);
    assert_eq!(
        in_container(
            workdir,
            "reader-a",
            "echo $LEVER_TASK $LEVER_RESUMED $(cat ~/note)",
            0
        ),
        "one 1 kept\n"
    );

    a_signal_to_exec_ends_the_command_in_the_container(workdir);
    the_manager_starts_workers_from_the_applied_config(workdir);

    edit(workdir, "\naccel: tcg", "\n#accel: tcg");
    assert_has(
        &workdir.expect_exit("worker start reader-b", 1),
        &["the running machine is emulated"],
    );
    edit(workdir, "#accel: tcg", "accel: tcg");

    // The guest's firewall no longer matches this config, so no worker may start.
    edit(workdir, "egress: closed", "egress: open");
    assert_has(
        &workdir.expect_exit("worker start reader-b", 1),
        &["run `lever apply` first"],
    );

    write_secret(&workdir.path("token"), "fake-oauth-4711\n");
    edit(workdir, "broker:", "broker:\n  llm_auth: subscription");
    edit(workdir, "manager:", "manager:\n  credential_file: token");
    let output = workdir.expect_exit("-v up --no-attach", 0);
    assert_has(
        &output,
        &["Stopping reader-a", "because its config changed"],
    );
    let seen = in_container(
        workdir,
        "manager",
        "echo \"$CLAUDE_CODE_OAUTH_TOKEN <$ANTHROPIC_BASE_URL>\"",
        0,
    );
    assert_eq!(seen, "fake-oauth-4711 <>\n");
    let search = "grep -rlsa 'fake-oauth-471[1]' /proc/[0-9]*/cmdline ~/.local/share/containers/storage/*containers \
                  ~/.local/share/containers/storage/db.sql \"$XDG_RUNTIME_DIR/lever\" | sed 's,.*/,,'";
    workdir
        .lever("exec -- sh -c")
        .arg(search)
        .assert()
        .stdout("oauth-token\n");
    let verified = workdir.json("verify", 0);
    let key = crate::verify::case(&verified, "live-key");
    assert_eq!(
        json!([key["guarantee"], key["verdict"]]),
        json!(["key-stays-on-host", "limit"])
    );
    assert_eq!(
        key["evidence"][1]["observed"], "a token",
        "the scenario looks where tokens are put"
    );

    in_container(workdir, "manager", ": >~/note", 0);
    workdir.expect_exit("up --fresh --no-attach", 0);
    in_container(
        workdir,
        "manager",
        "test ! -e ~/note && test -z \"$LEVER_RESUMED\"",
        0,
    );
}

fn a_signal_to_exec_ends_the_command_in_the_container(workdir: &Workdir) {
    let is_running = || {
        workdir
            .as_guest_root("cat /proc/[0-9]*/cmdline 2>/dev/null || true")
            .contains("sleep\x00777\0")
    };
    let mut exec = workdir.start("exec --agent manager -- sh -c touch${IFS}started;sleep${IFS}777");
    eventually("the command runs", || {
        workdir.path("workspace/started").exists() && is_running()
    });
    kill(exec.pid(), SIGTERM).unwrap();
    assert_eq!(
        (exec.child.wait().unwrap().code(), is_running()),
        (Some(143), false)
    );
    assert_eq!(in_container(workdir, "manager", "echo alive", 0), "alive\n");
}

fn the_manager_starts_workers_from_the_applied_config(workdir: &Workdir) {
    let writes_in = |dir: &str, name: &str| {
        in_container(workdir, "reader-b", &format!("touch {name}"), 0);
        workdir
            .path("workspace/readers")
            .join(dir)
            .join(name)
            .exists()
    };
    edit(workdir, "readers/b", "readers/c");
    in_container(workdir, "manager", "lever-manager agent start reader-b", 0);
    assert!(writes_in("b", "before"));

    assert_has(
        &workdir.expect_exit("worker start reader-b", 0),
        &["Reloading the broker"],
    );
    in_container(workdir, "manager", "lever-manager agent resume reader-b", 0);
    assert!(writes_in("c", "after"));
    workdir.expect_exit("worker stop reader-b", 0);
}
