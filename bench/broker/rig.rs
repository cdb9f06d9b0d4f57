//! Runs the broker and nginx in front of one backend. The ports can be fixed, because the benchmark
//! has its own network namespace.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::{Request, Response};
use rcgen::{CertificateParams, DnType, Issuer, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsConnector;

pub const BROKER_PORT: u16 = 8443;
pub const NGINX_PORT: u16 = 9443;
pub const BACKEND_PORT: u16 = 3201;

pub const REPLY: &str =
    r#"{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text","text":"two rows"}]}}"#;

const CONFIG: &str = "
name: bench
backend: qemu
tree: workspace
manager:
  obtain: [{ tool: db, op: read }]
broker:
  api_key_file: key
  llm_upstream: http://127.0.0.1:3201
  tools:
    - name: db
      external: true
      backend: 127.0.0.1:3201
      operations: [{ name: read, caveat_param: { table: table, filter: filter } }]
      allowed_values: { table: [A, B] }
";

/// nginx runs one process, because the broker's jail port has one thread. nginx logs nothing, and
/// keeps every connection alive.
const NGINX: &str = "
daemon off; master_process off; pid nginx.pid;
events {}
http {
  access_log off; keepalive_requests 100000000;
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
  upstream tool { server 127.0.0.1:3201; keepalive 32; keepalive_requests 100000000; }
  server {
    listen 127.0.0.1:9443 ssl;
    ssl_protocols TLSv1.3; ssl_certificate nginx.crt; ssl_certificate_key nginx.key;
    ssl_client_certificate .lever-state/ca.crt; ssl_verify_client on;
    location / { proxy_pass http://tool; proxy_http_version 1.1; proxy_set_header Connection ''; }
  }
}
";

pub struct Rig {
    pub broker: Running,
    pub nginx: Running,
    /// Presents the manager's certificate.
    pub tls: TlsConnector,
    dir: tempfile::TempDir,
}

pub struct Running(pub Child);

impl Rig {
    pub async fn start() -> Self {
        std::thread::spawn(backend);
        let dir = tempfile::tempdir().unwrap();
        let path = |name: &str| dir.path().join(name);
        fs::create_dir(path("workspace")).unwrap();
        if nix::unistd::geteuid().is_root() {
            std::os::unix::fs::chown(path("workspace"), Some(65534), Some(65534)).unwrap();
        }
        for (name, text) in [
            ("lever.yaml", CONFIG),
            ("nginx.conf", NGINX),
            ("key", "sk-fake-bench"),
        ] {
            fs::write(path(name), text).unwrap();
        }
        fs::set_permissions(path("key"), fs::Permissions::from_mode(0o600)).unwrap();
        let mut lever = Command::new(env!("CARGO_BIN_EXE_lever"));
        let broker = Running(
            lever
                .args(["broker", "serve"])
                .current_dir(&dir)
                .env_clear()
                .spawn()
                .unwrap(),
        );
        listening(BROKER_PORT).await;

        let [ca, ca_key] = ["ca.crt", "ca.key"]
            .map(|name| fs::read_to_string(path(".lever-state").join(name)).unwrap());
        let issuer = Issuer::from_ca_cert_pem(&ca, KeyPair::from_pem(&ca_key).unwrap()).unwrap();
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        params
            .distinguished_name
            .push(DnType::CommonName, "manager");
        let leaf = params.signed_by(&key, &issuer).unwrap();
        fs::write(path("nginx.crt"), leaf.pem()).unwrap();
        fs::write(path("nginx.key"), key.serialize_pem()).unwrap();
        let mut nginx = Command::new("nginx");
        nginx
            .args(["-e", "stderr", "-p"])
            .arg(dir.path())
            .arg("-c")
            .arg(path("nginx.conf"));
        let nginx = Running(nginx.spawn().expect("install nginx"));
        listening(NGINX_PORT).await;

        let mut roots = rustls::RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_slice(ca.as_bytes()).unwrap())
            .unwrap();
        #[expect(deprecated, reason = "ring is the provider that Lever builds")]
        let tls = rustls::ClientConfig::builder()
            .with_root_certificates(roots)
            .with_client_auth_cert(
                vec![leaf.der().clone()],
                PrivateKeyDer::Pkcs8(key.serialize_der().into()),
            );
        Self {
            broker,
            nginx,
            tls: Arc::new(tls.unwrap()).into(),
            dir,
        }
    }

    pub fn audit_bytes(&self) -> u64 {
        let files = fs::read_dir(self.dir.path().join(".lever-state"))
            .unwrap()
            .flatten();
        let logs = files.filter(|file| file.file_name().to_string_lossy().starts_with("audit"));
        logs.map(|file| file.metadata().unwrap().len()).sum()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The time that a process's threads have spent on a CPU, in user and kernel mode.
pub fn cpu_time(pid: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let stats = threads.map(|thread| fs::read_to_string(thread.path().join("schedstat")).unwrap());
    stats
        .map(|stat| Duration::from_nanos(stat.split(' ').next().unwrap().parse().unwrap()))
        .sum()
}

async fn listening(port: u16) {
    for _ in 0..1000 {
        if TcpStream::connect(("127.0.0.1", port)).await.is_ok() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("nothing listens on port {port}");
}

#[tokio::main(flavor = "current_thread")]
async fn backend() {
    let listener = TcpListener::bind(("127.0.0.1", BACKEND_PORT))
        .await
        .unwrap();
    loop {
        let (stream, _) = listener.accept().await.unwrap();
        stream.set_nodelay(true).unwrap();
        let service = hyper::service::service_fn(|request: Request<Incoming>| async {
            request.into_body().collect().await.unwrap();
            Response::builder()
                .header("content-type", "application/json")
                .body(Full::new(Bytes::from(REPLY)))
        });
        let stream = hyper_util::rt::TokioIo::new(stream);
        tokio::spawn(hyper::server::conn::http1::Builder::new().serve_connection(stream, service));
    }
}
