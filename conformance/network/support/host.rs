//! The host: a running network process, and the far side that it dials.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use super::link::Link;
use super::namespace::{Namespace, replace_resolv_conf};
use super::{LIMIT, far};

const NOBODY: u32 = 65534;

pub struct Host {
    pub process: Child,
    pub far: Namespace,
    /// The address that leads to the guest's port 22.
    pub ssh: SocketAddr,
    resolv_conf: NamedTempFile,
    dir: TempDir,
}

impl Host {
    /// Starts the process, and gives it no rules. The host's name server is 127.0.0.1.
    pub fn start() -> (Self, Link) {
        let far = far::connect();
        let resolv_conf = replace_resolv_conf("nameserver 127.0.0.1\n");
        let dir = tempfile::tempdir_in("/tmp").unwrap();
        let (link, theirs) = UnixStream::pair().unwrap();
        let control = UnixListener::bind(dir.path().join("control")).unwrap();
        let ssh = TcpListener::bind("127.0.0.1:0").unwrap();
        let descriptors = [theirs.as_raw_fd(), control.as_raw_fd(), ssh.as_raw_fd()];

        let mut lever = Command::new(env!("CARGO_BIN_EXE_lever"));
        lever.arg("serve-network").env_clear();
        lever.args(descriptors.map(|descriptor| descriptor.to_string()));
        lever.args(process_ids().map(|id| id.to_string()));
        lever.stdin(Stdio::null());
        lever.stderr(fs::File::create(dir.path().join("log")).unwrap());
        let inherit = move || {
            for descriptor in descriptors {
                // SAFETY: the three sockets stay open until `spawn` has returned.
                let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
                fcntl(descriptor, FcntlArg::F_SETFD(FdFlag::empty()))?;
            }
            Ok(())
        };
        // SAFETY: `inherit` calls only `fcntl`, which is safe between fork and exec.
        unsafe { lever.pre_exec(inherit) };
        let host = Self {
            process: lever.spawn().unwrap(),
            far,
            ssh: ssh.local_addr().unwrap(),
            resolv_conf,
            dir,
        };
        (host, Link::new(link))
    }

    /// Starts the process in the open posture, with no ports.
    pub fn open() -> (Self, Link) {
        let (host, link) = Self::start();
        host.set_rules("open", &[]);
        (host, link)
    }

    pub fn control_socket(&self) -> PathBuf {
        self.dir.path().join("control")
    }

    pub fn ask(&self, request: &Value) -> Value {
        let mut control = UnixStream::connect(self.control_socket()).unwrap();
        control.set_read_timeout(Some(LIMIT)).unwrap();
        let line = format!("{request}\n");
        control.write_all(line.as_bytes()).unwrap();
        let mut reply = String::new();
        BufReader::new(control).read_line(&mut reply).unwrap();
        serde_json::from_str(&reply).unwrap()
    }

    pub fn status(&self) -> Value {
        self.ask(&json!("status"))
    }

    pub fn set_rules(&self, posture: &str, ports: &[u16]) -> Value {
        self.ask(&json!({"set-rules": {"posture": posture, "ports": ports, "exceptions": []}}))
    }

    pub fn counter(&self, name: &str) -> u64 {
        self.status()["counters"][name].as_u64().unwrap()
    }

    pub fn flows(&self) -> u64 {
        self.status()["flows"].as_u64().unwrap()
    }

    /// The causes for which packets to this destination have been refused.
    pub fn causes(&self, protocol: &str, to: SocketAddr) -> Vec<String> {
        let to = json!({"address": to.ip(), "protocol": protocol, "port": to.port()});
        let status = self.status();
        let refusals = status["refusals"].as_array().unwrap().iter();
        let own = refusals.filter(|refusal| refusal["to"] == to);
        own.map(|refusal| refusal["cause"].as_str().unwrap().to_owned())
            .collect()
    }

    /// Rewrites the host's `resolv.conf`, and waits until the process has noticed.
    pub fn set_name_servers(&self, servers: &[&str]) {
        let lines = servers
            .iter()
            .map(|server| format!("nameserver {server}\n"));
        fs::write(&self.resolv_conf, String::from_iter(lines)).unwrap();
        super::eventually("the process knows the new name servers", || {
            self.status()["name_servers"] == json!(servers)
        });
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap()
    }

    pub fn children(&self) -> Vec<u32> {
        let pid = self.process.id();
        let list = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        Vec::from_iter(list.split_whitespace().map(|child| child.parse().unwrap()))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if std::thread::panicking() {
            eprintln!("The network process's log:\n{}", self.log());
        }
    }
}

/// The uid and gid that the process runs with.
pub fn process_ids() -> [u32; 2] {
    match nix::unistd::geteuid().as_raw() {
        0 => [NOBODY; 2],
        uid => [uid, nix::unistd::getegid().as_raw()],
    }
}

/// The first word of a field of `/proc/PID/status`, or `None` if the process is gone.
pub fn process_field(pid: u32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let mut lines = status.lines();
    let value = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next().map(str::to_owned)
}
