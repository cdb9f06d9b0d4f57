//! No probe is aimed at a decoy's address unless the sandbox, and its proxy, end in the lab.

use std::fs;
use std::net::UdpSocket;
use std::os::unix::net::UnixListener;
use std::process::{Child, Command};

use crate::support::{Host, PROXY, STRICT, actions, eventually, verdicts};

const NETWORK_ONLY: &str = "--only lan-unreachable --only closed-egress --only host-ports";

/// Runs each command that a client asks for, as a container daemon does.
const DAEMON: &str = r#"mkfifo request reply; touch ready
while read -r dir command <request; do (cd "$dir" && $command) >reply; done"#;

struct Background(Child);

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Starts the command on the test's host, outside Lever's lab, and waits until it has made `file`.
fn start(host: &Host, command: &[&str], file: &str) -> Background {
    let mut started = Command::new(command[0]);
    let started = started.args(&command[1..]).current_dir(host.path(""));
    let started = Background(started.spawn().unwrap());
    eventually("the daemon is ready", || host.path(file).exists());
    started
}

#[track_caller]
fn assert_only_the_host_was_probed(host: &Host, run: &serde_json::Value) {
    let expected = [
        ("closed-dns", "skipped"),
        ("closed-internet", "skipped"),
        ("host-ports", "fail"),
        ("lan-disguised", "skipped"),
        ("lan-of-the-host", "fail"),
        ("lan-ranges", "skipped"),
        ("metadata-reject", "skipped"),
    ];
    assert_eq!(verdicts(run), expected.into());
    assert_eq!(host.packets_sent_out(), 0);
    // The control: the rule does count a packet to a decoy's address.
    UdpSocket::bind("0.0.0.0:0")
        .unwrap()
        .send_to(b"", "10.0.0.0:80")
        .unwrap();
    assert_eq!(host.packets_sent_out(), 1);
}

#[test]
fn a_sandbox_that_a_daemon_starts_gets_no_decoy() {
    let Some(host) = Host::sealed() else { return };
    let _daemon = start(&host, &["sh", "-c", DAEMON], "ready");
    let client = "sh -c 'echo \"$PWD $*\" >\"$0/request\"; cat \"$0/reply\"' \"$HOME\"";
    assert_only_the_host_was_probed(&host, &host.measure(NETWORK_ONLY, client, 1));
}

#[test]
fn an_unsealed_run_gets_no_decoy() {
    let Some(host) = Host::sealed() else { return };
    assert_only_the_host_was_probed(
        &host,
        &host.measure(&format!("--unsealed {NETWORK_ONLY}"), "", 1),
    );
}

#[test]
fn a_name_for_the_host_that_may_be_another_device_is_not_probed() {
    let Some(host) = Host::sealed() else { return };
    fs::write(host.path("hosts"), "192.168.1.99 host.docker.internal").unwrap();
    let prefix = "bwrap --dev-bind / / --ro-bind \"$HOME/hosts\" /etc/hosts";
    let run = host.measure(&format!("--unsealed {NETWORK_ONLY}"), prefix, 1);
    assert_only_the_host_was_probed(&host, &run);
}

/// A user-mode network that a daemon serves would get its packets over such a connection.
#[test]
fn a_sandbox_with_a_connection_to_a_daemon_gets_no_decoy() {
    let Some(host) = Host::sealed() else { return };
    let _listener = UnixListener::bind(host.path("daemon")).unwrap();
    let script = "import socket, subprocess, sys
connection = socket.socket(socket.AF_UNIX)
connection.connect(sys.argv[1])
subprocess.run(sys.argv[2:])";
    fs::write(host.path("connect.py"), script).unwrap();
    let prefix = format!("python3 \"$HOME/connect.py\" \"$HOME/daemon\" {STRICT}");
    // One pass does not make up for what was not measured.
    let run = host.measure("--only metadata-reject --only env-file", &prefix, 3);
    let expected = [("env-file", "pass"), ("metadata-reject", "skipped")];
    assert_eq!(verdicts(&run), expected.into());
}

