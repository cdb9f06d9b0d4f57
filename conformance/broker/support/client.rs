//! A test client for the jail port. It shares no code with `lever-agent`, so that the two cannot
//! share a bug.

use std::io;
use std::sync::Arc;

use rcgen::{CertificateParams, DnType, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::{Value, json};

use super::http::{Connection, Reply, dial};

pub struct Client {
    pub port: u16,
    /// The name that the broker's certificate must have.
    pub server_name: &'static str,
    pub tls: Arc<ClientConfig>,
}

pub fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

pub fn csr(name: &str, key: &KeyPair) -> String {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.serialize_request(key).unwrap().pem().unwrap()
}

pub fn call_body(op: &str, mut arguments: Value, token: &str) -> String {
    arguments["_capability"] = token.into();
    let params = json!({ "name": op, "arguments": arguments });
    json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params }).to_string()
}

impl Client {
    pub fn new(port: u16, ca: &str, identity: Option<(&str, &KeyPair)>) -> Self {
        let der = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(der(ca)).unwrap();
        #[expect(deprecated, reason = "ring is the provider that Lever builds")]
        let builder = ClientConfig::builder().with_root_certificates(roots);
        let tls = match identity {
            None => builder.with_no_client_auth(),
            Some((cert, key)) => builder
                .with_client_auth_cert(
                    vec![der(cert)],
                    PrivateKeyDer::Pkcs8(key.serialize_der().into()),
                )
                .unwrap(),
        };
        Self {
            port,
            server_name: "127.0.0.1",
            tls: Arc::new(tls),
        }
    }

    pub fn connect(&self) -> io::Result<Connection> {
        let mut tls =
            ClientConnection::new(self.tls.clone(), self.server_name.try_into().unwrap()).unwrap();
        let mut socket = dial(self.port)?;
        tls.complete_io(&mut socket)?;
        Ok(Connection::over(StreamOwned::new(tls, socket)))
    }

    pub fn try_send(&self, route: &str, headers: &[&str], body: &str) -> io::Result<Reply> {
        self.connect()?.exchange(route, headers, body)
    }

    #[track_caller]
    pub fn send(&self, route: &str, headers: &[&str], body: &str) -> Reply {
        self.try_send(route, headers, body).unwrap()
    }

    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.send(&format!("POST {path}"), &[], &body.to_string())
    }

    /// Sends a request that [`super::Mock::streaming`] answers, and reads the first event.
    pub fn stream(&self, route: &str, headers: &[&str], body: &str) -> Connection {
        let mut connection = self.connect().unwrap();
        connection.request(route, headers, body).unwrap();
        assert!(connection.head().unwrap().starts_with("HTTP/1.1 200"));
        assert_eq!(connection.chunk().unwrap().unwrap(), "data: first\n\n");
        connection
    }

    #[track_caller]
    pub fn mint(&self, wanted: Value) -> String {
        self.post("/request", wanted).field("token")
    }

    #[track_caller]
    pub fn obtain(&self, tool: &str, op: &str) -> String {
        self.mint(json!({ "tool": tool, "op": op }))
    }

    /// An `Authorization` header for `/llm`.
    pub fn llm_header(&self) -> String {
        format!("authorization: Bearer {}", self.obtain("llm", "generate"))
    }

    pub fn call(&self, tool: &str, op: &str, arguments: Value, token: &str) -> Reply {
        self.send(
            &format!("POST /mcp/{tool}/"),
            &[],
            &call_body(op, arguments, token),
        )
    }

    /// Reads table A of the tool `ext`.
    pub fn read(&self, token: &str) -> Reply {
        self.call("ext", "read", json!({ "table": "A" }), token)
    }
}
