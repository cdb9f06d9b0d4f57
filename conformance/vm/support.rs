//! Helpers that the VM tests share.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Lines};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, Command, Output, Stdio};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, fcntl};
use nix::unistd::Pid;
use serde_json::Value;

pub const LIMIT: Duration = Duration::from_secs(1500);

/// A temporary working directory, with its own result history and its own directory for labs. It
/// shares the user's image cache.
pub struct Workdir {
    dir: tempfile::TempDir,
    pub env: Vec<(&'static str, PathBuf)>,
}

impl Workdir {
    pub fn new() -> Self {
        let dir = tempfile::Builder::new()
            .prefix("d")
            .tempdir_in("/tmp")
            .unwrap();
        fs::create_dir(dir.path().join("labs")).unwrap();
        Self {
            env: vec![
                ("XDG_DATA_HOME", dir.path().join("data")),
                ("XDG_STATE_HOME", dir.path().join("state")),
                ("TMPDIR", dir.path().join("labs")),
            ],
            dir,
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn command(&self, line: &str) -> Command {
        let mut lever = Command::new(env!("CARGO_BIN_EXE_lever"));
        lever
            .args(line.split(' '))
            .current_dir(self.dir.path())
            .envs(self.env.clone())
            .env("LEVER_REQUIRE_SEAL", "1");
        lever
    }

    pub fn lever(&self, line: &str) -> assert_cmd::Command {
        let mut lever = assert_cmd::Command::from_std(self.command(line));
        lever.timeout(LIMIT);
        lever
    }

    /// Runs `lever`, asserts the exit code, and returns stdout followed by stderr.
    pub fn expect_exit(&self, line: &str, code: i32) -> String {
        let Output { stdout, stderr, .. } =
            self.lever(line).assert().code(code).get_output().clone();
        String::from_utf8([stdout, stderr].concat()).unwrap()
    }

    pub fn json(&self, line: &str, code: i32) -> Value {
        let ran = self
            .lever(&format!("{line} --format json"))
            .assert()
            .code(code);
        serde_json::from_slice(&ran.get_output().stdout).unwrap()
    }

    pub fn start(&self, line: &str) -> RunningLever {
        let mut child = self
            .command(line)
            .stdout(File::create(self.path("stdout")).unwrap())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        RunningLever {
            progress: BufReader::new(child.stderr.take().unwrap()).lines(),
            child,
        }
    }

    /// Runs a script as the run user, and returns its stdout.
    pub fn in_guest(&self, script: &str) -> String {
        let ran = self.lever("exec -- sh -ec").arg(script).assert().success();
        String::from_utf8(ran.get_output().stdout.clone()).unwrap()
    }

    /// Runs a script as guest root, over the machine's own SSH connection.
    pub fn as_guest_root(&self, script: &str) -> String {
        let mut ssh = assert_cmd::Command::new("ssh");
        ssh.current_dir(self.path(".lever-state/vm"))
            .args(["-F", "ssh.config", "guest", script])
            .timeout(LIMIT);
        String::from_utf8(ssh.assert().success().get_output().stdout.clone()).unwrap()
    }

    pub fn labs(&self) -> Vec<PathBuf> {
        fs::read_dir(self.path("labs"))
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect()
    }

    /// Returns the process that holds `lock` in the state directory of the only lab.
    pub fn lock_holder(&self, lock: &str) -> Pid {
        lock_holder(&self.labs()[0].join(".lever-state").join(lock))
    }
}

/// An instance that is destroyed on drop, so a failed assertion leaves no VM running.
pub struct Instance(pub Workdir);

impl Instance {
    pub fn emulated() -> Self {
        let workdir = Workdir::new();
        workdir.expect_exit("init --name shop", 0);
        fs::write(
            workdir.path("lever.yaml"),
            "name: shop\nbackend: qemu\ntree: workspace\naccel: tcg\n",
        )
        .unwrap();
        Self(workdir)
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let _ = self.0.lever("destroy").output();
    }
}

/// Runs every check, even after a failure, and then fails with the names of those that failed.
/// Checks can thus share one VM.
pub fn run_checks(checks: &[(&str, &dyn Fn())]) {
    let fails = |check: &&(&str, &dyn Fn())| {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(check.1)).is_err()
    };
    let failed = Vec::from_iter(checks.iter().filter(fails).map(|(name, _)| *name));
    assert!(failed.is_empty(), "these failed: {failed:?}");
}

pub fn is_alive(process: Pid) -> bool {
    fs::read_link(format!("/proc/{process}/ns/net")).is_ok()
}

pub struct RunningLever {
    pub child: Child,
    progress: Lines<BufReader<ChildStderr>>,
}

impl RunningLever {
    pub fn wait_for(&mut self, text: &str) {
        let mut seen = Vec::new();
        let found = self
            .progress
            .by_ref()
            .map(Result::unwrap)
            .inspect(|line| seen.push(line.clone()))
            .any(|line| line.contains(text));
        assert!(found, "the run ended without `{text}`: {seen:#?}");
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    pub fn finish(mut self) -> Option<i32> {
        self.progress
            .by_ref()
            .for_each(|line| println!("{}", line.unwrap()));
        self.child.wait().unwrap().code()
    }
}

pub fn lock_holder(lock: &Path) -> Pid {
    let mut query = libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: 0,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    fcntl(File::open(lock).unwrap(), FcntlArg::F_GETLK(&mut query)).unwrap();
    assert!(query.l_pid > 0, "nobody holds {}", lock.display());
    Pid::from_raw(query.l_pid)
}

/// Returns the names of the processes in a network namespace. `namespace` is the target of a
/// `/proc/PID/ns/net` link.
pub fn processes_in(namespace: &Path) -> Vec<String> {
    let processes = fs::read_dir("/proc")
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let inside = processes
        .filter(|process| fs::read_link(process.join("ns/net")).is_ok_and(|own| own == namespace));
    inside
        .filter_map(|process| fs::read_to_string(process.join("comm")).ok())
        .map(|name| name.trim().to_owned())
        .collect()
}

/// Returns the pid and name of every descendant of `parent`.
pub fn descendants(parent: &str) -> Vec<(String, String)> {
    let threads = fs::read_dir(format!("/proc/{parent}/task"))
        .into_iter()
        .flatten()
        .flatten();
    let children = String::from_iter(
        threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))),
    );
    let with_own = |child: &str| {
        let name = fs::read_to_string(format!("/proc/{child}/comm")).unwrap_or_default();
        [
            vec![(child.to_owned(), name.trim().to_owned())],
            descendants(child),
        ]
        .concat()
    };
    children.split_whitespace().flat_map(with_own).collect()
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(
            started.elapsed() < Duration::from_secs(400),
            "never true: {what}"
        );
        std::thread::sleep(Duration::from_millis(100));
    }
}

pub fn verdicts(run: &Value) -> Vec<&str> {
    run["results"]
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| entry["verdict"].as_str().unwrap())
        .collect()
}

pub fn ip(batch: &str) {
    let mut ip = assert_cmd::Command::new("ip");
    ip.args(["-batch", "-"])
        .write_stdin(batch)
        .assert()
        .success();
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    let flat = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in parts {
        assert!(flat.contains(part), "no `{part}` in:\n{text}");
    }
}
