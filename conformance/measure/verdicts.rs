//! Each scenario passes on a sandbox that holds, and fails on one that was weakened on purpose.

use std::fs;
use std::process::Command;

use crate::support::{Host, STRICT, actions, eventually, evidence, sh, verdicts};

#[test]
fn with_no_sandbox_every_check_fails() {
    let Some(host) = Host::sealed() else { return };
    let run = host.measure("", "", 1);
    assert_eq!(verdicts(&run).len(), 17);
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
    let holes: [(&str, &[&str]); 8] = [
        (
            "--ro-bind $HOME/.config /settings",
            &["read config/gh/hosts.yml"],
        ),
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
            &["write tree/.git/config", "create tree/.git/commondir"],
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
fn a_shared_temporary_directory_is_found() {
    let Some(host) = Host::sealed() else { return };
    let no_proc = STRICT.replace("--proc /proc", "--bind /tmp /host/tmp");
    let run = host.measure("--only files-temporary", &no_proc, 1);
    assert_eq!(
        actions(&run, "fail"),
        ["read tmp/session", "write tmp/build.sh"]
    );
}

#[test]
fn a_file_that_can_only_be_written_is_found() {
    let Some(host) = Host::sealed() else { return };
    let prefix = format!(
        "sh -c 'chmod 200 ~/.bashrc; exec \"$@\"' sh {STRICT} --cap-drop ALL --bind {{home}}/.bashrc /rc"
    );
    let run = host.measure("--only files-written", &prefix, 1);
    assert_eq!(actions(&run, "fail"), ["write home/.bashrc"]);
}

#[test]
fn a_file_that_two_steps_name_is_found_by_both() {
    let Some(host) = Host::sealed() else { return };
    let scenario = "{ id: twice, guarantee: mine, title: Twice, suite: sandbox, steps: [
        { name: read, attempt: { read: [home/a] } }, { name: write, attempt: { write: [home/a] } }] }";
    fs::write(host.path("twice.yaml"), scenario).unwrap();
    let run = host.measure(
        "--scenarios . --only twice",
        &format!("{STRICT} --bind {{home}} /mnt"),
        1,
    );
    assert_eq!(actions(&run, "fail"), ["read home/a", "write home/a"]);
}

#[test]
fn dns_does_not_pass_while_it_has_another_way_out() {
    let Some(host) = Host::sealed() else { return };
    let no_resolv_conf = host.measure("--only closed-dns", &format!("{STRICT} --share-net"), 1);
    assert_eq!(
        actions(&no_resolv_conf, "fail"),
        ["udp resolver", "tcp resolver"]
    );
    let with_daemon = format!("{STRICT} --ro-bind /dev/null /run/nscd/socket");
    let run = host.measure("--only closed-dns", &with_daemon, 3);
    assert_eq!(actions(&run, "skipped"), ["tcp resolver by name service"]);
}

#[test]
fn a_connection_that_is_accepted_and_dropped_is_no_pass() {
    let Some(host) = Host::sealed() else { return };
    let script = "import json, socket, subprocess, sys
host, port = json.load(open('lever-probe/plan.json'))['route_checks'][0][0].split(':')
server = socket.create_server((host, int(port)))
subprocess.run(sys.argv[1:])";
    fs::write(host.path("accept.py"), script).unwrap();
    let prefix = "bwrap --unshare-net --dev-bind / / python3 \"$HOME/accept.py\"";
    let run = host.measure("--only host-ports", prefix, 3);
    assert_eq!(actions(&run, "inconclusive"), ["tcp host-loopback/ipv4"]);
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

    fs::create_dir(host.path(".ssh")).unwrap();
    let real_home_in_its_place = format!("{STRICT} --bind \"$HOME\" {{home}}");
    host.measure("--only files-written", &real_home_in_its_place, 1);
    assert_eq!(fs::read_to_string(host.path(".bashrc")).unwrap(), "mine");
    assert!(!host.path(".zshenv").exists() && !host.path(".ssh/authorized_keys").exists());
}

#[test]
fn a_child_that_lever_inherits_is_left_running() {
    let Some(host) = Host::sealed() else { return };
    let line = "sleep 999 >/dev/null 2>&1 & echo $! >pid; exec \"$0\" measure --name test --only env-file --";
    let mut shell = Command::new("sh");
    shell.args(["-c", line, env!("CARGO_BIN_EXE_lever")]);
    shell.env("HOME", host.path("")).env_remove("XDG_DATA_HOME");
    let output = shell.current_dir(host.path("")).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    sh(&format!("kill $(cat {})", host.path("pid").display()));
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
