//! The egress proxy, `lever serve-egress`. The scenarios of `named-egress` test what it refuses.

use std::fs;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::process::{Child, Command};

use serde_json::{Value, json};

use crate::seal;
use crate::support::*;

struct Proxy {
    instance: Instance,
    process: Child,
    address: SocketAddr,
}

impl Proxy {
    fn start(allowed: &[&str], variables: Value) -> Self {
        let instance = Instance::new(CLOSED);
        let opening =
            |entry: &&str| json!({"hosts": entry.trim_start_matches("private:"), "entry": entry});
        let rules = json!({"openings": Vec::from_iter(allowed.iter().map(opening)), "denials": [], "closed_ports": []});
        let settings =
            json!({"version": 1, "port": 1, "build": "", "rules": rules, "variables": variables});
        let state = instance.path(".lever-state");
        fs::create_dir(&state).unwrap();
        fs::write(state.join("egress-proxy.json"), settings.to_string()).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let mut lever = Command::new(env!("CARGO_BIN_EXE_lever"));
        lever.arg("serve-egress").arg(state).arg("0");
        let process = lever.stdin(OwnedFd::from(listener)).spawn().unwrap();
        Self {
            instance,
            process,
            address,
        }
    }

    fn connect(&self, to: &str, first: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(LIMIT)).unwrap();
        stream
            .write_all(format!("{to}\n{first}").as_bytes())
            .unwrap();
        stream
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn accept(listener: &TcpListener) -> BufReader<TcpStream> {
    let (stream, _) = listener.accept().unwrap();
    stream.set_read_timeout(Some(LIMIT)).unwrap();
    BufReader::new(stream)
}

#[test]
fn a_refused_request_names_the_command_and_the_log_keeps_text_as_text() {
    if !seal::enter() {
        return;
    }
    let proxy = Proxy::start(&[], json!({}));
    let refused = proxy.connect("a.test:80", "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n");
    let answer = io::read_to_string(refused).unwrap();
    assert!(
        answer.starts_with("HTTP/1.1 403 Lever blocked a.test:80"),
        "{answer}"
    );
    assert!(answer.ends_with("lever egress allow a.test\n"), "{answer}");
    let record = proxy.instance.logged("not-listed");
    assert_eq!(
        [&record["host"], &record["port"], &record["count"]],
        [&json!("a.test"), &json!(80), &json!(1)]
    );

    let _hostile = proxy.connect("\x1b[2J\r\u{202e}::error::x:80", "");
    proxy.instance.logged("bad-name");
    for format in ["text", "json"] {
        let log = proxy
            .instance
            .egress(&format!("log --denied --format {format}"), 0);
        assert!(
            !log.contains(['\x1b', '\r', '\u{202e}']) && log.contains("[2J"),
            "{log}"
        );
    }
}

#[test]
fn a_stream_arrives_whole_after_a_half_close_and_a_reset_is_passed_on() {
    if !seal::enter() {
        return;
    }
    let _names = serve_names();
    let server = TcpListener::bind("127.0.0.1:5432").unwrap();
    let proxy = Proxy::start(&["private:db.test:5432"], json!({}));
    let mut data = vec![0; 8 << 20];
    fastrand::Rng::with_seed(1).fill(&mut data);
    let mut client = proxy.connect("db.test:5432", "");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (mut peer, mut received) = (accept(&server), Vec::new());
            peer.read_to_end(&mut received).unwrap();
            peer.get_mut().write_all(&received).unwrap();
        });
        client.write_all(&data).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        let mut echoed = Vec::new();
        client.read_to_end(&mut echoed).unwrap();
        assert!(echoed == data);
    });

    let mut client = proxy.connect("db.test:5432", "unread");
    let peer = accept(&server);
    peer.get_ref().peek(&mut [0]).unwrap();
    drop(peer);
    assert_eq!(
        client.read(&mut [0]).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
}

#[test]
fn requests_share_a_connection_and_none_can_upgrade_it() {
    if !seal::enter() {
        return;
    }
    let _names = serve_names();
    let server = TcpListener::bind("127.0.0.1:80").unwrap();
    let proxy = Proxy::start(&["private:a.test"], json!({}));
    let upgrade =
        "GET /1 HTTP/1.1\r\nHost: A.test:80\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n";
    let upload = "PUT /2 HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n2;x=y\r\nhi\r\n0\r\n\r\n";
    let mut client = BufReader::new(proxy.connect("a.test:80", &format!("{upgrade}{upload}")));
    let mut peer = accept(&server);
    assert_eq!(
        read_head(&mut peer),
        "GET /1 HTTP/1.1\r\nHost: a.test\r\n\r\n"
    );
    peer.get_mut()
        .write_all(b"HTTP/1.1 204 No Content\r\n\r\n")
        .unwrap();
    assert!(read_head(&mut client).starts_with("HTTP/1.1 204"));
    assert!(read_head(&mut peer).starts_with("PUT /2 "));
    assert_eq!(read_head(&mut peer), "2\r\nhi\r\n0\r\n\r\n");
}

#[test]
fn the_host_s_proxy_is_used_but_not_for_a_name_that_is_private_here() {
    if !seal::enter() {
        return;
    }
    let _names = serve_names();
    let company = TcpListener::bind("127.0.0.1:3128").unwrap();
    let url = "http://me:pw@127.0.0.1:3128";
    let variables = json!({"HTTPS_PROXY": url, "http_proxy": url});
    let proxy = Proxy::start(
        &["far.invalid:22", "far.invalid", "near.test:22"],
        variables,
    );

    let _refused = proxy.connect("near.test:22", "");
    proxy.instance.logged("private-address");
    let _client = proxy.connect("far.invalid:22", "hello\r\n\r\n");
    let mut tunnel = accept(&company);
    assert_has(
        &read_head(&mut tunnel),
        &["CONNECT far.invalid:22 ", "Basic bWU6cHc="],
    );
    tunnel
        .get_mut()
        .write_all(b"HTTP/1.1 200 OK\r\n\r\n")
        .unwrap();
    assert_eq!(read_head(&mut tunnel), "hello\r\n\r\n");

    let _client = proxy.connect(
        "far.invalid:80",
        "GET /a HTTP/1.1\r\nHost: far.invalid\r\n\r\n",
    );
    assert_has(
        &read_head(&mut accept(&company)),
        &["GET http://far.invalid/a ", "Basic bWU6cHc="],
    );
}

#[test]
fn the_proxy_exits_when_its_instance_is_removed() {
    if !seal::enter() {
        return;
    }
    let mut proxy = Proxy::start(&[], json!({}));
    let _refused = proxy.connect("a.test:22", "");
    proxy.instance.logged("not-listed");
    fs::remove_dir_all(proxy.instance.path(".lever-state")).unwrap();
    assert!(proxy.process.wait().unwrap().success());
}
