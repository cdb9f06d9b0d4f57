//! Tests real clients in an open jail, through the network process, against servers on the far side.

#[path = "../network/support/far.rs"]
mod far;
#[path = "network/named.rs"]
mod named;
#[path = "../network/support/namespace.rs"]
mod namespace;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use ring::digest::{Context, SHA256, digest};

use crate::seal;
use crate::support::{Instance, Workdir, eventually, lock_holder, run_checks};

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/conformance/vm/network");
const IDLE: Duration = Duration::from_secs(600);
const MIB: usize = 1 << 20;

#[test]
#[ignore = "boots a guest, and idles for ten minutes; run `make test-network`"]
fn real_clients_work_through_the_network_process() {
    if !seal::enter() {
        return;
    }
    let far = far::connect();
    let _resolv_conf = namespace::replace_resolv_conf("nameserver 127.0.0.1\n");
    serve_names();
    let Instance(workdir) = &Instance::emulated();
    let payload = make_site(&workdir.path("site"));
    let _web_server = far.run(|| WebServer::start(&workdir.path("site")));
    let [idle, half_closed, large] =
        far.run(|| [7001, 7002, 7003].map(|port| TcpListener::bind(("::", port)).unwrap()));

    workdir.expect_exit("apply", 0);
    let network_process = || lock_holder(&workdir.path(".lever-state/vm/network.lock"));
    let first_process = network_process();
    std::thread::scope(|scope| {
        let idling = scope.spawn(|| a_connection_survives_idling(workdir, idle));
        install_clients(workdir);
        let fetches = |script: &str| {
            let printed = run_client(workdir, &format!("{script} | sha256sum"));
            assert_eq!(printed, format!("{payload}  -\n"));
        };
        let installs = |command: &str, file: &str| {
            let printed = run_client(workdir, &format!("{command} >&2; sha256sum <{file}"));
            assert_eq!(printed, format!("{payload}  -\n"));
        };
        let git = "git clone http://shop.example/shop.git";
        let npm =
            "npm install --registry http://shop.example/npm --no-audit --no-update-notifier shop";
        let pip = "python3 -m pip install --index-url http://shop.example/simple \
                   --trusted-host shop.example --disable-pip-version-check --target lib shop";
        run_checks(&[
            ("curl over IPv4", &|| {
                fetches("curl -4fsS shop.example/payload")
            }),
            ("curl over IPv6", &|| {
                fetches("curl -6fsS shop.example/payload")
            }),
            ("git", &|| installs(git, "shop/payload")),
            ("npm", &|| installs(npm, "node_modules/shop/payload")),
            ("pip", &|| installs(pip, "lib/shop/payload")),
            ("half-close", &|| {
                a_half_closed_connection_gets_its_answer(workdir, half_closed.try_clone().unwrap());
            }),
            ("1 GiB", &|| {
                a_large_download_arrives_whole(workdir, large.try_clone().unwrap());
            }),
        ]);
        idling.join().unwrap();
    });
    assert_eq!(network_process(), first_process);
}

/// Serves the mirrors under every host name, until the returned value is dropped. Also returns the
/// hash of the payload in each package.
pub fn serve_mirrors(workdir: &Workdir) -> (impl Sized + use<>, String) {
    let far = far::connect();
    let resolv_conf = namespace::replace_resolv_conf("nameserver 127.0.0.1\n");
    serve_names();
    let payload = make_site(&workdir.path("site"));
    let web_server = far.run(|| WebServer::start(&workdir.path("site")));
    ((web_server, resolv_conf, far), payload)
}

/// Answers every query for an address with the far side's.
fn serve_names() {
    let server = UdpSocket::bind("127.0.0.1:53").unwrap();
    std::thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((_, client)) = server.recv_from(&mut query) {
            let end = 12 + query[12..].iter().position(|&byte| byte == 0).unwrap() + 5;
            let kind = query[end - 3];
            let record = |data: &[u8]| {
                let length = data.len() as u8;
                [&[0xc0, 12, 0, kind, 0, 1, 0, 0, 0, 60, 0, length], data].concat()
            };
            let answer = match (kind, far::INTERNET) {
                (1, [IpAddr::V4(address), _]) => record(&address.octets()),
                (28, [_, IpAddr::V6(address)]) => record(&address.octets()),
                _ => Vec::new(),
            };
            let answers = u8::from(!answer.is_empty());
            let header = [query[0], query[1], 0x81, 0x80, 0, 1, 0, answers, 0, 0, 0, 0];
            let reply = [&header, &query[12..end], &answer].concat();
            server.send_to(&reply, client).unwrap();
        }
    });
}

