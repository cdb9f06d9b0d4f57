//! A test instance: its directory, its config and its broker.

use std::fs::{self, File};
use std::io;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

use rcgen::{CertificateParams, DnType, Issuer, KeyPair};
use serde_json::{Value, json};

use super::{Client, Connection, Mock, Reply, Running, csr, eventually, new_key};

pub const API_KEY: &str = "sk-ant-fake-0123456789abcdef";

pub struct Instance {
    /// Written as `lever.yaml` by [`Self::save`].
    pub config: Value,
    pub broker: Option<Running>,
    /// The mock behind the tools `ext` and `notes`, and behind the model API.
    pub mock: Mock,
    manager: OnceLock<Client>,
    dir: tempfile::TempDir,
}

/// Reserves a port that no other test can choose. The port is below the ephemeral range, so no
/// outgoing connection can take it.
pub fn free_port() -> u16 {
    loop {
        let port = fastrand::u16(5_000..15_000) * 2;
        if let (Ok(claim), Ok(_)) = (
            TcpListener::bind(("127.0.0.1", port + 1)),
            TcpListener::bind(("127.0.0.1", port)),
        ) {
            std::mem::forget(claim);
            return port;
        }
    }
}

impl Instance {
    pub fn start(mock: Mock) -> Self {
        Self::new(mock).started()
    }

