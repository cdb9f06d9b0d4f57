//! Tests attaching to agents, with tmux as the user's terminal.

use std::process::Command;
use std::time::{Duration, Instant};

use super::{Team, edit, read};
use crate::seal;
use crate::support::Workdir;

/// A shell in a private tmux server.
pub struct Terminal<'a>(&'a Workdir);

impl<'a> Terminal<'a> {
    pub fn open(workdir: &'a Workdir) -> Self {
        let terminal = Self(workdir);
        terminal.tmux(&[
            "-f",
            "/dev/null",
            "new-session",
            "-d",
            "-x",
            "110",
            "-y",
            "50",
            "env PS1='host$ ' sh",
        ]);
        terminal.enter(&format!(
            "lever() {{ '{}' \"$@\"; echo \"exit $?\"; }}; clear",
            env!("CARGO_BIN_EXE_lever")
        ));
        terminal
    }

    pub fn enter(&self, line: &str) {
        self.tmux(&["send-keys", "-l", line]);
        std::thread::sleep(Duration::from_millis(500));
        self.press("Enter");
    }

    pub fn press(&self, key: &str) {
        self.tmux(&["send-keys", key]);
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        let started = Instant::now();
        loop {
            let screen = self.tmux(&["capture-pane", "-p", "-J"]);
            if screen.contains(text) {
                return println!(
                    "--- `{text}` after {:.0?}\n{}",
                    started.elapsed(),
                    screen.trim_end()
                );
            }
            let failed = screen.contains("\nexit 1\n") || screen.contains("\nexit 2\n");
            assert!(
                !failed && started.elapsed() < Duration::from_secs(300),
                "no `{text}` in:\n{screen}"
            );
            std::thread::sleep(Duration::from_millis(500));
        }
    }

    pub fn detach(&self) {
        self.press("C-\\");
        self.wait_for("exit 0");
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        let mut tmux = Command::new("tmux");
        tmux.arg("-S")
            .arg(self.0.path("tmux"))
            .args(arguments)
            .current_dir(self.0.path(""));
        String::from_utf8(
            tmux.envs(self.0.env.clone())
                .output()
                .expect("this needs tmux")
                .stdout,
        )
        .unwrap()
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        self.tmux(&["kill-session"]);
    }
}

#[test]
#[ignore = "takes minutes; run `make test-agents`"]
fn an_agents_shell_survives_a_detach_and_its_home_survives_a_stop() {
    if !seal::enter() {
        return;
    }
    let Team(workdir) = &Team::with_shell_agents();
    super::build_image(workdir);
    let terminal = Terminal::open(workdir);
    terminal.enter("lever up");
    terminal.wait_for("/workspace #");
    terminal.enter("n=$((6 * 7)); echo note-$n >~/note; stty size");
    terminal.wait_for("50 110");
    terminal.detach();

    terminal.enter("clear; lever attach");
    terminal.wait_for("50 110");
    terminal.enter("echo still-$n");
    terminal.wait_for("still-42");
    terminal.detach();

    terminal.enter("clear; lever exec --agent manager -- tty");
    terminal.wait_for("/dev/pts/");
    terminal.wait_for("exit 0");
    workdir.expect_exit("worker start reader-a", 0);
    workdir.expect_exit("worker suspend reader-a", 0);
    terminal.enter("clear; lever stop");
    terminal.wait_for("is stopped");

    workdir.expect_exit("apply", 0);
    let agents = workdir.json("status", 0)["agents"].clone();
    assert!(
        agents
            .as_array()
            .unwrap()
            .iter()
            .all(|agent| agent["phase"] == "stopped"),
        "{agents}"
    );
    terminal.enter("clear; lever up");
    terminal.wait_for("/workspace #");
    terminal.enter("cat ~/note | tee kept; exit 3");
    terminal.wait_for("manager ended with exit code 3");
    terminal.wait_for("exit 0");
    assert_eq!(read(&workdir.path("workspace/kept")), "note-42\n");
    terminal.enter("clear; lever attach");
    terminal.wait_for("Its last output");
    terminal.wait_for("exit 1");

    edit(workdir, "command: [sh]", "command: [absent]");
    assert!(workdir.expect_exit("up", 1).contains("cannot run `absent`"));
    terminal.enter("clear; lever destroy");
    std::thread::sleep(Duration::from_secs(1));
    terminal.wait_for("is gone");
}
