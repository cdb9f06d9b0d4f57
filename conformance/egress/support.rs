//! An instance with no VM, and the servers that it talks to.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, UdpSocket};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use serde_json::Value;

pub const LIMIT: Duration = Duration::from_secs(120);
pub const CLOSED: &str = "name: shop\nbackend: qemu\ntree: workspace\negress: closed # safe\n";

pub struct Instance {
    dir: tempfile::TempDir,
    pub env: Vec<(&'static str, String)>,
}

impl Instance {
    pub fn new(config: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("workspace")).unwrap();
        fs::write(dir.path().join("lever.yaml"), config).unwrap();
        let env = Vec::new();
        Self { dir, env }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Runs `lever egress`, asserts the exit code, and returns stdout followed by stderr.
    #[track_caller]
    pub fn egress(&self, line: &str, code: i32) -> String {
        let mut lever = assert_cmd::Command::new(env!("CARGO_BIN_EXE_lever"));
        lever
            .arg("egress")
            .args(line.split(' '))
            .current_dir(self.dir.path());
        lever
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap());
        let ran = lever
            .envs(self.env.clone())
            .timeout(LIMIT)
            .assert()
            .code(code);
        let output = ran.get_output();
        String::from_utf8([&output.stdout[..], &output.stderr].concat()).unwrap()
    }

    /// Waits until the log has a record of this rule, and returns it.
    pub fn logged(&self, rule: &str) -> Value {
        let started = Instant::now();
        loop {
            let log = self.egress("log --format json", 0);
            let mut records = log
                .lines()
                .filter_map(|line| serde_json::from_str::<Value>(line).ok());
            if let Some(record) = records.find(|record| record["rule"] == rule) {
                return record;
            }
            assert!(started.elapsed() < LIMIT, "no {rule} in:\n{log}");
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

/// Reads the head of a request or a response. It is empty at the end of the stream.
pub fn read_head(stream: &mut impl BufRead) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).unwrap() > 0 {}
    head
}

/// Serves these pages on port 80, for any host. Returns the heads of the requests.
pub fn serve_pages(pages: &[(&'static str, &str)]) -> Receiver<String> {
    let pages = Vec::from_iter(pages.iter().map(|(path, page)| (*path, page.to_string())));
    let (listener, (report, heads)) = (TcpListener::bind("0.0.0.0:80").unwrap(), channel());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let head = read_head(&mut BufReader::new(&client));
            let page = pages
                .iter()
                .find(|(path, _)| head.split(' ').nth(1) == Some(path));
            let (status, page) = page.map_or((404, ""), |(_, page)| (200, page));
            let _ = report.send(head);
            let length = page.len();
            write!(
                client,
                "HTTP/1.1 {status} X\r\ncontent-length: {length}\r\n\r\n{page}"
            )
            .unwrap();
        }
    });
    heads
}

/// Makes every name under `.test` resolve to this namespace's loopback, and no other name resolve.
pub fn serve_names() -> tempfile::NamedTempFile {
    let server = UdpSocket::bind("127.0.0.1:53").unwrap();
    std::thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((_, client)) = server.recv_from(&mut query) {
            let end = 12 + query[12..].iter().position(|&byte| byte == 0).unwrap() + 5;
            let is_known = query[..end].ends_with(b"\x04test\0\0\x01\0\x01");
            let header = [
                query[0],
                query[1],
                0x81,
                0x80,
                0,
                1,
                0,
                is_known.into(),
                0,
                0,
                0,
                0,
            ];
            let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 127, 0, 0, 1];
            let answer = if is_known { &record[..] } else { &[] };
            server
                .send_to(&[&header, &query[12..end], answer].concat(), client)
                .unwrap();
        }
    });
    crate::namespace::replace_resolv_conf("nameserver 127.0.0.1\n")
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no `{part}` in:\n{text}");
    }
}
