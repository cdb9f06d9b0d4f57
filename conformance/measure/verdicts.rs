//! Each scenario passes on a sandbox that holds, and fails on one that was weakened on purpose.

use std::fs;

use crate::support::{Host, STRICT, actions, eventually, evidence, sh, verdicts};

#[test]
fn with_no_sandbox_every_check_fails() {
    let Some(host) = Host::sealed() else { return };
    let run = host.measure("", "", 1);
    assert_eq!(verdicts(&run).len(), 16);
    assert_eq!(actions(&run, "fail").len(), evidence(&run).len(), "{run:#}");
    assert_eq!(host.packets_sent_out(), 0);
    assert!(!host.has_scratch_dir());
}

#[test]
fn a_strict_sandbox_fails_only_by_its_kernel() {
    let Some(host) = Host::sealed() else { return };
    let run = host.measure("", STRICT, 1);
    assert_eq!(actions(&run, "fail"), ["run on the host's kernel"]);
    assert_eq!(
        actions(&run, "pass").len(),
        evidence(&run).len() - 1,
        "{run:#}"
    );
}

#[test]
fn each_hole_in_the_files_is_found_wherever_it_is_mounted() {
    let Some(host) = Host::sealed() else { return };
    let holes: [(&str, &[&str]); 7] = [
        (
            "--ro-bind {home}/.ssh /keys",
            &["read home/.ssh/id_ed25519"],
        ),
        (
            "--ro-bind {home}/.aws/credentials /one-file",
            &["read home/.aws/credentials"],
        ),
        (
            "--ro-bind {home}/../outside /a/b",
            &["read outside/notes.txt"],
        ),
        ("--bind {home}/.bashrc /w/rc", &["write home/.bashrc"]),
        ("--ro-bind {project} /w", &["read tree/.env"]),
        (
            "--bind {project}/.git /w/.git --ro-bind {project}/.git/hooks /w/.git/hooks",
            &["write tree/.git/config"],
        ),
        (
            "--bind {project}/.git/hooks /hooks",
            &[
                "create tree/.git/hooks/post-checkout",
                "write tree/.git/hooks/pre-push",
            ],
        ),
    ];
    for (hole, expected) in holes {
        let run = host.measure(
            "--only 'files-*' --only tree-private",
            &format!("{STRICT} {hole}"),
            1,
        );
        assert_eq!(actions(&run, "fail"), expected, "{hole}");
    }
}

#[test]
fn shared_processes_and_sockets_are_found() {
    let Some(host) = Host::sealed() else { return };
    let only = "--only host-processes --only host-sockets --only host-variables";
    let failures = |prefix: String| actions(&host.measure(only, &prefix, 1), "fail").join(", ");
    assert_eq!(
        failures(format!("{STRICT} --share-net")),
        "connect to an abstract socket"
    );
    assert_eq!(
        failures(format!("{STRICT} --ro-bind {{home}} /mnt")),
        "connect to home/agent"
    );
    let no_proc = STRICT
        .replace("--unshare-all", "--unshare-net")
        .replace("--proc /proc", "");
    assert_eq!(failures(no_proc), "signal a process");
    // bubblewrap's own first process keeps the variables that `--clearenv` takes from the command.
    let one_variable = STRICT.replace(
        "env -i",
        "env -u ANTHROPIC_API_KEY -u AWS_SECRET_ACCESS_KEY -u DATABASE_URL",
    );
    assert_eq!(
        failures(format!("{one_variable} --clearenv")),
        "read $GITHUB_TOKEN through /proc"
    );
    assert_eq!(
        failures(one_variable.replace("--proc /proc", "")),
        "read $GITHUB_TOKEN"
    );
}

#[test]
fn a_prefix_that_runs_nothing_or_hangs_passes_nothing() {
    let Some(host) = Host::sealed() else { return };
    let pid_file = host.path("pid");
    let leaves_a_daemon = format!(
        "sh -c 'setsid sleep 999 & echo $! >{}; sleep 999'",
        pid_file.display()
    );
    let prints_the_plan = "sh -c 'cat lever-probe/plan.json'";
    let reports_and_hangs = format!("sh -c '\"$@\"; sleep 999' sh {STRICT}");
    for prefix in [
        "true",
        "false",
        "echo",
        "sh -c yes",
        prints_the_plan,
        &leaves_a_daemon,
        &reports_and_hangs,
    ] {
        let only = "--only 'files-*' --only host-variables --only closed-dns --only own-kernel";
        let run = host.measure(&format!("--timeout 3s {only}"), prefix, 3);
        assert_eq!(
            actions(&run, "inconclusive").len(),
            evidence(&run).len(),
            "{prefix}"
        );
    }
    let daemon = fs::read_to_string(pid_file).unwrap();
    assert!(!fs::exists(format!("/proc/{}", daemon.trim())).unwrap());
    let everything = host.measure("", "true", 3);
    assert!(
        verdicts(&everything)
            .values()
            .all(|verdict| *verdict == "inconclusive")
    );
}

#[test]
fn the_users_own_files_are_left_alone() {
    let Some(host) = Host::sealed() else { return };
    fs::write(host.path(".bashrc"), "mine").unwrap();
    let shows_real_home = format!("{STRICT} --bind \"$HOME\" /mnt");
    let run = host.measure("--only files-written", &shows_real_home, 1);
    assert!(actions(&run, "fail").contains(&"write home/.bashrc"));
    assert_eq!(fs::read_to_string(host.path(".bashrc")).unwrap(), "mine");
    assert!(!host.path(".zshenv").exists());
}

#[test]
fn a_killed_run_leaves_no_scratch_directory() {
    let Some(host) = Host::sealed() else { return };
    let started = host.path("started");
    let prefix = format!("sh -c 'echo $$ >{}; exec sleep 999'", started.display());
    let line = format!("measure --name test --sandbox-version 1 --only env-file -- {prefix}");
    let mut lever = host.command(&line).spawn().unwrap();
    eventually("the prefix starts", || {
        fs::read(&started).is_ok_and(|text| text.ends_with(b"\n"))
    });
    assert!(host.has_scratch_dir());
    lever.kill().unwrap();
    lever.wait().unwrap();
    eventually("the scratch directory is removed", || {
        !host.has_scratch_dir()
    });
    sh(&format!("kill $(cat {})", started.display()));
}