/// Returns the hash of the file that each client must end up with.
fn make_site(dir: &Path) -> String {
    let mut payload = vec![0; 3 * MIB];
    fastrand::fill(&mut payload);
    fs::create_dir(dir).unwrap();
    fs::write(dir.join("payload"), &payload).unwrap();
    let mut python = assert_cmd::Command::new("python3");
    python.arg(format!("{HERE}/make_site.py")).current_dir(dir);
    python.assert().success();
    hex::encode(digest(&SHA256, &payload))
}

struct WebServer(Child);

impl WebServer {
    fn start(dir: &Path) -> Self {
        let mut python = Command::new("python3");
        python.args(["-m", "http.server", "--bind", "::", "80"]);
        let server = Self(
            python
                .current_dir(dir)
                .stdin(Stdio::null())
                .spawn()
                .unwrap(),
        );
        eventually("the web server listens", || {
            TcpStream::connect("[::1]:80").is_ok()
        });
        server
    }
}

impl Drop for WebServer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn install_clients(workdir: &Workdir) {
    let mut kit = assert_cmd::Command::new("sh");
    kit.arg(format!("{HERE}/kit.sh"));
    kit.arg(workdir.path("workspace/kit.tar"));
    kit.assert().success();
    workdir.in_guest("mkdir ~/kit; tar -C ~/kit -xf /lever/kit.tar");
}

/// Runs a script in a container that has the clients, and returns its stdout.
fn run_client(workdir: &Workdir, script: &str) -> String {
    let podman = "exec -- podman run --rm --network=host --workdir /tmp --env HOME=/tmp \
                  --rootfs /home/lever/kit sh -ec";
    let started = Instant::now();
    let ran = workdir.lever(podman).arg(script).assert().success();
    println!("{:.0?}: {script}", started.elapsed());
    String::from_utf8(ran.get_output().stdout.clone()).unwrap()
}

/// Both ends stay silent, and neither sends keep-alives. Then the server speaks first.
fn a_connection_survives_idling(workdir: &Workdir, listener: TcpListener) {
    let server = std::thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        std::thread::sleep(IDLE);
        client.write_all(b"still there?\n").unwrap();
        io::read_to_string(client).unwrap()
    });
    let script = r#"exec 3<>/dev/tcp/shop.example/7001; read -r line <&3; echo "$line yes" >&3"#;
    let mut client = workdir.lever("exec -- bash -ec");
    client.arg(script).assert().success();
    assert_eq!(server.join().unwrap(), "still there? yes\n");
}

/// The server answers only some time after the end of the request.
fn a_half_closed_connection_gets_its_answer(workdir: &Workdir, listener: TcpListener) {
    std::thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        let length = io::copy(&mut client, &mut io::sink()).unwrap();
        std::thread::sleep(Duration::from_secs(5));
        write!(client, "{length} bytes").unwrap();
    });
    let script = "python3 -c 'import socket
server = socket.create_connection((\"shop.example\", 7002))
server.sendall(bytes(3000000))
server.shutdown(socket.SHUT_WR)
print(server.makefile().read())'";
    assert_eq!(run_client(workdir, script), "3000000 bytes\n");
}

fn a_large_download_arrives_whole(workdir: &Workdir, listener: TcpListener) {
    let server = std::thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        let mut request = Vec::new();
        while !request.ends_with(b"\r\n\r\n") {
            let mut byte = [0];
            client.read_exact(&mut byte).unwrap();
            request.extend(byte);
        }
        let length = 1024 * MIB;
        write!(
            client,
            "HTTP/1.1 200 OK\r\ncontent-length: {length}\r\n\r\n"
        )
        .unwrap();
        let (mut hash, mut block) = (Context::new(&SHA256), vec![0; MIB]);
        let mut random = File::open("/dev/urandom").unwrap();
        for _ in 0..1024 {
            random.read_exact(&mut block).unwrap();
            hash.update(&block);
            client.write_all(&block).unwrap();
        }
        hex::encode(hash.finish())
    });
    let printed = run_client(workdir, "curl -fsS shop.example:7003/large | sha256sum");
    // An empty download has a hash too, and then the server may still be waiting.
    assert!(server.is_finished(), "the download did not end: {printed}");
    assert_eq!(printed, format!("{}  -\n", server.join().unwrap()));
}