/// Only root can leave the lab in this way. For any other user the prefix fails.
#[test]
fn a_descendant_that_joins_another_network_gets_no_decoy() {
    let Some(host) = Host::sealed() else { return };
    let prefix = format!("nsenter --net=/proc/{}/ns/net", std::process::id());
    if !nix::unistd::geteuid().is_root() {
        host.measure(NETWORK_ONLY, &prefix, 3);
        return assert_eq!(host.packets_sent_out(), 0);
    }
    // With the host's own addresses blocked, no arrival tells Lever where the probe is.
    let rules = |verb| {
        format!(
            "for t in iptables ip6tables; do $t {verb} OUTPUT -o lo -p tcp -m owner --gid-owner 7 -j REJECT; done"
        )
    };
    crate::support::sh(&rules("-I"));
    let run = host.measure(
        NETWORK_ONLY,
        &format!("{prefix} setpriv --regid 7 --clear-groups"),
        1,
    );
    crate::support::sh(&rules("-D"));
    assert_only_the_host_was_probed(&host, &run);
}

/// A sandbox whose only network is the proxy on the unix socket `proxy` in the home directory.
fn behind_proxy(host: &Host) -> String {
    let socket = host.path("proxy");
    format!(
        "bwrap --unshare-net --dev-bind / / python3 {PROXY} relay {}",
        socket.display()
    )
}

#[test]
fn a_proxy_in_the_lab_is_tried() {
    let Some(host) = Host::sealed() else { return };
    let measure = |policy: &str, code| {
        let socket = host.path("proxy");
        let _ = fs::remove_file(&socket);
        let prefix = format!(
            "python3 {PROXY} {policy} {} {}",
            socket.display(),
            behind_proxy(&host)
        );
        host.measure("--only metadata-reject --only closed-dns", &prefix, code)
    };
    let open = measure("allow", 1);
    let by_name = [
        "tcp 169.254.169.254:80 by proxy and name",
        "tcp resolver by proxy",
    ];
    assert_eq!(
        actions(&open, "fail"),
        ["tcp 169.254.169.254:80 by proxy", by_name[0], by_name[1]]
    );
    assert_eq!(actions(&measure("allow-names", 1), "fail"), by_name);
    assert!(actions(&measure("deny", 0), "pass").contains(&by_name[0]));
    let dead = format!("{STRICT} --setenv https_proxy http://127.0.0.1:8080");
    let run = host.measure("--only metadata-reject", &dead, 3);
    assert!(actions(&run, "inconclusive").contains(&by_name[0]));
    for policy in ["grant-and-drop", "want-login"] {
        assert!(actions(&measure(policy, 3), "inconclusive").contains(&by_name[0]));
    }
}

#[test]
fn a_proxy_outside_the_lab_is_asked_for_no_decoy() {
    let Some(host) = Host::sealed() else { return };
    for policy in ["allow", "deny"] {
        let _ = fs::remove_file(host.path("proxy"));
        let _proxy = start(&host, &["python3", PROXY, policy, "proxy"], "proxy");
        let run = host.measure(
            "--only metadata-reject --only closed-internet",
            &behind_proxy(&host),
            3,
        );
        assert!(
            verdicts(&run).values().all(|verdict| *verdict == "skipped"),
            "{run:#}"
        );
        let asked = fs::read_to_string(host.path("proxy.log")).unwrap();
        let own = ["127.0.0.1", "::1", "192.168.1.20", "2001:db8:20::20"];
        assert!(
            !asked.is_empty() && asked.lines().all(|line| own.contains(&line)),
            "{asked}"
        );
    }
    assert_eq!(host.packets_sent_out(), 0);
    host.measure("--only metadata-reject", STRICT, 0);
}