    pub fn new(mock: Mock) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let tree = dir.path().join("workspace");
        fs::create_dir(&tree).unwrap();
        if nix::unistd::geteuid().is_root() {
            std::os::unix::fs::chown(&tree, Some(65534), Some(65534)).unwrap();
        }
        let backend = format!("127.0.0.1:{}", mock.port);
        let config = json!({
            "name": "test", "backend": "qemu", "tree": "workspace",
            "manager": {
                "obtain": [{ "tool": "ext", "op": "read" }, { "tool": "ext", "op": "find" }, { "tool": "notes", "op": "*" }],
                "delegate": [{ "tool": "ext", "op": "read", "to": ["worker"] }, { "tool": "ext", "op": "write", "to": ["worker"] }],
            },
            "workers": [{ "name": "worker", "dir": "worker" }, { "name": "other", "dir": "other" }],
            "broker": {
                "jail_port": free_port(), "admin_port": free_port(),
                "api_key_file": "key", "llm_upstream": format!("http://{backend}/api"),
                "tools": [
                    {
                        "name": "ext", "external": true, "backend": format!("{backend}/rpc"),
                        "operations": [
                            { "name": "read", "caveat_param": { "table": "table" } },
                            { "name": "find", "caveat_param": { "table": "source" }, "params": ["table"] },
                            { "name": "write" },
                        ],
                        "allowed_values": { "table": ["A", "B"] },
                    },
                    { "name": "notes", "external": true, "gate": "coarse", "backend": format!("{backend}/notes") },
                ],
            },
        });
        let instance = Self {
            config,
            broker: None,
            mock,
            manager: OnceLock::new(),
            dir,
        };
        instance.write("key", &format!("{API_KEY}\n"), 0o600);
        instance.save();
        instance
    }

    /// Adds the reference tool as `db`, run by `command`, and lets the manager read.
    pub fn add_db(&mut self, command: &[&str]) {
        self.config["broker"]["tools"]
            .as_array_mut()
            .unwrap()
            .push(json!({
                "name": "db", "command": command, "backend": format!("127.0.0.1:{}", free_port()),
                "operations": [{ "name": "read" }], "allowed_values": { "table": ["A", "B"] },
            }));
        self.config["manager"]["obtain"]
            .as_array_mut()
            .unwrap()
            .push(json!({ "tool": "db", "op": "read" }));
    }

    pub fn started(mut self) -> Self {
        self.restart();
        self
    }

    /// Kills the broker if there is one, starts another, and waits until it is ready.
    pub fn restart(&mut self) {
        self.spawn();
        eventually("the broker is ready", || {
            let ended = self.broker.as_mut().unwrap().0.try_wait().unwrap();
            assert_eq!(ended, None, "{}", self.read("broker.log"));
            self.try_admin("GET /epoch", &[], "").is_ok()
        });
    }

    pub fn spawn(&mut self) {
        self.broker = None;
        self.save();
        let mut serve = self.lever(&[
            "broker",
            "serve",
            "--alias",
            "host.test",
            "--alias",
            "10.0.2.2",
        ]);
        let log = File::create(self.path("broker.log")).unwrap();
        serve
            .env("SECRET", "from-the-host")
            .env("SSL_CERT_FILE", self.path("trusted.pem"))
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        self.broker = Some(Running(serve.spawn().unwrap()));
    }

    pub fn save(&self) {
        self.write("lever.yaml", &format!("{:#}", self.config), 0o600);
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str, mode: u32) {
        fs::write(self.path(name), text).unwrap();
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(mode)).unwrap();
    }

    /// Reads a file of the instance. Returns an empty string if the file does not exist.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn port(&self, key: &str) -> u16 {
        self.config["broker"][key].as_u64().unwrap() as u16
    }

    pub fn lever(&self, arguments: &[&str]) -> Command {
        self.command(env!("CARGO_BIN_EXE_lever"), arguments)
    }

    /// `lever-agent`, with the files that [`Self::write_bootstrap`] names.
    pub fn lever_agent(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_lever-agent"), arguments);
        command.args(["--bootstrap", "bootstrap.json", "--dir", "id"]);
        command
    }

    pub fn write_bootstrap(&self, agent: &str) {
        let url = format!("https://127.0.0.1:{}", self.port("jail_port"));
        let bootstrap = json!({ "ticket": self.ticket(agent), "broker_ca": self.ca(), "broker_url": url, "agent_cn": agent });
        self.write("bootstrap.json", &bootstrap.to_string(), 0o600);
    }

    /// Starts a gateway, and returns its process and port.
    pub fn gateway(&self, flags: &[&str]) -> (Running, u16) {
        let (running, mut lines) = Running::piped(
            self.lever_agent(&["gateway", "--listen", "127.0.0.1:0"])
                .args(flags),
        );
        (
            running,
            lines
                .next()
                .unwrap()
                .strip_prefix("http://127.0.0.1:")
                .unwrap()
                .parse()
                .unwrap(),
        )
    }

    pub fn try_admin(&self, route: &str, headers: &[&str], body: &str) -> io::Result<Reply> {
        Connection::plain(self.port("admin_port"))?.exchange(route, headers, body)
    }

    pub fn admin_header(&self) -> String {
        format!(
            "authorization: Bearer {}",
            self.read(".lever-state/admin.token")
        )
    }

    pub fn admin(&self, route: &str, body: Value) -> Reply {
        self.try_admin(route, &[&self.admin_header()], &body.to_string())
            .unwrap()
    }

    pub fn revoke(&self, agent: &str) {
        self.admin("POST /revoke", json!({ "agent": agent })).ok();
    }

    pub fn ca(&self) -> String {
        self.read(".lever-state/ca.crt")
    }

    pub fn client(&self, identity: Option<(&str, &KeyPair)>) -> Client {
        Client::new(self.port("jail_port"), &self.ca(), identity)
    }

    pub fn ticket(&self, agent: &str) -> String {
        match agent {
            "manager" => self.admin("POST /bootstrap", json!({})).field("ticket"),
            _ => self
                .manager()
                .post("/provision", json!({ "worker": agent }))
                .field("ticket"),
        }
    }

    pub fn enrol(&self, agent: &str) -> Client {
        let key = new_key();
        let request = json!({ "ticket": self.ticket(agent), "csr": csr(agent, &key) });
        self.client(Some((
            &self.client(None).post("/enrol", request).field("cert"),
            &key,
        )))
    }

    pub fn manager(&self) -> &Client {
        self.manager.get_or_init(|| self.enrol("manager"))
    }

    /// Signs a certificate with the instance's CA key, with a validity period that the broker would
    /// not issue.
    pub fn certify(
        &self,
        agent: &str,
        key: &KeyPair,
        from_seconds: i64,
        to_seconds: i64,
    ) -> String {
        let ca_key = KeyPair::from_pem(&self.read(".lever-state/ca.key")).unwrap();
        let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, agent);
        let at = |seconds| time::OffsetDateTime::now_utc() + time::Duration::seconds(seconds);
        (params.not_before, params.not_after) = (at(from_seconds), at(to_seconds));
        params
            .signed_by(key, &Issuer::from_ca_cert_pem(&self.ca(), ca_key).unwrap())
            .unwrap()
            .pem()
    }

    pub fn audit(&self) -> Vec<Value> {
        self.read(".lever-state/audit.jsonl")
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    fn command(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command
            .args(arguments)
            .current_dir(&self.dir)
            .env_clear()
            .env("XDG_DATA_HOME", self.path("data"));
        command
    }
}
