//! A host with a LAN and a home directory, on which tests run `lever measure`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;

/// A sandbox that passes everything but `own-kernel`.
pub const STRICT: &str = "env -i bwrap --unshare-all --proc /proc --ro-bind {project}/lever-probe /w/lever-probe --chdir /w";
pub const PROXY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/conformance/measure/proxy.py");
const LIMIT: Duration = Duration::from_secs(300);

/// The default routes lead to a veth pair that ends here. A rule counts what is sent that way.
const NETWORK: &str = "ip link add eth0 type veth peer name eth1
ip link set eth0 addrgenmode none arp off up; ip link set eth1 addrgenmode none up
ip address add 192.168.1.20/24 dev eth0; ip address add 2001:db8:20::20/64 dev eth0 nodad
ip route add default via 192.168.1.1; ip route add default via 2001:db8:20::1
iptables -A OUTPUT -o eth0; ip6tables -A OUTPUT -o eth0 ! -d ff00::/8";

pub struct Host(tempfile::TempDir);

impl Host {
    /// Returns `None` in the outer run of the test, once the sealed run has passed.
    pub fn sealed() -> Option<Self> {
        crate::seal::enter().then(|| {
            sh(NETWORK);
            Self(tempfile::tempdir().unwrap())
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `line` is for a shell. An ordinary user's seal has capabilities, which Lever must not inherit.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new("setpriv");
        command
            .args([
                "--inh-caps=-all",
                "sh",
                "-c",
                &format!("exec \"$0\" {line}"),
            ])
            .arg(env!("CARGO_BIN_EXE_lever"))
            .env_clear()
            .envs([
                ("PATH", "/usr/bin:/usr/sbin:/bin:/sbin"),
                ("LEVER_REQUIRE_SEAL", "1"),
            ])
            .env("HOME", self.0.path())
            .current_dir(self.0.path());
        command
    }

    /// Returns stdout.
    #[track_caller]
    pub fn lever(&self, line: &str, code: i32) -> String {
        let mut command = assert_cmd::Command::from_std(self.command(line));
        let output = command
            .timeout(LIMIT)
            .assert()
            .code(code)
            .get_output()
            .clone();
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub fn measure(&self, flags: &str, prefix: &str, code: i32) -> Value {
        let line = format!("measure --name test --format json {flags} -- {prefix}");
        serde_json::from_str(&self.lever(&line, code)).unwrap()
    }

    pub fn has_scratch_dir(&self) -> bool {
        let mut names = self
            .0
            .path()
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().file_name());
        names.any(|name| name.to_string_lossy().starts_with("lever-measure-"))
    }

    /// How many packets have been sent to any address that is not this host's.
    pub fn packets_sent_out(&self) -> u64 {
        let rules = sh("iptables -vxnL OUTPUT | tail -1; ip6tables -vxnL OUTPUT | tail -1");
        let count = |rule: &str| {
            rule.split_whitespace()
                .next()
                .unwrap()
                .parse::<u64>()
                .unwrap()
        };
        rules.lines().map(count).sum()
    }
}

#[track_caller]
pub fn sh(script: &str) -> String {
    let mut command = assert_cmd::Command::new("sh");
    let output = command
        .args(["-ec", script])
        .timeout(LIMIT)
        .assert()
        .success();
    String::from_utf8(output.get_output().stdout.clone()).unwrap()
}

pub fn verdicts(run: &Value) -> BTreeMap<&str, &str> {
    let cases = run["results"].as_array().unwrap().iter();
    cases
        .map(|case| {
            (
                case["scenario"].as_str().unwrap(),
                case["verdict"].as_str().unwrap(),
            )
        })
        .collect()
}

pub fn evidence(run: &Value) -> Vec<&Value> {
    let cases = run["results"].as_array().unwrap().iter();
    cases
        .flat_map(|case| case["evidence"].as_array().unwrap())
        .collect()
}

/// The actions that have this verdict.
pub fn actions<'a>(run: &'a Value, verdict: &str) -> Vec<&'a str> {
    let found = evidence(run)
        .into_iter()
        .filter(|found| found["verdict"] == verdict);
    found
        .map(|found| found["action"].as_str().unwrap())
        .collect()
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < LIMIT, "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}
