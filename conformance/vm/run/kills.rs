//! Kills `lever run`, `push` and `pull` at many moments, and requires that no work is lost.

use std::process::Stdio;
use std::time::{Duration, Instant};

use super::User;
use crate::seal;

const ROUNDS: u32 = 8;

/// Returns whether the command was still running.
fn kill_after(user: &User, command: &str, delay: Duration) -> bool {
    let mut lever = user.command("shop", &format!("exec lever {command}"));
    let mut lever = lever
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    std::thread::sleep(delay);
    let was_running = lever.try_wait().unwrap().is_none();
    lever.kill().unwrap();
    lever.wait().unwrap();
    was_running
}

fn time(user: &User, script: &str) -> Duration {
    let started = Instant::now();
    user.sh("shop", script);
    started.elapsed()
}

#[test]
#[ignore = "takes minutes; run `make test-run-all`"]
fn kill_9_loses_no_work_on_either_side() {
    if !seal::enter() {
        return;
    }
    let user = &User::new();
    user.make_repository("shop", 20);
    user.sh("shop", "echo uncommitted >draft");
    // Unless the boot snapshot is cached, this one is killed while it takes the snapshot.
    assert!(kill_after(
        user,
        "run --accel tcg -- true",
        Duration::from_secs(10)
    ));
    user.sh("shop", "lever run -- true; lever destroy");
    let whole = time(user, "lever run -- true");
    let mut killed = 0;
    for round in 1..ROUNDS {
        user.sh("shop", "lever destroy");
        killed += u32::from(kill_after(user, "run -- true", whole * round / ROUNDS));
        assert_eq!(
            user.in_jail(
                "shop",
                "git status --short; git ls-files | wc -l; cat draft"
            ),
            "?? draft\n2001\nuncommitted"
        );
    }

    let mut expected = String::new();
    for command in ["push", "pull"] {
        user.sh("shop", &format!("echo {command} >>draft"));
        let whole = time(user, &format!("lever {command}"));
        for round in 1..=ROUNDS {
            let line = format!("{command} {round}");
            user.sh(
                "shop",
                &format!(
                    "echo {line} | tee -a draft >>by-user; git add by-user; git commit -qm user"
                ),
            );
            user.in_jail(
                "shop",
                &format!(
                    "echo {line} | tee -a notes >>by-agent; git add by-agent; git commit -qm agent"
                ),
            );
            expected += &(line + "\n");
            killed += u32::from(kill_after(user, command, whole * round / ROUNDS));
            user.sh("shop", "lever push; lever pull; git fsck --no-dangling");
            for file in [
                "lever/shop:by-agent",
                "lever/shop:notes",
                "lever/shop:by-user",
                "HEAD:by-user",
            ] {
                assert_eq!(
                    user.sh("shop", &format!("git show {file}")),
                    expected.trim_end(),
                    "{file}"
                );
            }
            user.sh("shop", "git show lever/shop:draft | cmp - draft");
        }
    }

    user.in_jail("shop", "echo last >>notes");
    user.sh("shop", "lever stop");
    killed += u32::from(kill_after(user, "run -- true", Duration::from_secs(10)));
    assert_eq!(user.in_jail("shop", "tail -1 notes"), "last");
    println!("{killed} commands were killed while they ran");
    assert!(killed > 2 * ROUNDS);
}
